"""Keeps each unfinished sequence on some worker, or waiting for one."""

from collections.abc import Callable
from time import monotonic

from msgspec.structs import replace

from tokenloom._cluster.link import encode
from tokenloom._cluster.prefill import PrefillReplica
from tokenloom._cluster.replica import Replica
from tokenloom._cluster.routing import Router
from tokenloom._cluster.sequence import Stream
from tokenloom._cluster.worker import Death
from tokenloom._protocol.control import LoadAdapter, UnloadAdapter
from tokenloom._protocol.worker import ABORTED, Abort, Call, Finish, Output, Submit, ToWorker

_UNHEEDED = -1  # nobody waits for the answer to a call with this id or a lower one


class Ledger:
    """Every sequence gets exactly one finish: from a worker, or else through `on_end`."""

    def __init__(
        self,
        replicas: list[Replica],
        router: Router,
        prefill: PrefillReplica | None,
        on_end: Callable[[Output], None],
    ) -> None:
        self.adapters: dict[str, LoadAdapter] = {}  # that every serving replica has been sent, by digest
        self.is_paused = False
        self.has_weights = True
        self._replicas = replicas
        self._router = router
        self._prefill = prefill
        self._on_end = on_end
        self._streams: dict[int, Stream] = {}
        self._parked: dict[int, Stream] = {}  # until any replica is open
        self._suspects: dict[int, Stream] = {}  # until they can have a replica to themselves
        self._court: Replica | None = None  # that replica

    @property
    def has_begun_replies(self) -> bool:
        return any(stream.reply for stream in self._streams.values())

    def submit(self, submit: Submit) -> None:
        stream = self._streams[submit.id] = Stream(submit, self.adapters.get(submit.adapter or ""))
        self._place(stream)

    def abort(self, ids: list[int]) -> None:
        if self._prefill is not None:
            self._prefill.abort(ids)
        by_replica: dict[int, list[int]] = {}
        for stream in filter(None, map(self._streams.get, ids)):
            stream.is_aborted = True
            if stream.replica is None:
                self._end(stream, ABORTED)
            else:
                by_replica.setdefault(stream.replica, []).append(stream.id)
        for index, own in by_replica.items():
            self._replicas[index].send(encode(Abort(own)))
        self.dispatch()

    def abort_interrupted(self) -> None:
        """For a command that aborts what is under way, and cannot reach what is between two workers."""
        waiting = [*self._parked.values(), *self._suspects.values()]
        self.abort([stream.id for stream in waiting if stream.moves])
        if self._court is not None:  # a trial may have ended already, with its output on the way
            for stream in self._court.streams.values():
                stream.is_aborted |= stream.is_suspect

    def record(self, replica: Replica, outputs: list[Output]) -> None:
        """Takes a step's outputs before the frontend does, and may amend their finishes."""
        streams = replica.streams
        for output in outputs:
            stream = streams[output.id]
            stream.reply += output.tokens
            if stream.unread_tokens:
                replica.note_read(stream)
            if stream.first_output_at is None:
                stream.first_output_at = monotonic()
            if output.finish is not None:
                replica.remove(stream)
                self._finish(stream, output)

    def take_back(self, replica: Replica, death: Death) -> None:
        """The replica no longer serves."""
        streams = list(replica.streams.values())
        if replica is self._court:
            self._court = None
        self._router.forget_cache(replica)
        for stream in streams:
            replica.remove(stream)
            verdict = stream.judge(death, was_alone=len(streams) == 1)
            if stream.is_aborted:
                self._end(stream, ABORTED)
            elif verdict is not None:
                self._end(stream, Finish("abort", message=verdict, status=500))
            else:
                (self._suspects if stream.is_suspect else self._parked)[stream.id] = stream
        self.dispatch()

    def dispatch(self) -> None:
        """Call it whenever a replica may have become able to take what waits."""
        if self._suspects or self._court is not None:
            self._hold_trials()
        if self._parked and self._open_replicas():
            parked, self._parked = self._parked, {}
            for _, stream in sorted(parked.items()):
                self._place(stream)

    def _finish(self, stream: Stream, output: Output) -> None:
        if stream.has_passed_trial(output):
            stream.acquit()
            output.finish = ABORTED if stream.is_aborted else None
            if output.finish is None:
                self._parked[stream.id] = stream
                return
        del self._streams[stream.id]
        if stream.moves:
            output.timings = stream.timings()
            output.retractions += stream.moves

    def _hold_trials(self) -> None:
        court = self._court
        due = [id for id, stream in self._suspects.items() if self._may_be_tried(stream)]
        if not due:
            if court is not None and not any(stream.is_suspect for stream in court.streams.values()):
                self._court = None
            return
        court = self._court = court or self._choose_court()
        if court is not None and not court.streams:
            self._send(court, self._suspects.pop(min(due)))

    def _may_be_tried(self, stream: Stream) -> bool:
        """A paused worker would hold one that has not begun, and so keep the others from draining."""
        return bool(stream.reply or not self.is_paused) and self._may_be_sent(stream)

    def _may_be_sent(self, stream: Stream) -> bool:
        """An adapter that has been unloaded goes with its stream, and cannot be loaded without weights."""
        return self.has_weights or stream.adapter is None or stream.adapter.digest in self.adapters

    def _choose_court(self) -> Replica | None:
        """An idle replica, or the one that is restarting. If that fails, another is left to fall idle."""
        quietest = min(self._open_replicas(), key=lambda replica: len(replica.streams), default=None)
        is_one_coming = any(not (replica.serves or replica.failed_starts) for replica in self._replicas)
        return None if quietest is None or (quietest.streams and is_one_coming) else quietest

    def _open_replicas(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.serves and replica is not self._court]

    def _place(self, stream: Stream) -> None:
        if (replicas := self._open_replicas()) and self._may_be_sent(stream):
            self._send(self._router.choose(stream, replicas), stream)
        else:
            self._parked[stream.id] = stream

    def _send(self, replica: Replica, stream: Stream) -> None:
        submit, adapter = stream.next_submit(), stream.adapter
        if submit.tiles is not None and not replica.worker.shares_memory:
            submit = replace(submit, tiles=submit.tiles.inline())
        messages: list[ToWorker] = [submit]
        if adapter is not None and adapter.digest not in self.adapters:  # it stays for as long as it is used
            unload = Call(_UNHEEDED - 1 - stream.id, UnloadAdapter(adapter.digest))
            messages = [Call(_UNHEEDED, adapter), submit, unload]
        elif self._prefill is not None and not stream.moves:
            messages = [self._prefill.share(submit)]
        replica.add(stream)
        for message in messages:
            replica.send(encode(message))
        replica.watchdog.expect()

    def _end(self, stream: Stream, finish: Finish) -> None:
        del self._streams[stream.id]
        self._parked.pop(stream.id, None)
        self._suspects.pop(stream.id, None)
        self._on_end(Output(stream.id, finish=finish, timings=stream.timings(), retractions=stream.moves))
