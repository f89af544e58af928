"""Takes each call to every replica that serves, merges their answers, and owns the desired state."""

import asyncio
from collections.abc import Callable

from tokenloom._cluster.link import encode
from tokenloom._cluster.replica import Replica
from tokenloom._protocol.control import Command
from tokenloom._protocol.desired_state import DesiredState
from tokenloom._protocol.worker import Call, CallResult

# A call fails after all the workers that had it have died this many times, since it may be what ends them.
_MOST_DEATHS = 3
_ASK_AGAIN_SECONDS = 0.05


class _OpenCall:
    def __init__(self, call: Call) -> None:
        self.id = call.call_id
        self.command: Command = call.command
        self.frame = encode(call)
        self.changes_state = self.command.state_key is not None
        self.waiting: dict[Replica, asyncio.TimerHandle] = {}  # each with its time limit
        self.results: dict[Replica, CallResult] = {}
        self.deaths = 0


class Broadcast:
    """A call does not wait for a replica that is down, unless all are.

    A call leaves the open calls and enters `state` in one synchronous step. So at every moment a worker that
    is in `state`, and is then sent the open calls, has missed nothing.
    """

    def __init__(
        self,
        replicas: list[Replica],
        state: DesiredState,
        answer_seconds: float,
        on_result: Callable[[Command, CallResult], None],
        restart: Callable[[Replica, str], None],
        has_begun_replies: Callable[[], bool],
    ) -> None:
        self.state = state
        self.next_state = state  # what a worker will be in once it has run the open calls
        self._replicas = replicas
        self._answer_seconds = answer_seconds
        self._on_result = on_result
        self._restart = restart
        self._has_begun_replies = has_begun_replies
        self._open: dict[int, _OpenCall] = {}  # in the order in which they were sent
        self._catching_up: set[Replica] = set()
        self._held: list[_OpenCall] = []

    def send(self, message: Call) -> None:
        self._begin(_OpenCall(message))

    def record(self, replica: Replica, result: CallResult) -> None:
        call = self._open.get(result.call_id)
        if call is not None and replica in call.waiting:
            call.waiting.pop(replica).cancel()
            call.results[replica] = result
            self._merge(call)

    def unanswered_by(self, replica: Replica) -> list[Command]:
        return [call.command for call in self._open.values() if replica in call.waiting]

    def drop(self, replica: Replica, cause: str) -> None:
        """Stops waiting for a replica that no longer serves."""
        for call in list(self._open.values()):
            if replica in call.waiting:
                call.waiting.pop(replica).cancel()
                call.deaths += not (call.waiting or call.results)
                if call.deaths < _MOST_DEATHS:
                    self._merge(call)
                else:
                    self._close(call, CallResult(call.id, error=cause, status=503))

    def begin_catch_up(self, replica: Replica) -> None:
        self._catching_up.add(replica)

    def end_catch_up(self, replica: Replica) -> None:
        """Sends the calls that were held for a replica which has now caught up, or never will."""
        self._catching_up.discard(replica)
        held, self._held = self._held, []
        for call in held:
            self._begin(call)

    def admit(self, replica: Replica, send_sequences: Callable[[], None]) -> None:
        """Gives the open calls to a restarted replica, which must be in `state`.

        Calls that change its state go ahead of its sequences. The others follow, so that they see them.
        """
        changes = [call for call in self._open.values() if call.changes_state]
        unassigned = [call for call in self._open.values() if not (call.waiting or call.results)]
        for call in changes:
            self._ask(replica, call)
        send_sequences()
        for call in unassigned:
            self._ask(replica, call)
        self.end_catch_up(replica)

    def _begin(self, call: _OpenCall) -> None:
        if self._catching_up and call.command.waits_for_restarts:
            self._held.append(call)
            return
        self._open[call.id] = call
        self.next_state = self.next_state.after(call.command)
        self._ask_all(call)

    def _ask_all(self, call: _OpenCall) -> None:
        for replica in self._replicas:
            self._ask(replica, call)

    def _ask(self, replica: Replica, call: _OpenCall) -> None:
        if replica.serves and replica not in call.waiting and call.id in self._open:
            loop = asyncio.get_running_loop()
            call.waiting[replica] = loop.call_later(self._answer_seconds, self._on_overdue, replica, call)
            replica.send(call.frame)

    def _on_overdue(self, replica: Replica, call: _OpenCall) -> None:
        """The watchdog allows silence during an update, so only this limit notices a worker stuck in one."""
        if not call.command.waits_for_requests:
            seconds = self._answer_seconds
            self._restart(replica, f"The worker was stuck: it answered no call in {seconds:g} seconds.")

    def _merge(self, call: _OpenCall) -> None:
        """Answers the call if every replica that was asked has answered or died."""
        if call.waiting or not call.results:
            return
        command = call.command
        results = dict(sorted(call.results.items(), key=lambda item: item[0].index))
        accepted = {replica: result for replica, result in results.items() if result.error is None}
        if not accepted or (command.succeeds_if == "all" and len(accepted) < len(results)):
            replica, refusal = next(item for item in results.items() if item[0] not in accepted)
            error = f"Replica {replica.index}: {refusal.error}" if accepted else refusal.error
            self._close(call, CallResult(call.id, error=error, status=refusal.status))
        elif command.waits_for_moved_replies and self._has_begun_replies():
            call.results = {}  # the replies have moved to a replica that had already answered
            asyncio.get_running_loop().call_later(_ASK_AGAIN_SECONDS, self._ask_all, call)
        else:
            diverged = _diverged(command, results) if command.succeeds_if == "any_with_same_weights" else {}
            answers = [result.answers[0] for replica, result in accepted.items() if replica not in diverged]
            self._close(call, CallResult(call.id, answers))
            for replica, cause in diverged.items():
                self._restart(replica, cause)

    def _close(self, call: _OpenCall, result: CallResult) -> None:
        if self._open.pop(call.id, None) is None:
            return
        if call.changes_state:
            self._update_state(call, result)
        self._on_result(call.command, result)

    def _update_state(self, call: _OpenCall, result: CallResult) -> None:
        """This is the only place where the desired state changes."""
        command = call.command
        if result.error is None:
            self.state = self.state.after(command, result.answers[0])
            self._close_overtaken(call)
        else:
            self.state = self.state.after_failed(command)
        self.next_state = self.state
        for other in self._open.values():
            self.next_state = self.next_state.after(other.command)

    def _close_overtaken(self, call: _OpenCall) -> None:
        """An unload may still wait when its adapter is loaded again, and must not undo the later call."""
        for earlier in list(self._open.values()):
            is_overtaken = earlier.id < call.id and earlier.command.state_key == call.command.state_key
            if is_overtaken and earlier.command.waits_for_requests:
                del self._open[earlier.id]
                for timer in earlier.waiting.values():
                    timer.cancel()
                self._on_result(earlier.command, CallResult(earlier.id))


def _diverged(command: Command, results: dict[Replica, CallResult]) -> dict[Replica, str]:
    """Returns the replicas that the command has left in another state than the rest, each with the cause."""
    identities = {
        replica: result.answers[0]["identity"] for replica, result in results.items() if result.error is None
    }
    wanted = command.wanted_identity
    if wanted not in identities.values():
        wanted = next(iter(identities.values()))
    return {
        replica: f"The worker could not follow the others. {result.error or 'It has read other weights.'}"
        for replica, result in results.items()
        if identities.get(replica) != wanted
    }
