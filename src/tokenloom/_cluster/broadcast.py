"""Takes each call to every rank that serves, and merges their answers."""

import asyncio
from collections import deque
from collections.abc import Callable

from tokenloom._cluster.link import encode
from tokenloom._cluster.rank import Rank
from tokenloom._protocol.adapters import UnloadAdapter
from tokenloom._protocol.control import (
    AwaitDrain,
    Command,
    CommitWeights,
    DiscardWeights,
    FlushCache,
    GetLoad,
    PrepareWeights,
    SetReleased,
)
from tokenloom._protocol.profiling import StartProfile, StopProfile
from tokenloom._protocol.worker import Call, CallResult

_PASSING = (AwaitDrain, FlushCache, GetLoad, StartProfile, StopProfile)  # a later worker need not hear these
_PATIENT = (AwaitDrain, UnloadAdapter)  # these are answered when requests end, however long that takes
_FINAL = (CommitWeights, SetReleased)  # these cannot be taken back, so a rank that differs is replaced
_MOST_DEATHS = 3  # of all the workers that had a call, since the call may be what ends them
_DRAIN_RETRY_SECONDS = 0.05


class OpenCall:
    def __init__(self, call: Call) -> None:
        self.id = call.call_id
        self.command: Command = call.command
        self.frame = encode(call)
        self.is_lasting = not isinstance(call.command, _PASSING)
        self.waiting: dict[Rank, asyncio.TimerHandle] = {}  # each with its time limit
        self.results: dict[Rank, CallResult] = {}
        self.deaths = 0
        self.succeeded: bool | None = None  # until it is answered


class Broadcast:
    """A call does not wait for a rank that is down, unless all are. Such a rank follows a `journal`."""

    def __init__(
        self,
        ranks: list[Rank],
        patience: float,
        on_result: Callable[[Command, CallResult], None],
        on_dissent: Callable[[Rank, str], None],
        has_begun_replies: Callable[[], bool],
    ) -> None:
        self.answered = 0
        self.prepared: PrepareWeights | None = None  # and not yet committed
        self.journals: dict[Rank, deque[OpenCall]] = {}
        self._ranks = ranks
        self._patience = patience
        self._on_result = on_result
        self._on_dissent = on_dissent
        self._has_begun_replies = has_begun_replies
        self._open: dict[int, OpenCall] = {}
        self._held: list[Call] = []

    def send(self, message: Call) -> None:
        # A rank repeats updates no faster than they are made, so it might never catch up with a run of them.
        if self.journals and isinstance(message.command, PrepareWeights):
            self._held.append(message)
            return
        call = self._open[message.call_id] = OpenCall(message)
        if call.is_lasting:
            for journal in self.journals.values():
                journal.append(call)
        self._ask_all(call)

    def record(self, rank: Rank, result: CallResult) -> None:
        call = self._open.get(result.call_id)
        if call is not None and rank in call.waiting:
            call.waiting.pop(rank).cancel()
            call.results[rank] = result
            self._conclude(call)

    def unanswered_by(self, rank: Rank) -> list[Command]:
        return [call.command for call in self._open.values() if rank in call.waiting]

    def drop(self, rank: Rank, cause: str) -> None:
        """The rank no longer serves."""
        for call in list(self._open.values()):
            if rank in call.waiting:
                call.waiting.pop(rank).cancel()
                call.deaths += not (call.waiting or call.results)
                if call.deaths < _MOST_DEATHS:
                    self._conclude(call)
                else:
                    self._close(call, CallResult(call.id, error=cause, status=503))

    def start_journal(self, rank: Rank) -> deque[OpenCall]:
        """The lasting calls that have no answer yet, and from now on each new one."""
        self.journals[rank] = deque(call for call in self._open.values() if call.is_lasting)
        return self.journals[rank]

    def end_journal(self, rank: Rank) -> None:
        """The rank has caught up, or never will."""
        self.journals.pop(rank, None)
        held, self._held = self._held, []
        for message in held:
            self.send(message)

    def admit(self, rank: Rank, send_sequences: Callable[[], None]) -> None:
        """The rank serves again. Its state is settled before it gets sequences, and looked at after."""
        unheard = self.journals[rank]
        calls = [
            call for call in self._open.values() if call in unheard or not (call.waiting or call.results)
        ]
        for call in calls:
            if call.is_lasting:
                self._ask(rank, call)
        send_sequences()
        for call in calls:
            self._ask(rank, call)
        self.end_journal(rank)

    def _ask_all(self, call: OpenCall) -> None:
        for rank in self._ranks:
            self._ask(rank, call)

    def _ask(self, rank: Rank, call: OpenCall) -> None:
        if rank.serves and rank not in call.waiting and call.succeeded is None:
            call.waiting[rank] = asyncio.get_running_loop().call_later(
                self._patience, self._on_overdue, rank, call
            )
            rank.send(call.frame)

    def _on_overdue(self, rank: Rank, call: OpenCall) -> None:
        """The watchdog rests during an update, so without this one hung worker would hold it up for ever."""
        if not isinstance(call.command, _PATIENT):
            self._on_dissent(
                rank, f"The worker was stuck: it answered no call in {self._patience:g} seconds."
            )

    def _conclude(self, call: OpenCall) -> None:
        if call.waiting or not call.results:
            return
        results = sorted(call.results.items(), key=lambda item: item[0].index)
        answers = [answer for _, result in results for answer in result.answers]
        refusals = [(rank, result) for rank, result in results if result.error is not None]
        is_final = isinstance(call.command, _FINAL)
        # A restarted rank has no profile to stop.
        if refusals and not (answers and (is_final or isinstance(call.command, StopProfile))):
            rank, refusal = refusals[0]
            error = f"Rank {rank.index}: {refusal.error}" if answers else refusal.error
            self._close(call, CallResult(call.id, error=error, status=refusal.status))
        elif isinstance(call.command, AwaitDrain) and self._has_begun_replies():
            call.results = {}  # they have moved to a rank that had already answered
            asyncio.get_running_loop().call_later(_DRAIN_RETRY_SECONDS, self._ask_all, call)
        else:
            dissent = _dissent(call.command, results) if is_final else {}
            agreed = [answer for rank, result in results if rank not in dissent for answer in result.answers]
            self._close(call, CallResult(call.id, agreed))
            for rank, cause in dissent.items():
                self._on_dissent(rank, cause)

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


def _dissent(command: Command, results: list[tuple[Rank, CallResult]]) -> dict[Rank, str]:
    """The ranks that a final command has left in another state than the rest, and why."""
    identities = {rank: result.answers[0]["identity"] for rank, result in results if result.error is None}
    wanted = next(iter(identities.values()))
    if isinstance(command, CommitWeights) and command.identity in identities.values():
        wanted = command.identity
    return {
        rank: f"The worker could not follow the others. {result.error or 'It has read other weights.'}"
        for rank, result in results
        if identities.get(rank) != wanted
    }
