"""Takes each call to every replica that serves, and merges their answers."""

import asyncio
from collections import deque
from collections.abc import Callable

from tokenloom._cluster.link import encode
from tokenloom._cluster.replica import Replica
from tokenloom._protocol.control import (
    AwaitDrain,
    Command,
    CommitWeights,
    DiscardWeights,
    FlushCache,
    GetLoad,
    PrepareWeights,
    SetReleased,
    StartProfile,
    StopProfile,
    UnloadAdapter,
)
from tokenloom._protocol.worker import Call, CallResult

_PASSING = (AwaitDrain, FlushCache, GetLoad, StartProfile, StopProfile)  # a later worker need not hear these
_PATIENT = (AwaitDrain, UnloadAdapter)  # these are answered when requests end, however long that takes
_FINAL = (CommitWeights, SetReleased)  # these cannot be taken back, so a replica that differs is replaced
_MOST_DEATHS = 3  # of all the workers that had a call, since the call may be what ends them
_DRAIN_RETRY_SECONDS = 0.05


class OpenCall:
    def __init__(self, call: Call) -> None:
        self.id = call.call_id
        self.command: Command = call.command
        self.frame = encode(call)
        self.is_lasting = not isinstance(call.command, _PASSING)
        self.waiting: dict[Replica, asyncio.TimerHandle] = {}  # each with its time limit
        self.results: dict[Replica, CallResult] = {}
        self.deaths = 0
        self.succeeded: bool | None = None  # until it is answered


class Broadcast:
    """A call does not wait for a replica that is down, unless all are. Such a replica follows a `journal`."""

    def __init__(
        self,
        replicas: list[Replica],
        patience: float,
        on_result: Callable[[Command, CallResult], None],
        on_dissent: Callable[[Replica, str], None],
        has_begun_replies: Callable[[], bool],
    ) -> None:
        self.answered = 0
        self.prepared: PrepareWeights | None = None  # and not yet committed
        self.journals: dict[Replica, deque[OpenCall]] = {}
        self._replicas = replicas
        self._patience = patience
        self._on_result = on_result
        self._on_dissent = on_dissent
        self._has_begun_replies = has_begun_replies
        self._open: dict[int, OpenCall] = {}
        self._held: list[Call] = []

    def send(self, message: Call) -> None:
        # A replica repeats updates no faster than they come, so it might never catch up with a run of them.
        if self.journals and isinstance(message.command, PrepareWeights):
            self._held.append(message)
            return
        call = self._open[message.call_id] = OpenCall(message)
        if call.is_lasting:
            for journal in self.journals.values():
                journal.append(call)
        self._ask_all(call)

    def record(self, replica: Replica, result: CallResult) -> None:
        call = self._open.get(result.call_id)
        if call is not None and replica in call.waiting:
            call.waiting.pop(replica).cancel()
            call.results[replica] = result
            self._conclude(call)

    def unanswered_by(self, replica: Replica) -> list[Command]:
        return [call.command for call in self._open.values() if replica in call.waiting]

    def drop(self, replica: Replica, cause: str) -> None:
        """The replica no longer serves."""
        for call in list(self._open.values()):
            if replica in call.waiting:
                call.waiting.pop(replica).cancel()
                call.deaths += not (call.waiting or call.results)
                if call.deaths < _MOST_DEATHS:
                    self._conclude(call)
                else:
                    self._close(call, CallResult(call.id, error=cause, status=503))

    def start_journal(self, replica: Replica) -> deque[OpenCall]:
        """The lasting calls that have no answer yet, and from now on each new one."""
        self.journals[replica] = deque(call for call in self._open.values() if call.is_lasting)
        return self.journals[replica]

    def end_journal(self, replica: Replica) -> None:
        """The replica has caught up, or never will."""
        self.journals.pop(replica, None)
        held, self._held = self._held, []
        for message in held:
            self.send(message)

    def admit(self, replica: Replica, send_sequences: Callable[[], None]) -> None:
        """The replica serves again. Its state is settled before it gets sequences, and looked at after."""
        unheard = self.journals[replica]
        calls = [
            call for call in self._open.values() if call in unheard or not (call.waiting or call.results)
        ]
        for call in calls:
            if call.is_lasting:
                self._ask(replica, call)
        send_sequences()
        for call in calls:
            self._ask(replica, call)
        self.end_journal(replica)

    def _ask_all(self, call: OpenCall) -> None:
        for replica in self._replicas:
            self._ask(replica, call)

    def _ask(self, replica: Replica, call: OpenCall) -> None:
        if replica.serves and replica not in call.waiting and call.succeeded is None:
            call.waiting[replica] = asyncio.get_running_loop().call_later(
                self._patience, self._on_overdue, replica, call
            )
            replica.send(call.frame)

    def _on_overdue(self, replica: Replica, call: OpenCall) -> None:
        """The watchdog rests during an update, so without this one hung worker would hold it up for ever."""
        if not isinstance(call.command, _PATIENT):
            self._on_dissent(
                replica, f"The worker was stuck: it answered no call in {self._patience:g} seconds."
            )

    def _conclude(self, call: OpenCall) -> None:
        if call.waiting or not call.results:
            return
        results = sorted(call.results.items(), key=lambda item: item[0].index)
        answers = [answer for _, result in results for answer in result.answers]
        refusals = [(replica, result) for replica, result in results if result.error is not None]
        is_final = isinstance(call.command, _FINAL)
        # A restarted replica has no profile to stop.
        if refusals and not (answers and (is_final or isinstance(call.command, StopProfile))):
            replica, refusal = refusals[0]
            error = f"Replica {replica.index}: {refusal.error}" if answers else refusal.error
            self._close(call, CallResult(call.id, error=error, status=refusal.status))
        elif isinstance(call.command, AwaitDrain) and self._has_begun_replies():
            call.results = {}  # they have moved to a replica that had already answered
            asyncio.get_running_loop().call_later(_DRAIN_RETRY_SECONDS, self._ask_all, call)
        else:
            dissent = _dissent(call.command, results) if is_final else {}
            agreed = [
                answer for replica, result in results if replica not in dissent for answer in result.answers
            ]
            self._close(call, CallResult(call.id, agreed))
            for replica, cause in dissent.items():
                self._on_dissent(replica, cause)

    def _close(self, call: OpenCall, result: CallResult) -> None:
        if self._open.pop(call.id, None) is None:
            return
        call.succeeded = result.error is None
        self.answered += 1
        if isinstance(call.command, PrepareWeights) and call.succeeded:
            self.prepared = call.command
        elif isinstance(call.command, PrepareWeights | CommitWeights | DiscardWeights):
            self.prepared = None
        self._on_result(call.command, result)


def _dissent(command: Command, results: list[tuple[Replica, CallResult]]) -> dict[Replica, str]:
    """The replicas that a final command has left in another state than the rest, and why."""
    identities = {
        replica: result.answers[0]["identity"] for replica, result in results if result.error is None
    }
    wanted = next(iter(identities.values()))
    if isinstance(command, CommitWeights) and command.identity in identities.values():
        wanted = command.identity
    return {
        replica: f"The worker could not follow the others. {result.error or 'It has read other weights.'}"
        for replica, result in results
        if identities.get(replica) != wanted
    }
