"""The one object behind every front door."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from tokenloom._frontend import limits
from tokenloom._frontend.adapters import Adapters
from tokenloom._frontend.calls import Calls
from tokenloom._frontend.choice import Choice
from tokenloom._frontend.control import Control
from tokenloom._frontend.defaults import Defaults
from tokenloom._frontend.draft_totals import DraftTotals
from tokenloom._frontend.generation import Generation, join_deltas
from tokenloom._frontend.health import Health
from tokenloom._frontend.images.intake import ImageIntake
from tokenloom._frontend.monitor import Arrival, Monitor
from tokenloom._frontend.pairs import Pairs
from tokenloom._frontend.sessions import Sessions
from tokenloom._frontend.shared_readout import SharedReadout
from tokenloom._frontend.tokenizer import Tokenizer
from tokenloom._frontend.validation import (
    Plan,
    check_readout_size,
    count_repeated_bytes,
    plan_request,
    prompt_too_long,
)
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams
from tokenloom._protocol.pooling import Pooling
from tokenloom._protocol.worker import (
    Abort,
    CallResult,
    Failed,
    Finish,
    FromWorker,
    Output,
    RankStates,
    Ready,
    StepOutputs,
    Submit,
    ToWorker,
)

__all__ = ["Frontend", "Generation", "WorkerLink", "join_deltas"]

_log = logging.getLogger("tokenloom")

_INLINE_CHARACTERS = 8192  # a few milliseconds of tokenizing; more would stall the streams
_PROBE_CHARACTERS = 256 << 10  # a longer prompt is sampled before it is tokenized whole

_OnSuccess = Callable[[str, list[int]], None]  # is given the rid and the reply's tokens


class WorkerLink(Protocol):
    def listen(self, on_message: Callable[[FromWorker], None]) -> None:
        """Delivers the workers' messages on the running loop. `Failed` says that none is left."""

    def send(self, messages: Iterable[ToWorker]) -> None:
        """Never blocks."""


class Frontend:
    """Lives on the event loop that creates it: call nothing here from another thread."""

    def __init__(
        self, config: EngineConfig, info: Ready, tokenizer: Tokenizer, defaults: Defaults, worker: WorkerLink
    ) -> None:
        self.config = config
        self.info = info
        self.tokenizer = tokenizer
        self.model_name = config.served_model_name or config.model_path
        self.draft_totals = DraftTotals()
        self._defaults = defaults
        self._worker = worker
        self._sessions = Sessions()
        self._images = ImageIntake(config, info, tokenizer)
        self._next_id = 0
        self._running: dict[int, tuple[Choice, Generation, SharedReadout | None]] = {}
        self._ids_by_rid: dict[str, set[int]] = {}
        self._calls = Calls(worker.send)
        self.control = Control(self._calls, config, info)
        self._output_version = config.weight_version  # of the weights behind the outputs in hand
        self._output_rank: int | None = None
        self.health = Health(config.dp_size, self.control)
        self.adapters = Adapters(config, self.control)
        self._pairs = Pairs(config, self.control)
        if info.pooler and info.pooler.lower_case:
            tokenizer.ignore_case()
        self.monitor = Monitor(config, info, self.control, self.health)
        worker.listen(self._on_message)

    @property
    def healthy(self) -> bool:
        return self.health.failure is None

    @property
    def defaults(self) -> Defaults:
        return self._defaults

    @property
    def unfinished_choices(self) -> int:
        return len(self._running)

    @property
    def is_idle(self) -> bool:
        return not self._running

    def require_generation(self) -> None:
        if pooler := self.info.pooler:
            kind = "an embedding model" if pooler.task == "embed" else "a classifier"
            raise RequestError(f"This model is {kind}, so it does not generate text.")

    def health_probe(self) -> GenerationRequest:
        """The least work that this model can be given."""
        pooling = Pooling(0, 1) if self.info.pooler else None
        sampling = SamplingParams(max_new_tokens=0 if pooling else 1, temperature=0)
        return GenerationRequest(input_ids=[0], sampling=sampling, pooling=pooling)

    async def generate(self, requests: list[GenerationRequest]) -> Generation:
        """Starts every request, or raises `RequestError` and starts none."""
        if requests and requests[0].pooling is None:
            self.require_generation()
        arrivals = [Arrival(request, monotonic()) for request in requests]
        legs = [self._pairs.leg(request) for request in requests]
        try:
            async with self._images.prepared(legs, partial(self._own_tokens, continues=False)) as ready:
                return await self._start(ready, arrivals)
        except RequestError as error:
            self._pairs.refused(legs, error)
            raise

    async def _start(self, requests: list[GenerationRequest], arrivals: list[Arrival]) -> Generation:
        choice_count = sum(max(request.sampling.n, 1) for request in requests)
        if not requests:
            raise RequestError("The batch holds no prompt.", param="prompt")
        if len(requests) > 1 and choice_count > limits.MAX_CHOICES:
            raise RequestError(
                f"The batch asks for {choice_count} replies; the limit is {limits.MAX_CHOICES}."
            )
        plans: list[tuple[Plan, _OnSuccess | None]] = []
        repeated_bytes = 0
        for request in requests:
            if plans:
                await asyncio.sleep(0)  # a long batch must not stall the streams
            plans.append(await self._plan(request))
            repeated_bytes = count_repeated_bytes(plans[-1][0], repeated_bytes)
            self._note_route(request, plans[-1][0].submit)
        check_readout_size([plan for plan, _ in plans], self.info)

        # Nothing below waits, so what is checked here still holds when the requests are sent.
        if requests[0].pooling is None or not self.healthy:  # a drain lets in the rest of an accepted call
            self.health.require_open()
        for plan, _ in plans:
            plan.submit.adapter = self.adapters.digest_of(plan.request.lora_path)
        rids = self._assign_rids(requests)
        ids = range(self._next_id, self._next_id + choice_count)
        self._next_id = ids.stop
        generation = Generation(choice_count, partial(self._abandon, ids), self.config.slow_reader_timeout)
        submits: list[ToWorker] = []
        for rid, (plan, on_success), arrival in zip(rids, plans, arrivals, strict=True):
            readout = None
            if plan.request.sampling.n > 1 and SharedReadout.applies_to(plan.submit):
                readout = SharedReadout(plan.submit, ids[len(submits)], self.info.hidden_size)
            for sample_index in range(plan.request.sampling.n):
                index = len(submits)
                choice = Choice(plan, index, rid, self.tokenizer, self.info.hidden_size)
                if on_success:
                    choice.on_success = partial(on_success, rid)
                self._running[ids[index]] = choice, generation, readout
                self.monitor.on_start(ids[index], rid, plan, choice.tokens, arrival)
                self._ids_by_rid.setdefault(rid, set()).add(ids[index])
                sampling = replace(plan.submit.sampling, sample_index=sample_index)
                submit = readout.later_sample() if readout and sample_index else plan.submit
                submits.append(replace(submit, id=ids[index], sampling=sampling))
        self._images.hold(submits)
        self._worker.send(submits)
        return generation

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS:
            return self.tokenizer.encode(text, add_special_tokens)
        if len(text) > limits.MAX_TEXT_CHARACTERS:
            message = f"The text has {len(text)} characters; the limit is {limits.MAX_TEXT_CHARACTERS}."
            raise RequestError(message, param="prompt")
        return await asyncio.to_thread(self.tokenizer.encode, text, add_special_tokens)

    def abort(self, rid: str | None = None, abort_all: bool = False) -> None:
        """The choices end with what they have so far. An unknown rid is ignored."""
        ids = list(self._running if abort_all else self._ids_by_rid.get(rid or "", ()))
        if ids:
            self._worker.send([Abort(ids)])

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
        for id in list(self._running):
            self._on_output(Output(id, finish=Finish("abort", message=reason, status=503)))
        self._calls.shut_down(reason)
        self.control.trainers.close()
        self.control.weights.close()

    async def _plan(self, request: GenerationRequest) -> tuple[Plan, _OnSuccess | None]:
        params = request.session
        if params is None:
            prompt = await self._own_tokens(request, continues=False)
            return plan_request(request, prompt, self.info, self._defaults), None
        if request.sampling.n > 1 or request.input_embeds is not None:
            raise RequestError("A session takes neither n above 1 nor input_embeds.", param="session_params")
        session = self._sessions.find(params.id)
        parent, history = session.history(params)
        prompt = history + await self._own_tokens(request, continues=bool(history))
        plan = plan_request(request, prompt, self.info, self._defaults)
        return plan, lambda rid, reply: session.record(rid, parent, params.replace, prompt, reply)

    def _note_route(self, request: GenerationRequest, submit: Submit) -> None:
        count = self.config.dp_size
        rank = request.routed_dp_rank if count > 1 else None  # a router's numbering may span servers
        if rank is not None and not 0 <= rank < count:
            message = f"routed_dp_rank must be from 0 to {count - 1}, since dp_size is {count}."
            raise RequestError(message, param="routed_dp_rank")
        submit.rank, submit.session = rank, request.session.id if request.session else None

    async def _own_tokens(self, request: GenerationRequest, continues: bool) -> list[int]:
        match request.text, request.input_ids, request.input_embeds:
            case str(text), None, None:
                await self._refuse_oversize(text)
                return await self.encode(text, request.add_special_tokens and not continues)
            case None, list(ids), None:
                # Clients encode each turn alone, which gives each the tokenizer's BOS.
                repeats_bos = continues and ids[:1] == self.tokenizer.encode("")[:1]
                return ids[1:] if repeats_bos else ids
            case None, None, list(rows):
                return [0] * len(rows)
        raise RequestError("Give exactly one of text, input_ids and input_embeds.", param="prompt")

    async def _refuse_oversize(self, text: str) -> None:
        """Refuses a huge text for the price of tokenizing its start."""
        length = _PROBE_CHARACTERS
        while length < len(text) <= limits.MAX_TEXT_CHARACTERS:
            count = len(await self.encode(text[:length], False)) - 64  # the cut may have split a token
            if count > self.info.max_sequence_tokens:
                raise prompt_too_long(f"more than {count}", self.info)
            length *= 4

    def _assign_rids(self, requests: list[GenerationRequest]) -> list[str]:
        rids = [request.rid or os.urandom(16).hex() for request in requests]
        seen = set()
        for rid in rids:
            if rid in seen or rid in self._ids_by_rid:
                raise RequestError(f"Another running request has the rid {rid!r}.", param="rid")
            seen.add(rid)
        return rids

    def _abandon(self, ids: range) -> None:
        """Ends choices at once, without waiting for the worker to agree."""
        running = [id for id in ids if id in self._running]
        for id in running:
            self._running[id][0].on_success = None
        self._output_rank = None
        for id in running:
            self._on_output(Output(id, finish=Finish("abort", message="The caller closed the stream.")))
        self._worker.send([Abort(running)])

    def _on_message(self, message: FromWorker) -> None:
        if isinstance(message, StepOutputs):
            self._output_version, self._output_rank = message.weight_version, message.dp_rank
            try:
                self.monitor.on_step(message.outputs, message.dp_rank or 0)
                for output in message.outputs:
                    self._on_output(output)
            except Exception as error:  # the rest of the step is lost, so its streams would have holes
                _log.exception("A step's outputs could not be delivered.")
                self._crash(f"The frontend failed with {type(error).__name__}: {error}.")
        elif isinstance(message, CallResult):
            self._calls.deliver(message)
        elif isinstance(message, Failed) and self.healthy:
            self._crash(message.message)
        elif isinstance(message, RankStates):
            if message.lost is not None:
                self.monitor.save_crash_dump(message.lost)
            self.health.note_outages(message.outages)

    def _crash(self, reason: str) -> None:
        _log.error("%s", reason)
        self.monitor.save_crash_dump(reason)
        self.shut_down(reason)

    def _on_output(self, output: Output) -> None:
        entry = self._running.get(output.id)
        if entry is None:
            return
        choice, generation, readout = entry
        if readout is None:
            self._deliver(output, choice, generation)
            return
        for ready in readout.pass_on(output):
            if entry := self._running.get(ready.id):
                self._deliver(ready, entry[0], generation)
                # It was ended here, because its first sample failed, and the worker still runs it.
                if ready is not output and ready.finish and ready.timings is None and self.healthy:
                    self._worker.send([Abort([ready.id])])

    def _deliver(self, output: Output, choice: Choice, generation: Generation) -> None:
        if output.finish is not None:
            # First: if it raises, the shutdown that follows must still find the request.
            delta = choice.advance(output, self._output_version, self._output_rank)
            del self._running[output.id]
            self._images.release(output.id)
            if output.drafts is not None:
                self.draft_totals.add(output.drafts)
            siblings = self._ids_by_rid[choice.rid]
            siblings.remove(output.id)
            if not siblings:
                del self._ids_by_rid[choice.rid]
            generation.deliver(delta)
            self.monitor.on_finish(output.id, delta)
        elif choice.stopped is None:
            generation.deliver(choice.advance(output, self._output_version, self._output_rank))
            if choice.stopped is not None:
                self._worker.send([Abort([output.id])])  # its answer brings the timings
