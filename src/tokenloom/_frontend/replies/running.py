"""The sequences that workers run: sends each off, and hands its outputs to its caller until it ends."""

import asyncio
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from msgspec.structs import replace

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.callers import Caller
from tokenloom._frontend.gil import loop_first
from tokenloom._frontend.images.intake import ImageIntake
from tokenloom._frontend.monitor import Monitor, ReceivedRequest
from tokenloom._frontend.monitor.health import Health
from tokenloom._frontend.monitor.stats import DraftTotals
from tokenloom._frontend.receipts.issuing import Receipts, Recorder
from tokenloom._frontend.replies.reply_builder import ReplyBuilder
from tokenloom._frontend.replies.reply_stream import ReplyStream
from tokenloom._frontend.replies.shared_prompt import SharedPrompt
from tokenloom._frontend.requests.budget import Account
from tokenloom._frontend.requests.costs import TOKENS_AT_A_TIME, PlanCost
from tokenloom._frontend.requests.planner import OnSuccess
from tokenloom._frontend.requests.validation import Plan
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest
from tokenloom._protocol.worker import ABORTED, Abort, Finish, Output, Ready, StepOutputs, Submit, ToWorker

_SENT_AT_ONCE, _ENDED_AT_ONCE = 128, 512  # other calls and the streams get their turns between these
_CLOSED = Finish("abort", message="The caller closed the stream.")


@dataclass(slots=True)
class _Reply:
    builder: ReplyBuilder
    recorder: Recorder
    stream: ReplyStream
    shared: SharedPrompt | None
    account: Account  # it stays open until this reply ends
    paid_tokens: int
    token_bytes: int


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
        receipts: Receipts,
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
        self._receipts = receipts
        self._running: dict[int, _Reply] = {}
        self._ids_by_rid: dict[tuple[Caller, str], set[int]] = {}
        self._unsent: dict[int, Submit] = {}
        self._output_identity = ""
        self._output_version = config.weight_version  # of the weights behind the outputs in hand
        self._output_replica: int | None = None

    def __len__(self) -> int:
        return len(self._running)

    def start(
        self,
        plans: list[tuple[Plan, OnSuccess | None]],
        costs: list[PlanCost],
        received: list[ReceivedRequest],
        account: Account,
    ) -> ReplyStream:
        """Starts every sequence, or raises `RequestError` and starts none."""
        reply_count = sum(plan.request.sampling.n for plan, _ in plans)
        rids = self._assign_rids([plan.request for plan, _ in plans], account.caller)
        ids = range(self._next_id, self._next_id + reply_count)
        self._next_id = ids.stop
        stream = ReplyStream(
            reply_count, partial(self._end_now, ids, _CLOSED), self._config.slow_reader_timeout
        )
        submits: list[Submit] = []
        for rid, (plan, on_success), cost, original in zip(rids, plans, costs, received, strict=True):
            shared = None
            if plan.request.sampling.n > 1 and SharedPrompt.applies_to(plan.submit):
                shared = SharedPrompt(plan.submit, ids[len(submits)], self._info.hidden_size)
            later = shared.later_sample() if shared else plan.submit
            for sample_index in range(plan.request.sampling.n):
                id = ids[len(submits)]
                builder = ReplyBuilder(plan, len(submits), rid, self._tokenizer, self._info.hidden_size)
                if on_success:
                    builder.on_success = partial(on_success, rid)
                recorder = self._receipts.recorder(plan, sample_index)
                self._running[id] = _Reply(
                    builder, recorder, stream, shared, account, cost.paid_tokens, cost.each_token
                )
                account.users += 1
                self._monitor.on_start(id, rid, plan, builder.tokens, original)
                self._ids_by_rid.setdefault((account.caller, rid), set()).add(id)
                first = plan.submit.sampling.sample_index  # 0, except in an audit
                sampling = replace(plan.submit.sampling, sample_index=first + sample_index)
                submits.append(replace(later if sample_index else plan.submit, id=id, sampling=sampling))
        self._images.hold(submits)
        if not self._unsent and reply_count > _SENT_AT_ONCE:
            asyncio.get_running_loop().call_soon(self._send_more)
        self._unsent |= {submit.id: submit for submit in submits[_SENT_AT_ONCE:]}
        self._send(submits[:_SENT_AT_ONCE])
        return stream

    def abort(self, caller: Caller, rid: str | None, abort_all: bool) -> None:
        if abort_all:
            ids = [id for id, reply in self._running.items() if caller.may_abort(reply.account.caller)]
        else:
            ids = list(self._ids_by_rid.get((caller, rid or ""), ()))
        self._abort(ids)

    def abort_call(self, account: Account, rids: set[str | None]) -> None:
        """Those of its replies that have one of the rids. None stands for all."""
        own = [(id, reply) for id, reply in self._running.items() if reply.account is account]
        self._abort([id for id, reply in own if None in rids or reply.builder.rid in rids])

    def _abort(self, ids: list[int]) -> None:
        if sent := [id for id in ids if id not in self._unsent]:
            self._send([Abort(sent)])
        for id in ids:
            if id in self._unsent:
                self._on_output(Output(id, finish=ABORTED))

    def fail_all(self, reason: str) -> None:
        for id in list(self._running):
            self._on_output(Output(id, finish=Finish("abort", message=reason, status=503)))

    def on_step(self, step: StepOutputs) -> None:
        self._output_version, self._output_replica = step.weight_version, step.dp_rank
        self._output_identity = step.weights_identity
        self._monitor.on_step(step.outputs, step.dp_rank or 0)
        for output in step.outputs:
            self._on_output(output)

    def _assign_rids(self, requests: list[GenerationRequest], caller: Caller) -> list[str]:
        # In one call, since each gives up the GIL.
        drawn = os.urandom(16 * len(requests)).hex(" ", 16).split()
        rids = [request.rid or rid for request, rid in zip(requests, drawn, strict=True)]
        seen = set()
        for rid in rids:
            if rid in seen or (caller, rid) in self._ids_by_rid:
                raise RequestError(f"Another running request has the rid {rid!r}.", param="rid")
            seen.add(rid)
        return rids

    def _send_more(self) -> None:
        submits = [self._unsent.pop(id) for id in list(islice(self._unsent, _SENT_AT_ONCE))]
        if self._unsent:
            asyncio.get_running_loop().call_soon(self._send_more)
        with loop_first():
            self._send(submits)

    def _end_now(self, ids: Iterable[int], finish: Finish) -> None:
        """Ends sequences without waiting for the worker to agree."""
        running = [id for id in ids if id in self._running]
        for id in running:
            self._running[id].builder.on_success = None
            self._unsent.pop(id, None)
        self._end_some(running, finish)
        self._send([Abort(running)])

    def _end_some(self, ids: list[int], finish: Finish) -> None:
        replica, self._output_replica = self._output_replica, None
        for id in ids[:_ENDED_AT_ONCE]:
            self._on_output(Output(id, finish=finish))
        self._output_replica = replica
        if rest := ids[_ENDED_AT_ONCE:]:
            asyncio.get_running_loop().call_soon(self._end_some, rest, finish)

    def _on_output(self, output: Output) -> None:
        if output.finish is not None:
            self._unsent.pop(output.id, None)
        reply = self._running.get(output.id)
        if reply is None:
            return
        if reply.shared is None:
            self._deliver(output, reply)
            return
        for ready in reply.shared.pass_on(output):
            if sample := self._running.get(ready.id):
                self._deliver(ready, sample)
                # The worker still runs a sequence that was ended here, because its first sample failed.
                ended_here = ready is not output and ready.finish and ready.timings is None
                if ended_here and self._health.failure is None:
                    self._send([Abort([ready.id])])

    def _deliver(self, output: Output, reply: _Reply) -> None:
        builder = reply.builder
        if builder.stopped is not None and output.finish is None:
            return
        # First: if it raises, the shutdown that follows must still find the request.
        delta = builder.advance(output, self._output_version, self._output_replica)
        reply.recorder.note(delta, self._output_identity)
        if output.finish is not None:
            self._forget(output, reply)
            reply.stream.deliver(delta)
            self._monitor.on_finish(output.id, delta)
            return
        reply.stream.deliver(delta)
        if builder.stopped is not None:
            self._send([Abort([output.id])])  # its answer brings the timings
        elif len(builder.tokens) > reply.paid_tokens:
            self._make_room(output.id, reply)

    def _make_room(self, id: int, reply: _Reply) -> None:
        try:
            reply.account.grow(TOKENS_AT_A_TIME * reply.token_bytes, "its replies")
        except RequestError as error:
            self._end_now([id], Finish("abort", message=str(error), status=error.status))
        else:
            reply.paid_tokens += TOKENS_AT_A_TIME

    def _forget(self, output: Output, reply: _Reply) -> None:
        del self._running[output.id]
        self._images.release(output.id)
        if output.drafts is not None:
            self.draft_totals.add(output.drafts)
        key = reply.account.caller, reply.builder.rid
        self._ids_by_rid[key].remove(output.id)
        if not self._ids_by_rid[key]:
            del self._ids_by_rid[key]
        reply.account.close()
