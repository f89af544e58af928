"""Stands where the frontend expects one worker, for any number of them."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from tokenloom._cluster.broadcast import Broadcast
from tokenloom._cluster.ledger import Ledger
from tokenloom._cluster.prefill import PrefillRank
from tokenloom._cluster.rank import Rank
from tokenloom._cluster.restart import NotBack, Restart
from tokenloom._cluster.routing import Router
from tokenloom._cluster.worker import SILENT_SECONDS, Death, Host
from tokenloom._protocol.adapters import LoadAdapter, UnloadAdapter
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import (
    Command,
    CommitWeights,
    Continue,
    FlushCache,
    Pause,
    PrepareWeights,
    SetReleased,
)
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import (
    Abort,
    Call,
    CallResult,
    Failed,
    FromWorker,
    Output,
    RankStates,
    Ready,
    StepOutputs,
    Submit,
    ToWorker,
)
from tokenloom._watchdog import Watchdog

_log = logging.getLogger("tokenloom")

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.25, 30.0
# A rank is no longer waited for after so many starts that fail by themselves, or after so long an outage.
_MOST_FAULTS, _LONGEST_OUTAGE_SECONDS = 3, 300.0


class Steering(NamedTuple):
    """What the frontend knows about the state that workers are meant to be in."""

    replay: Callable[[], list[Command]]
    weight_version: Callable[[], str]
    is_suspended: Callable[[], bool]


class Cluster:
    """Sends `Failed` only when no rank serves and none can come back. Set `steering` before the loop runs."""

    steering: Steering

    def __init__(self, config: EngineConfig, info: Ready, ranks: list[Rank], host: Host) -> None:
        self._config = config
        self._info = info
        self._ranks = ranks
        self._host = host
        self._replicas = ranks[: config.dp_size]
        self._prefill = PrefillRank(ranks[-1]) if len(ranks) > config.dp_size else None
        self._router = Router(config, self._replicas)
        self._ledger = Ledger(self._replicas, self._router, self._prefill, self._end_soon)
        patience = max(SILENT_SECONDS, config.watchdog_timeout)
        self._calls = Broadcast(
            ranks, patience, self._on_result, self._on_dissent, lambda: self._ledger.has_begun_replies
        )
        self._restarts: dict[Rank, asyncio.Task[None]] = {}
        self._hopeless: set[Rank] = set()
        self._is_stopped = False

    def listen(self, on_message: Callable[[FromWorker], None]) -> None:
        self._deliver = on_message
        self._loop = asyncio.get_running_loop()
        for rank in self._ranks:
            self._watch(rank)

    def send(self, messages: Iterable[ToWorker]) -> None:
        for message in () if self._is_stopped else messages:
            if isinstance(message, Submit):
                self._ledger.submit(message)
            elif isinstance(message, Abort):
                self._ledger.abort(message.ids)
            else:
                self._call(message)

    def stop(self) -> None:
        """Nothing is heard or restarted from now on."""
        self._is_stopped = True
        for task in self._restarts.values():
            task.cancel()
        for rank in self._ranks:
            rank.watchdog.cancel()
            rank.unlink()

    def _watch(self, rank: Rank) -> None:
        assert rank.link is not None
        rank.link.listen(partial(self._on_message, rank), partial(self._lose, rank))
        rank.watchdog = Watchdog(
            self._config.watchdog_timeout,
            lambda: self.steering.is_suspended(),
            partial(self._on_silence, rank),
        )

    def _on_message(self, rank: Rank, message: FromWorker) -> None:
        prefill = self._prefill if rank.index == self._config.dp_size else None
        if isinstance(message, CallResult):
            self._calls.record(rank, message)
        elif isinstance(message, StepOutputs) and prefill:
            prefill.record(message.outputs)
        elif isinstance(message, StepOutputs):
            self._ledger.record(rank, message.outputs)
            if self._config.dp_size > 1:
                message.dp_rank = rank.index
            self._deliver(message)
            self._ledger.dispatch()
        rank.watchdog.heard(has_work=bool(prefill.running if prefill else rank.streams))

    def _end_soon(self, output: Output) -> None:
        """Not at once, since the frontend may be in the middle of a step's outputs."""
        self._loop.call_soon(self._deliver, StepOutputs([output], self.steering.weight_version()))

    def _call(self, call: Call) -> None:
        match call.command:
            case PrepareWeights(overlays=[_, *_]) if self._config.ray_address is not None:
                raise RequestError(
                    "Tensors cannot be sent to workers under --ray-address: update from a checkpoint instead."
                )
            case LoadAdapter(digest=digest):  # at once, or a stream that moves meanwhile would unload it
                self._ledger.adapters[digest] = call.command
            case UnloadAdapter(digest=digest):
                self._ledger.adapters.pop(digest, None)
            case SetReleased(parts=parts) if "weights" in parts:
                self._ledger.has_weights = False
            case command if _aborts(command):
                self._ledger.abort_interrupted()
        self._calls.send(call)
        if isinstance(call.command, Pause | Continue):
            self._ledger.is_paused = isinstance(call.command, Pause)
            self._ledger.dispatch()

    def _on_result(self, command: Command, result: CallResult) -> None:
        if result.error is None and isinstance(command, FlushCache | CommitWeights | SetReleased):
            for rank in self._ranks:
                self._router.forget_cache(rank)
        if result.error is None and isinstance(command, SetReleased) and "weights" not in command.parts:
            self._ledger.has_weights = True
            self._ledger.dispatch()
        self._deliver(result)

    def _on_dissent(self, rank: Rank, cause: str) -> None:
        self._lose(rank, Death(cause, "outside"))

    def _on_silence(self, rank: Rank) -> None:
        if rank.watchdog.stuck and rank.link is not None:
            rank.link.receive()  # it may be this process that was held up
        if rank.watchdog.stuck:
            seconds = self._config.watchdog_timeout
            self._lose(rank, Death(f"The worker was stuck: it took no step in {seconds:g} seconds.", "crash"))

    def _lose(self, rank: Rank, death: Death) -> None:
        if self._is_stopped or not rank.serves:
            return
        rank.outage = death.cause
        rank.watchdog.cancel()
        rank.unlink()
        rank.worker.kill()
        _log.error(
            "Rank %d is restarting, with %d unfinished. %s", rank.index, len(rank.streams), death.cause
        )
        self._report(lost=death.cause)
        self._restarts[rank] = asyncio.create_task(self._bring_back(rank))
        if self._prefill is not None and rank is self._prefill.rank:
            self._prefill.running.clear()
        if any(map(_aborts, self._calls.unanswered_by(rank))):
            self._ledger.abort([stream.id for stream in rank.streams.values() if stream.reply])
        self._ledger.take_back(rank, death)
        self._calls.drop(rank, death.cause)
        self._give_up_if_hopeless()

    async def _bring_back(self, rank: Rank) -> None:
        """Goes on trying for as long as the engine lives."""
        faults, delay, deadline = 0, _FIRST_DELAY_SECONDS, self._loop.time() + _LONGEST_OUTAGE_SECONDS
        while True:
            try:
                await Restart(rank, self._host, self._info, self._calls, self.steering.replay).run()
                break
            except NotBack as failure:
                rank.outage, is_fault = failure.death.cause, failure.death.kind != "outside"
            rank.failed_starts += 1
            faults += is_fault
            _log.error("Rank %d could not restart. %s", rank.index, rank.outage)
            if faults >= _MOST_FAULTS or self._loop.time() > deadline:
                self._hopeless.add(rank)
            self._report()
            self._ledger.dispatch()
            self._give_up_if_hopeless()
            await asyncio.sleep(delay)
            if is_fault or rank in self._hopeless:
                delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
        rank.outage, rank.failed_starts = None, 0
        self._hopeless.discard(rank)
        self._watch(rank)
        self._calls.admit(rank, self._ledger.dispatch)
        _log.warning("Rank %d serves again.", rank.index)
        self._report()

    def _give_up_if_hopeless(self) -> None:
        if self._hopeless.issuperset(self._replicas):
            self._deliver(Failed(f"No worker can be restarted. {self._ranks[0].outage}"))

    def _report(self, lost: str | None = None) -> None:
        self._deliver(RankStates([rank.outage for rank in self._replicas], lost))


def _aborts(command: Command) -> bool:
    """Whether it ends the requests that are under way."""
    is_pause = isinstance(command, Pause) and command.mode == "abort"
    return is_pause or (isinstance(command, CommitWeights) and command.abort)
