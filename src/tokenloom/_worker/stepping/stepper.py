"""A scheduler and an executor kept in step, with no socket."""

from collections.abc import Callable
from time import monotonic
from typing import Protocol

from tokenloom._executor.executor import Executor
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._executor.sampling.grammar_mask import GrammarMask
from tokenloom._executor.sequence import Suspended
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import ABORTED, Finish, Output, Submit, Timings
from tokenloom._scheduler.scheduler import Scheduler
from tokenloom._worker.stepping.grammar_queue import GrammarQueue
from tokenloom._worker.stepping.throughput import Throughput


class Transfers(Protocol):
    """Moves KV pages into and out of the pool, between steps."""

    def submitted(self, request: Submit) -> None: ...

    def ended(self, sequence_id: int, finish: Finish) -> None:
        """For requests that never reached the scheduler, which reports the others."""

    def settle(self) -> None: ...

    def flush(self) -> None: ...


class Stepper:
    """Every submitted request gets exactly one output with a finish, from `settle` or from `step`."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        compiler: GrammarCompiler,
        on_grammar_compiled: Callable[[], None],
    ) -> None:
        self.scheduler = scheduler
        self.throughput = Throughput()
        self.transfers: Transfers | None = None
        self.last_chunks: list[Chunk] = []  # for a profile
        self.weight_version = "default"
        self.held: dict[int, tuple[Submit, float]] = {}  # came while none is admitted, and when
        self._executor: Executor | None = executor
        self._suspended: dict[int, Suspended] = {}  # the scheduler's sequences, while there is no executor
        self._grammars = GrammarQueue(compiler, on_grammar_compiled)
        scheduler.held_back = self._grammars.masks.waiting
        self._ended: list[Output] = []
        self._admits = self._steps = True

    @property
    def executor(self) -> Executor:
        """It is replaced with the weights, so keep no reference to it."""
        if self._executor is None:
            raise RequestError("The weights are released: resume their memory first.", 409)
        return self._executor

    @property
    def has_work(self) -> bool:
        """Whether `step` may be called."""
        return self._steps and self.scheduler.has_work

    @property
    def compiling(self) -> int:
        return len(self._grammars.held)

    @property
    def under_way(self) -> bool:
        return bool(self.scheduler.sequences or self._grammars.held)

    def may_use_adapter(self, digest: str) -> bool:
        used = {sequence.adapter for sequence in self.scheduler.sequences.values()}
        used |= {request.adapter for request, _ in self.held.values()}
        return bool(self._grammars.held) or digest in used

    def set_gates(self, admits: bool, steps: bool) -> None:
        """Both must be false while there is no executor."""
        self._admits, self._steps = admits, steps
        if admits:
            held, self.held = self.held, {}
            for request, submitted_at in held.values():
                self.submit(request, submitted_at)

    def detach(self) -> int:
        """Let go of the executor and of all KV. Returns the number of requests that were running."""
        retracted = self.scheduler.retract_all()
        self.scheduler.flush(despite_waiting=True)
        if self._executor is not None:
            self._suspended = {id: self._executor.suspend(id) for id in self.scheduler.sequences}
            self._executor = None
        return retracted

    def attach(self, executor: Executor) -> None:
        """Follows `detach`. The requests go on where they were, once their KV is computed again."""
        self._executor = executor
        for id, suspended in self._suspended.items():
            try:
                executor.check_tower(suspended.request)
            except RequestError as error:
                self._ended.append(self.scheduler.abort(id, _refusal(error), monotonic()))
                continue
            executor.resume(suspended, self.scheduler.sequences[id].tokens[len(suspended.request.prompt) :])
        self._suspended = {}

    def submit(self, request: Submit, submitted_at: float | None = None) -> None:
        submitted_at = submitted_at or monotonic()
        if self.transfers is not None:
            self.transfers.submitted(request)
        try:
            is_under_way = request.reply and self._executor is not None
            if not (self._admits or is_under_way):
                if request.reply is None:
                    self.scheduler.check_queue_limit(request.caller, len(self.held))
                self.held[request.id] = request, submitted_at
                return
            if request.sampling.grammar is not None and request.reply is None:
                self.scheduler.check_queue_limit(request.caller, len(self._grammars.held))
            self.executor.check(request)
        except RequestError as error:
            self.refuse(request.id, error)
            return
        if request.sampling.grammar is None:
            self._enqueue(request, submitted_at, None)
        else:
            self._grammars.add(request, request.sampling.grammar, submitted_at)

    def refuse(self, sequence_id: int, error: RequestError) -> None:
        self._end_unscheduled(sequence_id, _refusal(error), 0.0)

    def abort(self, sequence_ids: list[int]) -> None:
        now = monotonic()
        for sequence_id in sequence_ids:
            if sequence_id in self.scheduler.sequences:
                self._end_scheduled(sequence_id, ABORTED, now)
            elif sequence_id in self._grammars.held:
                self._end_unscheduled(sequence_id, ABORTED, now - self._grammars.held.pop(sequence_id))
            elif sequence_id in self.held:
                self._end_unscheduled(sequence_id, ABORTED, now - self.held.pop(sequence_id)[1])

    def fail(self, sequence_id: int, finish: Finish) -> None:
        """End a request that waits for pages from outside."""
        self._ended.append(self.scheduler.abort(sequence_id, finish, monotonic()))
        self.executor.remove(sequence_id)

    def abort_under_way(self) -> None:
        begun = [id for id, (request, _) in self.held.items() if request.reply]
        self.abort([*self.scheduler.sequences, *self._grammars.held, *begun])

    def flush(self) -> bool:
        """Requests that wait stand in the way only while others are admitted."""
        if (self._grammars.held and self._admits) or not self.scheduler.flush(not self._admits):
            return False
        if self._executor is not None:
            self._executor.flush()
        if self.transfers is not None:
            self.transfers.flush()
        return True

    def settle(self) -> list[Output]:
        """Queue the requests whose grammars are ready, and return those that ended outside a step."""
        if self._grammars.masks.has_news:
            for sequence_id, finish in self._grammars.masks.take_news():
                if sequence_id in self.scheduler.sequences:
                    self._end_scheduled(sequence_id, finish, monotonic())
        if self._grammars.has_compiled and self._executor is not None:
            queue_timeout = self.scheduler.queue_timeout if self._steps else None
            for request, submitted_at, result in self._grammars.take_compiled(queue_timeout):
                if isinstance(result, RequestError):
                    self.refuse(request.id, result)
                else:
                    self._enqueue(request, submitted_at, result)
        if self.transfers is not None:
            self.transfers.settle()
        ended, self._ended = self._ended, []
        return ended

    def catch_up(self) -> None:
        """Wait for a step that still runs on a device. Its outputs come from `settle`."""

    def step(self) -> list[Output]:
        scheduler, executor = self.scheduler, self.executor
        began = monotonic()
        plan = scheduler.plan(began)
        self.last_chunks = plan.chunks
        outputs = executor.run(plan, scheduler)
        now = monotonic()
        scheduler.record_time(scheduler.work, now - began, outputs)
        scheduler.commit(outputs, now)
        self.throughput.add(outputs, now)
        for output in scheduler.expire(now):
            executor.remove(output.id)
            outputs.append(output)
        return outputs

    def _enqueue(self, request: Submit, submitted_at: float, grammar: GrammarMask | None) -> None:
        try:
            self.executor.check_tower(request)  # the weights may have changed while its grammar was compiled
            self.scheduler.add(request, submitted_at)
        except RequestError as error:
            self.refuse(request.id, error)
        else:
            if request.reply:
                self.executor.resume(Suspended(request, grammar), request.reply)
            else:
                self.executor.add(request, grammar)

    def _end_scheduled(self, sequence_id: int, finish: Finish, now: float) -> None:
        output = self.scheduler.abort(sequence_id, finish, now)
        suspended = self._suspended.pop(sequence_id, None)
        output.drafts = suspended.drafts if suspended else self.executor.remove(sequence_id)
        self._ended.append(output)

    def _end_unscheduled(self, sequence_id: int, finish: Finish, queued: float) -> None:
        if self.transfers is not None:
            self.transfers.ended(sequence_id, finish)
        self._ended.append(
            Output(sequence_id, cached_tokens=0, finish=finish, timings=Timings(queued, 0.0, 0.0))
        )


def _refusal(error: RequestError) -> Finish:
    return Finish("abort", message=str(error), status=error.status)
