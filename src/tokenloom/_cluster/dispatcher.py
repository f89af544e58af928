"""Keeps each unfinished sequence on some worker, or waiting for one."""

from collections.abc import Callable, Iterable
from time import monotonic

from msgspec.structs import replace

from tokenloom._cluster.broadcast import Broadcast
from tokenloom._cluster.link import encode
from tokenloom._cluster.quarantine import Quarantine
from tokenloom._cluster.replica import Replica
from tokenloom._cluster.routing import Router
from tokenloom._cluster.sequence import TrackedSequence
from tokenloom._cluster.worker import Death
from tokenloom._protocol.control import UnloadAdapter
from tokenloom._protocol.disaggregation import pair
from tokenloom._protocol.worker import ABORTED, Abort, Call, Finish, Output, Submit, ToWorker

_IGNORED_CALL = -1  # nobody waits for the answer to a call with this id or a lower one


class PrefillReplica:
    """The replica that reads prompts for the others, under `--disaggregation-mode both`.

    Nothing depends on its outputs, because a decode worker computes whatever does not reach it.
    """

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.running: set[int] = set()

    def start(self, submit: Submit) -> Submit:
        """Starts to read the prompt, and returns what the decode worker is to be sent."""
        port = self.replica.info.bootstrap_port
        if not self.replica.serves or port is None:
            return submit
        for_prefill, for_decode = pair(submit, port)
        if for_prefill is not None:
            self.running.add(submit.id)
            self.replica.send(encode(self.replica.without_repeats(for_prefill)))
            self.replica.watchdog.expect()
        return for_decode

    def abort(self, ids: Iterable[int]) -> None:
        if running := self.running.intersection(ids):
            self.replica.send(encode(Abort(list(running))))

    def record(self, outputs: list[Output]) -> None:
        self.running.difference_update([output.id for output in outputs if output.finish is not None])


class Dispatcher:
    """Every sequence gets exactly one finish, either from a worker or through `on_end`."""

    def __init__(
        self,
        replicas: list[Replica],
        router: Router,
        prefill: PrefillReplica | None,
        calls: Broadcast,
        on_end: Callable[[Output], None],
    ) -> None:
        self._replicas = replicas
        self._router = router
        self._prefill = prefill
        self._calls = calls  # what is sent to a worker now arrives behind them, and so finds `next_state`
        self._on_end = on_end
        self._sequences: dict[int, TrackedSequence] = {}
        self._waiting: dict[int, TrackedSequence] = {}  # until any replica can take them
        self._quarantine = Quarantine(replicas)

    @property
    def has_begun_replies(self) -> bool:
        return any(sequence.reply for sequence in self._sequences.values())

    def submit(self, submit: Submit) -> None:
        adapter = self._calls.next_state.adapters.get(submit.adapter or "")
        sequence = self._sequences[submit.id] = TrackedSequence(submit, adapter)
        self._place(sequence)

    def abort(self, ids: list[int]) -> None:
        if self._prefill is not None:
            self._prefill.abort(ids)
        by_replica: dict[int, list[int]] = {}
        for sequence in filter(None, map(self._sequences.get, ids)):
            sequence.is_aborted = True
            if sequence.replica is None:
                self._end(sequence, ABORTED)
            else:
                by_replica.setdefault(sequence.replica, []).append(sequence.id)
        for index, own in by_replica.items():
            self._replicas[index].send(encode(Abort(own)))
        self.dispatch()

    def abort_interrupted(self) -> None:
        """Aborts the sequences that are between two workers, where an aborting command cannot reach them."""
        waiting = [*self._waiting.values(), *self._quarantine.waiting.values()]
        self.abort([sequence.id for sequence in waiting if sequence.moves])
        # A run in quarantine may have ended already, with its output on the way.
        if (reserved := self._quarantine.reserved) is not None:
            for sequence in reserved.sequences.values():
                sequence.is_aborted |= sequence.is_quarantined

    def record(self, replica: Replica, outputs: list[Output]) -> None:
        """Takes a step's outputs before the frontend does, and may change their finishes."""
        sequences = replica.sequences
        for output in outputs:
            sequence = sequences[output.id]
            sequence.reply += output.tokens
            if sequence.unread_tokens:
                replica.note_read(sequence)
            if sequence.first_output_at is None:
                sequence.first_output_at = monotonic()
            if output.finish is not None:
                replica.remove(sequence)
                self._finish(sequence, output)

    def take_back(self, replica: Replica, death: Death) -> None:
        """Takes the sequences off a replica whose worker has died, and moves or fails each."""
        sequences = list(replica.sequences.values())
        if replica is self._quarantine.reserved:
            self._quarantine.reserved = None
        self._router.forget_cache(replica)
        for sequence in sequences:
            replica.remove(sequence)
            failure = sequence.record_death(death, was_alone=len(sequences) == 1)
            if sequence.is_aborted:
                self._end(sequence, ABORTED)
            elif failure is not None:
                self._end(sequence, Finish("abort", message=failure, status=500))
            elif sequence.is_quarantined:
                self._quarantine.waiting[sequence.id] = sequence
            else:
                self._waiting[sequence.id] = sequence
        self.dispatch()

    def dispatch(self) -> None:
        """Sends the waiting sequences that can run. Call it whenever a replica or the state has changed."""
        quarantine = self._quarantine
        is_in_use = quarantine.waiting or quarantine.reserved is not None
        if is_in_use and (run := quarantine.take_next(self._may_run_alone)):
            self._send(*run)
        if self._waiting and self._open_replicas():
            waiting, self._waiting = self._waiting, {}
            for _, sequence in sorted(waiting.items()):
                self._place(sequence)

    def _finish(self, sequence: TrackedSequence, output: Output) -> None:
        if sequence.has_passed_quarantine(output):
            sequence.leave_quarantine()
            output.finish = ABORTED if sequence.is_aborted else None
            if output.finish is None:
                self._waiting[sequence.id] = sequence
                return
        del self._sequences[sequence.id]
        if sequence.moves:
            output.timings = sequence.timings()
            output.retractions += sequence.moves

    def _may_run_alone(self, sequence: TrackedSequence) -> bool:
        """A paused worker would hold a sequence that has not begun, and so keep the others from draining."""
        return bool(sequence.reply or not self._calls.next_state.paused) and self._may_be_sent(sequence)

    def _may_be_sent(self, sequence: TrackedSequence) -> bool:
        """A sequence brings an unloaded adapter with it, which a worker can load only if it has weights."""
        state, next_state = self._calls.state, self._calls.next_state
        if sequence.adapter is None or sequence.adapter.digest in next_state.adapters:
            return True
        return state.has_weights and next_state.has_weights  # an open call to resume them may yet fail

    def _open_replicas(self) -> list[Replica]:
        reserved = self._quarantine.reserved
        return [replica for replica in self._replicas if replica.serves and replica is not reserved]

    def _place(self, sequence: TrackedSequence) -> None:
        if (replicas := self._open_replicas()) and self._may_be_sent(sequence):
            self._send(self._router.choose(sequence, replicas), sequence)
        else:
            self._waiting[sequence.id] = sequence

    def _send(self, replica: Replica, sequence: TrackedSequence) -> None:
        submit, adapter = sequence.next_submit(), sequence.adapter
        if submit.tiles is not None and not replica.worker.shares_memory:
            submit = replace(submit, tiles=submit.tiles.inline())
        messages: list[ToWorker] = [submit]
        if adapter is not None and adapter.digest not in self._calls.next_state.adapters:
            # The worker keeps an unloaded adapter for as long as a sequence uses it.
            unload = Call(_IGNORED_CALL - 1 - sequence.id, UnloadAdapter(adapter.digest))
            messages = [Call(_IGNORED_CALL, adapter), submit, unload]
        elif self._prefill is not None and not sequence.moves:
            messages = [self._prefill.start(submit)]
        replica.add(sequence)
        for message in messages:
            replica.send(encode(replica.without_repeats(message) if isinstance(message, Submit) else message))
        replica.watchdog.expect()

    def _end(self, sequence: TrackedSequence, finish: Finish) -> None:
        del self._sequences[sequence.id]
        self._waiting.pop(sequence.id, None)
        self._quarantine.waiting.pop(sequence.id, None)
        output = Output(sequence.id, finish=finish, timings=sequence.timings(), retractions=sequence.moves)
        self._on_end(output)
