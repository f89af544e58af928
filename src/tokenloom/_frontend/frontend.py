"""The one object behind every API: HTTP, gRPC and `Engine`."""

import logging
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Protocol

from tokenloom._frontend.callers import admit_call, current_caller
from tokenloom._frontend.control.adapters import Adapters
from tokenloom._frontend.control.calls import Calls
from tokenloom._frontend.control.operations import Control
from tokenloom._frontend.images.intake import ImageIntake
from tokenloom._frontend.monitor import Monitor, ReceivedRequest
from tokenloom._frontend.monitor.health import Health
from tokenloom._frontend.replies.reply_stream import ReplyStream
from tokenloom._frontend.replies.running import RunningSequences
from tokenloom._frontend.requests.defaults import Defaults
from tokenloom._frontend.requests.disaggregation import RouterPairing
from tokenloom._frontend.requests.planner import Planner
from tokenloom._frontend.requests.sessions import Sessions
from tokenloom._frontend.tokenizer import Tokenizer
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
        self._sessions = Sessions()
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
            config, info, tokenizer, worker.send, self._images, self.monitor, self.health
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

    async def generate(self, requests: list[GenerationRequest], *, accepted: bool = False) -> ReplyStream:
        """Starts every request, or raises `RequestError` and starts none.

        A drain lets in requests that are `accepted`: the rest of a call that began before it.
        """
        if requests and requests[0].pooling is None:
            self.require_generation()
        caller, call = current_caller(), admit_call()
        received = [ReceivedRequest(request, monotonic()) for request in requests]
        halves = [self._pairing.own_half(request) for request in requests]
        try:
            async with self._images.prepared(halves, self._planner.own_tokens) as ready:
                plans = await self._planner.plan(ready)
                # Nothing below waits, so what is checked here still holds when the requests are sent.
                if not (accepted and self.healthy):
                    self.health.require_open()
                for plan, _ in plans:
                    submit = plan.submit
                    submit.adapter = self.adapters.digest_of(plan.request.lora_path)
                    submit.caller, submit.call = caller.name, call
                    submit.cache_salt = caller.salt(submit.cache_salt)
                    submit.session = submit.session and caller.salt(submit.session)
                return self._running.start(plans, received)
        except RequestError as error:
            self._pairing.refused(halves, error)
            raise

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return await self._planner.encode(text, add_special_tokens)

    def abort(self, rid: str | None = None, abort_all: bool = False) -> None:
        """The replies end with what they have so far. An unknown rid is ignored."""
        self._running.abort(rid, abort_all)

    def open_session(
        self, session_id: str | None = None, *, timeout: float | None = None, streaming: bool = False
    ) -> str:
        """A request that names no earlier one starts afresh or, if `streaming`, continues the latest."""
        return self._sessions.open(session_id, timeout, streaming)

    def close_session(self, session_id: str) -> None:
        self._sessions.close(session_id)

    def shut_down(self, reason: str) -> None:
        """Fails every request, running or yet to come, with status 503."""
        self.health.stop(reason)
        self._running.fail_all(reason)
        self._calls.shut_down(reason)
        self.control.trainers.close()
        self.control.weights.close()

    def _on_message(self, message: FromWorker) -> None:
        if isinstance(message, StepOutputs):
            try:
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
