"""Presents any number of workers to the frontend as one, and restarts those that die."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial

from tokenloom._checkpoints.folder import KeptFiles
from tokenloom._checkpoints.tokenizer_config import TOKENIZER_FILES
from tokenloom._cluster.broadcast import Broadcast
from tokenloom._cluster.dispatcher import Dispatcher, PrefillReplica
from tokenloom._cluster.replica import Replica
from tokenloom._cluster.restart import Restart, RestartFailed
from tokenloom._cluster.routing import Router
from tokenloom._cluster.worker import SILENT_SECONDS, Death, Host
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import Command
from tokenloom._protocol.desired_state import DesiredState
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
# Nothing waits for a replica after this many starts have failed by themselves, or after an outage this long.
_MOST_FAULTS, _LONGEST_OUTAGE_SECONDS = 3, 300.0


class Cluster:
    """Sends `Failed` only when no replica serves and none is expected to come back."""

    def __init__(self, config: EngineConfig, info: Ready, replicas: list[Replica], host: Host) -> None:
        self._config = config
        self._info = info
        self._replicas = replicas
        self._host = host
        self._tokenizer = KeptFiles(config.tokenizer_path or config.model_path, TOKENIZER_FILES)
        self._routed = replicas[: config.dp_size]  # all but the prefill replica
        self._prefill = PrefillReplica(replicas[-1]) if len(replicas) > config.dp_size else None
        self._router = Router(config, self._routed)
        self._calls: Broadcast = Broadcast(
            replicas,
            DesiredState.at_start(config, info.weights_identity),
            max(SILENT_SECONDS, config.watchdog_timeout),
            self._on_result,
            lambda replica, cause: self._lose(replica, Death(cause, "outside")),
            lambda: self._dispatcher.has_begun_replies,
        )
        self._dispatcher = Dispatcher(self._routed, self._router, self._prefill, self._calls, self._end_soon)
        self._restarts: dict[Replica, asyncio.Task[None]] = {}
        self._given_up: set[Replica] = set()  # restarts are still tried, but nothing waits for them
        self._is_stopped = False

    @property
    def state(self) -> DesiredState:
        return self._calls.state

    def listen(self, on_message: Callable[[FromWorker], None]) -> None:
        self._deliver = on_message
        self._loop = asyncio.get_running_loop()
        for replica in self._replicas:
            self._watch(replica)

    def send(self, messages: Iterable[ToWorker]) -> None:
        for message in () if self._is_stopped else messages:
            if isinstance(message, Submit):
                self._dispatcher.submit(message)
            elif isinstance(message, Abort):
                self._dispatcher.abort(message.ids)
            else:
                self._call(message)

    def stop(self) -> None:
        """From now on, no message is delivered and no worker is restarted."""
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
            partial(self._may_be_silent, replica),
            partial(self._on_silence, replica),
        )

    def _may_be_silent(self, replica: Replica) -> bool:
        """A worker obeys a pause or a release before the call is answered, so both states count."""
        if any(state.paused or state.released for state in (self.state, self._calls.next_state)):
            return True
        return any(command.delays_steps for command in self._calls.unanswered_by(replica))

    def _on_message(self, replica: Replica, message: FromWorker) -> None:
        prefill = self._prefill if replica.index == self._config.dp_size else None
        if isinstance(message, CallResult):
            self._calls.record(replica, message)
        elif isinstance(message, StepOutputs) and prefill:
            prefill.record(message.outputs)
        elif isinstance(message, StepOutputs):
            self._dispatcher.record(replica, message.outputs)
            if self._config.dp_size > 1:
                message.dp_rank = replica.index
            self._deliver(message)
            self._dispatcher.dispatch()
        replica.watchdog.heard(has_work=bool(prefill.running if prefill else replica.sequences))

    def _end_soon(self, output: Output) -> None:
        """Delivers it later, since the frontend may be in the middle of a step's outputs."""
        step = StepOutputs([output], self.state.weight_version, None, self.state.weights_identity)
        self._loop.call_soon(self._deliver, step)

    def _call(self, call: Call) -> None:
        if call.command.aborts_requests:
            self._dispatcher.abort_interrupted()
        self._calls.send(call)
        self._dispatcher.dispatch()

    def _on_result(self, command: Command, result: CallResult) -> None:
        if result.error is None and command.empties_cache:
            for replica in self._replicas:
                self._router.forget_cache(replica)
        self._dispatcher.dispatch()
        self._deliver(result)

    def _on_silence(self, replica: Replica) -> None:
        if replica.watchdog.stuck and replica.link is not None:
            replica.link.receive()  # it may be this process that was held up
        if replica.watchdog.stuck:
            cause = f"The worker was stuck: it took no step in {self._config.watchdog_timeout:g} seconds."
            self._lose(replica, Death(cause, "crash"))

    def _lose(self, replica: Replica, death: Death) -> None:
        """Takes the replica out of service, moves its sequences and calls, and begins its restart."""
        if self._is_stopped or not replica.serves:
            return
        replica.outage = death.cause
        replica.watchdog.cancel()
        replica.unlink()
        replica.worker.kill()
        count = len(replica.sequences)
        _log.error("Replica %d is restarting, with %d unfinished. %s", replica.index, count, death.cause)
        self._report(lost=death.cause)
        self._restarts[replica] = asyncio.create_task(self._restart(replica))
        if self._prefill is not None and replica is self._prefill.replica:
            self._prefill.running.clear()
        if any(command.aborts_requests for command in self._calls.unanswered_by(replica)):
            self._dispatcher.abort([each.id for each in replica.sequences.values() if each.reply])
        self._dispatcher.take_back(replica, death)
        self._calls.drop(replica, death.cause)
        self._fail_if_all_are_given_up()

    async def _restart(self, replica: Replica) -> None:
        """Goes on trying for as long as the engine runs."""
        faults, delay, deadline = 0, _FIRST_DELAY_SECONDS, self._loop.time() + _LONGEST_OUTAGE_SECONDS
        while True:
            try:
                await Restart(replica, self._host, self._info, self._calls, self._tokenizer).run()
                break
            except RestartFailed as failure:
                replica.outage, is_fault = failure.death.cause, failure.death.kind != "outside"
            replica.failed_starts += 1
            faults += is_fault
            _log.error("Replica %d could not restart. %s", replica.index, replica.outage)
            if faults >= _MOST_FAULTS or self._loop.time() > deadline:
                self._given_up.add(replica)
            self._report()
            self._dispatcher.dispatch()
            self._fail_if_all_are_given_up()
            await asyncio.sleep(delay)
            if is_fault or replica in self._given_up:
                delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
        replica.outage, replica.failed_starts = None, 0
        self._given_up.discard(replica)
        self._watch(replica)
        self._calls.admit(replica, self._dispatcher.dispatch)
        _log.warning("Replica %d serves again.", replica.index)
        self._report()

    def _fail_if_all_are_given_up(self) -> None:
        if self._given_up.issuperset(self._routed):
            self._deliver(Failed(f"No worker can be restarted. {self._replicas[0].outage}"))

    def _report(self, lost: str | None = None) -> None:
        self._deliver(ReplicaStates([replica.outage for replica in self._routed], lost))
