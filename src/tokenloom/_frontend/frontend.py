"""The one object behind every API: HTTP, gRPC and `Engine`."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from functools import partial
from time import monotonic
from typing import Protocol, TypeVar

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.callers import Caller, admit_call, current_caller
from tokenloom._frontend.control.adapters import Adapters
from tokenloom._frontend.control.calls import Calls
from tokenloom._frontend.control.operations import Control
from tokenloom._frontend.gil import let_loop_pass, loop_first
from tokenloom._frontend.images.intake import ImageIntake
from tokenloom._frontend.monitor import Monitor, ReceivedRequest
from tokenloom._frontend.monitor.health import Health
from tokenloom._frontend.offload import Turn, offload, offload_within
from tokenloom._frontend.receipts.issuing import Receipts
from tokenloom._frontend.replies.reply_stream import ReplyStream
from tokenloom._frontend.replies.running import RunningSequences
from tokenloom._frontend.requests import costs
from tokenloom._frontend.requests.budget import Account, Budget
from tokenloom._frontend.requests.defaults import Defaults
from tokenloom._frontend.requests.disaggregation import RouterPairing
from tokenloom._frontend.requests.planner import OnSuccess, Planner
from tokenloom._frontend.requests.sessions import Sessions
from tokenloom._frontend.requests.validation import Plan
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.desired_state import DesiredState
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams
from tokenloom._protocol.pooling import Pooling
from tokenloom._protocol.worker import (
    CallResult,
    Failed,
    FromWorker,
    Ready,
    ReplicaStates,
    StepOutputs,
    ToWorker,
)

_log = logging.getLogger("tokenloom")

_Result = TypeVar("_Result")
_NO_LIMIT_GB = 1e9
_INLINE_IDS = 8192
_MANY_OUTPUTS, _AS_USUAL = 64, nullcontext()


class WorkerLink(Protocol):
    @property
    def state(self) -> DesiredState:
        """The state that the workers are kept in. It changes just before a `CallResult` is delivered."""

    def listen(self, on_message: Callable[[FromWorker], None]) -> None:
        """Delivers the workers' messages on the running loop. `Failed` says that none is left."""

    def send(self, messages: Iterable[ToWorker]) -> None:
        """Never blocks."""


class Frontend:
    """Runs on the event loop that creates it: call nothing here from another thread."""

    def __init__(
        self, config: EngineConfig, info: Ready, tokenizer: Tokenizer, defaults: Defaults, worker: WorkerLink
    ) -> None:
        self.config = config
        self.info = info
        self.tokenizer = tokenizer
        self.model_name = config.served_model_name or config.model_path
        self.defaults = defaults
        # For calls that no transport has given an account, which are the program's own.
        self._budget = Budget(config.request_memory or _NO_LIMIT_GB, config.queue_timeout)
        self._preparing: dict[int, tuple[Account, list[GenerationRequest], set[str | None]]] = {}
        self._sessions: defaultdict[Caller, Sessions] = defaultdict(Sessions)
        self.receipts = Receipts(config, info)
        self._planner = Planner(config, info, tokenizer, defaults, self._sessions)
        self._images = ImageIntake(config, info, tokenizer)
        self._calls = Calls(worker.send, lambda: worker.state)
        self.control = Control(self._calls, config)
        self.health = Health(config.dp_size, self.control)
        self.adapters = Adapters(config, self.control)
        self._pairing = RouterPairing(config, self.control)
        if info.pooler and info.pooler.lower_case:
            tokenizer.ignore_case()
        self.monitor = Monitor(config, info, self.control, self.health)
        self._running = RunningSequences(
            config, info, tokenizer, worker.send, self._images, self.monitor, self.health, self.receipts
        )
        self.draft_totals = self._running.draft_totals
        worker.listen(self._on_message)

    @property
    def healthy(self) -> bool:
        return self.health.failure is None

    @property
    def unfinished_sequences(self) -> int:
        return len(self._running)

    def require_generation(self) -> None:
        if pooler := self.info.pooler:
            kind = "an embedding model" if pooler.task == "embed" else "a classifier"
            raise RequestError(f"This model is {kind}, so it does not generate text.")

    def health_probe(self) -> GenerationRequest:
        """The least work that this model can be given."""
        pooling = Pooling(0, 1) if self.info.pooler else None
        sampling = SamplingParams(max_new_tokens=0 if pooling else 1, temperature=0)
        return GenerationRequest(input_ids=[0], sampling=sampling, pooling=pooling)

    async def generate(
        self, requests: list[GenerationRequest], *, accepted: bool = False, unlimited: bool = False
    ) -> ReplyStream:
        """Starts every request, or raises `RequestError` and starts none.

        A drain lets in requests that are `accepted`: the rest of a call that began before it. An
        `unlimited` call may have any number of replies.
        """
        if requests and requests[0].pooling is None:
            self.require_generation()
        call = admit_call()
        received = [ReceivedRequest(request, monotonic()) for request in requests]
        halves = [self._pairing.own_half(request) for request in requests]
        account = self._budget.join()
        aborted: set[str | None] = set()  # before they could start
        self._preparing[id(received)] = account, requests, aborted
        try:
            tokenize = partial(self._planner.own_tokens, account=account)
            async with self._images.prepared(halves, tokenize, account) as ready:
                plans = await self._planner.plan(ready, account, unlimited)
                estimates = await self._reserve(plans, account)
                # Nothing below waits, so what is checked here still holds when the requests are sent.
                if not (accepted and self.healthy):
                    self.health.require_open()
                for plan, _ in plans:
                    submit, caller = plan.submit, account.caller
                    submit.adapter = self.adapters.digest_of(plan.request.lora_path)
                    submit.caller, submit.call = caller.name, call
                    submit.cache_salt = caller.salt(submit.cache_salt)
                    submit.session = submit.session and caller.salt(submit.session)
                with loop_first():
                    stream = self._running.start(plans, estimates, received, account)
                if aborted:
                    self._running.abort_call(account, aborted)
                return stream
        except RequestError as error:
            self._pairing.refused(halves, error)
            raise
        finally:
            del self._preparing[id(received)]
            account.close()

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with closing(self._budget.join()) as account:
            ids = await self._planner.encode(text, add_special_tokens, account)
            await account.add(costs.ID_BYTES * len(ids), "its tokens")
            return ids

    async def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        """The text of a caller's ids. It may be far larger than they are."""

        def measure() -> int:
            counts, size = Counter[int](), self.info.vocab_size
            for start in range(0, len(ids), _INLINE_IDS):  # other threads get their turns between these
                let_loop_pass()
                counts.update(ids[start : start + _INLINE_IDS])
                if wrong := [id for id in ids[start : start + _INLINE_IDS] if not 0 <= id < size]:
                    message = f"Token id {wrong[0]} is outside the vocabulary of {size} tokens."
                    raise RequestError(message, param="tokens")
            return sum(count * len(self.tokenizer.token_bytes(id)) for id, count in counts.items())

        work = partial(self.tokenizer.decode, ids, skip_special_tokens)
        with closing(self._budget.join()) as account:
            text_bytes = measure() if len(ids) <= _INLINE_IDS else await offload(measure)
            await account.add(costs.ANSWER_TEXT_FACTOR * text_bytes, "its text")
            if len(ids) <= _INLINE_IDS:
                return work()
            return await offload_within(account, costs.decoding(len(ids), text_bytes), "its text", work)

    async def offload(self, size: int, what: str, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on a thread, once the budget has room for the `size` bytes that it needs."""
        with closing(self._budget.join()) as account:
            return await offload_within(account, size, what, work)

    def abort(self, rid: str | None = None, abort_all: bool = False) -> None:
        """The replies end with what they have so far. An unknown rid is ignored, as is another caller's."""
        caller = current_caller()
        self._running.abort(caller, rid, abort_all)
        for account, requests, aborted in self._preparing.values():
            is_named = account.caller is caller and rid and any(request.rid == rid for request in requests)
            if is_named or (abort_all and caller.may_abort(account.caller)):
                aborted.add(None if abort_all else rid)
                account.stop_waiting(RequestError("The request was aborted while it waited for memory.", 409))

    def open_session(
        self, session_id: str | None = None, *, timeout: float | None = None, streaming: bool = False
    ) -> str:
        """A request that names no earlier one starts afresh or, if `streaming`, continues the latest."""
        return self._sessions[current_caller()].open(session_id, timeout, streaming)

    def close_session(self, session_id: str) -> None:
        self._sessions[current_caller()].close(session_id)

    def shut_down(self, reason: str) -> None:
        """Fails every request, running or yet to come, with status 503."""
        self.health.stop(reason)
        self._running.fail_all(reason)
        for account, *_ in self._preparing.values():
            account.stop_waiting(RequestError(reason, 503))
        self._calls.shut_down(reason)
        self.control.trainers.close()
        self.control.weights.close()

    async def _reserve(
        self, plans: list[tuple[Plan, OnSuccess | None]], account: Account
    ) -> list[costs.PlanCost]:
        estimates, turn = [], Turn()
        for plan, _ in plans:
            self.receipts.prepare(plan)
            estimates.append(costs.of_plan(plan, self.info, account.builds_replies_whole))
            if turn.is_over:
                await turn.give_way()
        what = "its replies, which grow with n, max_tokens, logprobs and hidden states"
        await account.add(sum(estimate.at_start for estimate in estimates), what)
        return estimates

    def _on_message(self, message: FromWorker) -> None:
        if isinstance(message, StepOutputs):
            try:
                with loop_first() if len(message.outputs) > _MANY_OUTPUTS else _AS_USUAL:
                    self._running.on_step(message)
            except Exception as error:  # the rest of the step is lost, so its streams would have holes
                _log.exception("A step's outputs could not be delivered.")
                self._crash(f"The frontend failed with {type(error).__name__}: {error}.")
        elif isinstance(message, CallResult):
            self._calls.deliver(message)
        elif isinstance(message, Failed) and self.healthy:
            self._crash(message.message)
        elif isinstance(message, ReplicaStates):
            if message.lost is not None:
                self.monitor.save_crash_dump(message.lost)
            self.health.note_outages(message.outages)

    def _crash(self, reason: str) -> None:
        _log.error("%s", reason)
        self.monitor.save_crash_dump(reason)
        self.shut_down(reason)
