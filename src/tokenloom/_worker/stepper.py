"""A scheduler and an executor kept in step, with no socket."""

from collections.abc import Callable
from time import monotonic

from tokenloom._executor.executor import Executor
from tokenloom._executor.grammar_compiler import GrammarCompiler
from tokenloom._executor.grammar_mask import GrammarMask
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Finish, Output, Submit, Timings
from tokenloom._scheduler.scheduler import Scheduler
from tokenloom._worker.grammar_queue import GrammarQueue

_ABORTED = Finish("abort", message="The request was aborted.")


class Stepper:
    """Every submitted request gets exactly one output with a finish, from `settle` or from `step`."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        compiler: GrammarCompiler,
        on_grammar_compiled: Callable[[], None],
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._grammars = GrammarQueue(compiler, on_grammar_compiled)
        self._ended: list[Output] = []

    @property
    def has_work(self) -> bool:
        """Whether `step` may be called."""
        return bool(self._scheduler.sequences)

    def may_use_adapter(self, digest: str) -> bool:
        sequences = self._scheduler.sequences.values()
        return bool(self._grammars.held) or any(sequence.adapter == digest for sequence in sequences)

    def submit(self, request: Submit) -> None:
        try:
            self._executor.check(request)
        except RequestError as error:
            self.refuse(request.id, error)
            return
        if request.sampling.grammar is None:
            self._enqueue(request, monotonic(), None)
        else:
            self._grammars.add(request, request.sampling.grammar, monotonic())

    def refuse(self, request_id: int, error: RequestError) -> None:
        self._end_unscheduled(request_id, Finish("abort", message=str(error), status=error.status), 0.0)

    def abort(self, request_ids: list[int]) -> None:
        now = monotonic()
        for request_id in request_ids:
            if request_id in self._scheduler.sequences:
                output = self._scheduler.abort(request_id, _ABORTED, now)
                output.drafts = self._executor.remove(request_id)
                self._ended.append(output)
            elif request_id in self._grammars.held:
                self._end_unscheduled(request_id, _ABORTED, now - self._grammars.held.pop(request_id))

    def flush(self) -> bool:
        if self._grammars.held or not self._scheduler.flush():
            return False
        self._executor.flush()
        return True

    def settle(self) -> list[Output]:
        """Queue the requests whose grammars are ready, and return those that ended outside a step."""
        if self._grammars.held:
            for request, submitted_at, result in self._grammars.take_compiled():
                if isinstance(result, RequestError):
                    self.refuse(request.id, result)
                else:
                    self._enqueue(request, submitted_at, result)
        ended, self._ended = self._ended, []
        return ended

    def step(self) -> list[Output]:
        scheduler = self._scheduler
        outputs = self._executor.run(*scheduler.plan(monotonic()), scheduler)
        now = monotonic()
        scheduler.commit(outputs, now)
        for output in scheduler.expire(now):
            self._executor.remove(output.id)
            outputs.append(output)
        return outputs

    def _enqueue(self, request: Submit, submitted_at: float, grammar: GrammarMask | None) -> None:
        try:
            self._scheduler.add(request, submitted_at)
        except RequestError as error:
            self.refuse(request.id, error)
        else:
            self._executor.add(request, grammar)

    def _end_unscheduled(self, request_id: int, finish: Finish, queued: float) -> None:
        self._ended.append(
            Output(request_id, cached_tokens=0, finish=finish, timings=Timings(queued, 0.0, 0.0))
        )
