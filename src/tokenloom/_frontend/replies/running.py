"""The sequences that workers run: sends each off, and hands its outputs to its caller until it ends."""

import os
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from tokenloom._frontend.images.intake import ImageIntake
from tokenloom._frontend.monitor import Monitor, ReceivedRequest
from tokenloom._frontend.monitor.health import Health
from tokenloom._frontend.monitor.stats import DraftTotals
from tokenloom._frontend.replies.reply_builder import ReplyBuilder
from tokenloom._frontend.replies.reply_stream import ReplyStream
from tokenloom._frontend.replies.shared_prompt import SharedPrompt
from tokenloom._frontend.requests.planner import OnSuccess
from tokenloom._frontend.requests.validation import Plan
from tokenloom._frontend.tokenizer import Tokenizer
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest
from tokenloom._protocol.worker import Abort, Finish, Output, Ready, StepOutputs, ToWorker


class RunningSequences:
    """Every sequence ends exactly once, in `_deliver`."""

    def __init__(
        self,
        config: EngineConfig,
        info: Ready,
        tokenizer: Tokenizer,
        send: Callable[[Iterable[ToWorker]], None],
        images: ImageIntake,
        monitor: Monitor,
        health: Health,
    ) -> None:
        self.draft_totals = DraftTotals()
        self._config = config
        self._info = info
        self._tokenizer = tokenizer
        self._send = send
        self._images = images
        self._monitor = monitor
        self._health = health
        self._next_id = 0
        self._running: dict[int, tuple[ReplyBuilder, ReplyStream, SharedPrompt | None]] = {}
        self._ids_by_rid: dict[str, set[int]] = {}
        self._output_version = config.weight_version  # of the weights behind the outputs in hand
        self._output_replica: int | None = None

    def __len__(self) -> int:
        return len(self._running)

    def start(
        self, plans: list[tuple[Plan, OnSuccess | None]], received: list[ReceivedRequest]
    ) -> ReplyStream:
        """Starts every sequence, or raises `RequestError` and starts none."""
        reply_count = sum(plan.request.sampling.n for plan, _ in plans)
        rids = self._assign_rids([plan.request for plan, _ in plans])
        ids = range(self._next_id, self._next_id + reply_count)
        self._next_id = ids.stop
        reply_stream = ReplyStream(reply_count, partial(self._abandon, ids), self._config.slow_reader_timeout)
        submits: list[ToWorker] = []
        for rid, (plan, on_success), original in zip(rids, plans, received, strict=True):
            shared = None
            if plan.request.sampling.n > 1 and SharedPrompt.applies_to(plan.submit):
                shared = SharedPrompt(plan.submit, ids[len(submits)], self._info.hidden_size)
            for sample_index in range(plan.request.sampling.n):
                index = len(submits)
                builder = ReplyBuilder(plan, index, rid, self._tokenizer, self._info.hidden_size)
                if on_success:
                    builder.on_success = partial(on_success, rid)
                self._running[ids[index]] = builder, reply_stream, shared
                self._monitor.on_start(ids[index], rid, plan, builder.tokens, original)
                self._ids_by_rid.setdefault(rid, set()).add(ids[index])
                sampling = replace(plan.submit.sampling, sample_index=sample_index)
                submit = shared.later_sample() if shared and sample_index else plan.submit
                submits.append(replace(submit, id=ids[index], sampling=sampling))
        self._images.hold(submits)
        self._send(submits)
        return reply_stream

    def abort(self, rid: str | None, abort_all: bool) -> None:
        ids = list(self._running if abort_all else self._ids_by_rid.get(rid or "", ()))
        if ids:
            self._send([Abort(ids)])

    def fail_all(self, reason: str) -> None:
        for id in list(self._running):
            self._on_output(Output(id, finish=Finish("abort", message=reason, status=503)))

    def on_step(self, step: StepOutputs) -> None:
        self._output_version, self._output_replica = step.weight_version, step.dp_rank
        self._monitor.on_step(step.outputs, step.dp_rank or 0)
        for output in step.outputs:
            self._on_output(output)

    def _assign_rids(self, requests: list[GenerationRequest]) -> list[str]:
        rids = [request.rid or os.urandom(16).hex() for request in requests]
        seen = set()
        for rid in rids:
            if rid in seen or rid in self._ids_by_rid:
                raise RequestError(f"Another running request has the rid {rid!r}.", param="rid")
            seen.add(rid)
        return rids

    def _abandon(self, ids: range) -> None:
        """Ends sequences at once, without waiting for the worker to agree."""
        running = [id for id in ids if id in self._running]
        for id in running:
            self._running[id][0].on_success = None
        self._output_replica = None
        for id in running:
            self._on_output(Output(id, finish=Finish("abort", message="The caller closed the stream.")))
        self._send([Abort(running)])

    def _on_output(self, output: Output) -> None:
        entry = self._running.get(output.id)
        if entry is None:
            return
        builder, reply_stream, shared = entry
        if shared is None:
            self._deliver(output, builder, reply_stream)
            return
        for ready in shared.pass_on(output):
            if entry := self._running.get(ready.id):
                self._deliver(ready, entry[0], reply_stream)
                # The worker still runs a sequence that was ended here, because its first sample failed.
                ended_here = ready is not output and ready.finish and ready.timings is None
                if ended_here and self._health.failure is None:
                    self._send([Abort([ready.id])])

    def _deliver(self, output: Output, builder: ReplyBuilder, reply_stream: ReplyStream) -> None:
        if output.finish is not None:
            # First: if it raises, the shutdown that follows must still find the request.
            delta = builder.advance(output, self._output_version, self._output_replica)
            del self._running[output.id]
            self._images.release(output.id)
            if output.drafts is not None:
                self.draft_totals.add(output.drafts)
            siblings = self._ids_by_rid[builder.rid]
            siblings.remove(output.id)
            if not siblings:
                del self._ids_by_rid[builder.rid]
            reply_stream.deliver(delta)
            self._monitor.on_finish(output.id, delta)
        elif builder.stopped is None:
            reply_stream.deliver(builder.advance(output, self._output_version, self._output_replica))
            if builder.stopped is not None:
                self._send([Abort([output.id])])  # its answer brings the timings
