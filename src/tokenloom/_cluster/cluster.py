"""Stands where the frontend expects one worker, for any number of them."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from tokenloom._cluster.broadcast import Broadcast
from tokenloom._cluster.dispatcher import Ledger
from tokenloom._cluster.prefill import PrefillReplica
from tokenloom._cluster.replica import Replica
from tokenloom._cluster.restart import NotBack, Restart
from tokenloom._cluster.routing import Router
from tokenloom._cluster.worker import SILENT_SECONDS, Death, Host
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import (
    Command,
    CommitWeights,
    Continue,
    FlushCache,
    LoadAdapter,
    Pause,
    PrepareWeights,
    SetReleased,
    UnloadAdapter,
)
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import (
    Abort,
    Call,
    CallResult,
    Failed,
    FromWorker,
    Output,
    Ready,
    ReplicaStates,
    StepOutputs,
    Submit,
    ToWorker,
)
from tokenloom._watchdog import Watchdog

_log = logging.getLogger("tokenloom")

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.25, 30.0
# A replica is no longer waited for after so many starts that fail by themselves, or after so long an outage.
_MOST_FAULTS, _LONGEST_OUTAGE_SECONDS = 3, 300.0


class Steering(NamedTuple):
    """What the frontend knows about the state that workers are meant to be in."""

    replay: Callable[[], list[Command]]
    weight_version: Callable[[], str]
    is_suspended: Callable[[], bool]


class Cluster:
    """Sends `Failed` only when no replica serves and none can come back."""

    steering: Steering

    def __init__(self, config: EngineConfig, info: Ready, replicas: list[Replica], host: Host) -> None:
        self._config = config
        self._info = info
        self._replicas = replicas
        self._host = host
        self._decoders = replicas[: config.dp_size]
        self._prefill = PrefillReplica(replicas[-1]) if len(replicas) > config.dp_size else None
        self._router = Router(config, self._decoders)
        self._ledger = Ledger(self._decoders, self._router, self._prefill, self._end_soon)
        patience = max(SILENT_SECONDS, config.watchdog_timeout)
        self._calls = Broadcast(
            replicas, patience, self._on_result, self._on_dissent, lambda: self._ledger.has_begun_replies
        )
        self._restarts: dict[Replica, asyncio.Task[None]] = {}
        self._hopeless: set[Replica] = set()
        self._is_stopped = False

    def listen(self, on_message: Callable[[FromWorker], None]) -> None:
        self._deliver = on_message
        self._loop = asyncio.get_running_loop()
        for replica in self._replicas:
            self._watch(replica)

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
        for replica in self._replicas:
            replica.watchdog.cancel()
            replica.unlink()

    def _watch(self, replica: Replica) -> None:
        assert replica.link is not None
        replica.link.listen(partial(self._on_message, replica), partial(self._lose, replica))
        replica.watchdog = Watchdog(
            self._config.watchdog_timeout,
            lambda: self.steering.is_suspended(),
            partial(self._on_silence, replica),
        )

    def _on_message(self, replica: Replica, message: FromWorker) -> None:
        prefill = self._prefill if replica.index == self._config.dp_size else None
        if isinstance(message, CallResult):
            self._calls.record(replica, message)
        elif isinstance(message, StepOutputs) and prefill:
            prefill.record(message.outputs)
        elif isinstance(message, StepOutputs):
            self._ledger.record(replica, message.outputs)
            if self._config.dp_size > 1:
                message.dp_rank = replica.index
            self._deliver(message)
            self._ledger.dispatch()
        replica.watchdog.heard(has_work=bool(prefill.running if prefill else replica.streams))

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
            for replica in self._replicas:
                self._router.forget_cache(replica)
        if result.error is None and isinstance(command, SetReleased) and "weights" not in command.parts:
            self._ledger.has_weights = True
            self._ledger.dispatch()
        self._deliver(result)

    def _on_dissent(self, replica: Replica, cause: str) -> None:
        self._lose(replica, Death(cause, "outside"))

    def _on_silence(self, replica: Replica) -> None:
        if replica.watchdog.stuck and replica.link is not None:
            replica.link.receive()  # it may be this process that was held up
        if replica.watchdog.stuck:
            seconds = self._config.watchdog_timeout
            self._lose(
                replica, Death(f"The worker was stuck: it took no step in {seconds:g} seconds.", "crash")
            )

    def _lose(self, replica: Replica, death: Death) -> None:
        if self._is_stopped or not replica.serves:
            return
        replica.outage = death.cause
        replica.watchdog.cancel()
        replica.unlink()
        replica.worker.kill()
        _log.error(
            "Replica %d is restarting, with %d unfinished. %s",
            replica.index,
            len(replica.streams),
            death.cause,
        )
        self._report(lost=death.cause)
        self._restarts[replica] = asyncio.create_task(self._bring_back(replica))
        if self._prefill is not None and replica is self._prefill.replica:
            self._prefill.running.clear()
        if any(map(_aborts, self._calls.unanswered_by(replica))):
            self._ledger.abort([stream.id for stream in replica.streams.values() if stream.reply])
        self._ledger.take_back(replica, death)
        self._calls.drop(replica, death.cause)
        self._give_up_if_hopeless()

    async def _bring_back(self, replica: Replica) -> None:
        """Goes on trying for as long as the engine lives."""
        faults, delay, deadline = 0, _FIRST_DELAY_SECONDS, self._loop.time() + _LONGEST_OUTAGE_SECONDS
        while True:
            try:
                await Restart(replica, self._host, self._info, self._calls, self.steering.replay).run()
                break
            except NotBack as failure:
                replica.outage, is_fault = failure.death.cause, failure.death.kind != "outside"
            replica.failed_starts += 1
            faults += is_fault
            _log.error("Replica %d could not restart. %s", replica.index, replica.outage)
            if faults >= _MOST_FAULTS or self._loop.time() > deadline:
                self._hopeless.add(replica)
            self._report()
            self._ledger.dispatch()
            self._give_up_if_hopeless()
            await asyncio.sleep(delay)
            if is_fault or replica in self._hopeless:
                delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
        replica.outage, replica.failed_starts = None, 0
        self._hopeless.discard(replica)
        self._watch(replica)
        self._calls.admit(replica, self._ledger.dispatch)
        _log.warning("Replica %d serves again.", replica.index)
        self._report()

    def _give_up_if_hopeless(self) -> None:
        if self._hopeless.issuperset(self._decoders):
            self._deliver(Failed(f"No worker can be restarted. {self._replicas[0].outage}"))

    def _report(self, lost: str | None = None) -> None:
        self._deliver(ReplicaStates([replica.outage for replica in self._decoders], lost))


def _aborts(command: Command) -> bool:
    """Whether it ends the requests that are under way."""
    is_pause = isinstance(command, Pause) and command.mode == "abort"
    return is_pause or (isinstance(command, CommitWeights) and command.abort)
