"""A prefill worker's side of the split: between steps, it hands each reader the pages that are done."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from tokenloom._protocol.cache_groups import NO_PAGE
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.control import RefuseRooms
from tokenloom._protocol.disaggregation import pairing_of
from tokenloom._protocol.worker import Finish, Submit
from tokenloom._scheduler.sequence import Sequence
from tokenloom._worker.pages.pool import Pool
from tokenloom._worker.pages.settings import peer_timeout
from tokenloom._worker.pages.split.frames import Cancel, End
from tokenloom._worker.pages.split.listener import Listener, Reader
from tokenloom._worker.stepping.stepper import Stepper
from tokenloom._worker.wake_timer import WakeTimer

_BATCHES_IN_OUTBOXES = 4  # in all; a reader has one, so that a slow one does not hold up the rest
_REFUSAL_CHARACTERS = 1000  # so that it fits a frame


@dataclass
class _Room:
    """It outlives its request by the time limit, for a decode worker that comes late."""

    number: int
    ids: list[int]  # of its samples; the first offers the pages
    end: End | None = None  # once the first has ended, what to say for pages that are not held


class PrefillSide:
    def __init__(
        self, config: EngineConfig, replica: int, pool: Pool, stepper: Stepper, wake: Callable[[], None]
    ) -> None:
        self.listener = Listener(config, replica, wake)
        self._timeout = peer_timeout(config)
        self._pool = pool
        self._stepper = stepper
        self._scheduler = stepper.scheduler
        self._timer = WakeTimer(wake)
        self._rooms: dict[int, _Room] = {}
        self._open: dict[int, _Room] = {}  # by the id of the first sample, until it ends
        self._closing: deque[tuple[float, _Room]] = deque()
        self._readers: list[Reader] = []
        self._draining: list[Reader] = []  # have been given their `End`
        self._page_count = 0

    def submitted(self, request: Submit) -> None:
        pairing = pairing_of(request)
        if pairing is None or pairing.host is not None or request.id in self._open:
            return
        number = pairing.room
        if not request.sampling.sample_index:
            self._rooms[number] = self._open[request.id] = _Room(number, [request.id])
        elif room := self._rooms.get(number):
            room.ids.append(request.id)

    def ended(self, sequence_id: int, finish: Finish) -> None:
        if room := self._open.pop(sequence_id, None):
            if finish.status is not None:
                self._close(room, _refusal(finish.message or "", finish.status))
            else:
                self._close(room, End("aborted" if finish.type == "abort" else "expired"))

    def refuse(self, command: RefuseRooms) -> None:
        for number in command.rooms:
            if number not in self._rooms or self._rooms[number].end is not None:
                self._rooms[number] = room = _Room(number, [])
                self._close(room, _refusal(command.message, command.status))

    def settle(self, now: float) -> None:
        while self.listener.arrivals:
            arrival = self.listener.arrivals.popleft()
            if not isinstance(arrival, Cancel):
                self._readers.append(arrival)
            elif (room := self._rooms.get(arrival.room)) is not None:
                self._stepper.abort(room.ids)
                self._release_kept(room)
        while self._closing and self._closing[0][0] <= now:
            _, room = self._closing.popleft()
            self._release_kept(room)
            if self._rooms.get(room.number) is room:
                del self._rooms[room.number]
        self._draining = [reader for reader in self._draining if not reader.is_gone]
        if self._readers:
            self._serve_readers(now)
        deadlines = [reader.deadline for reader in self._readers if reader.want.room not in self._rooms]
        if self._closing:
            deadlines.append(self._closing[0][0])
        if deadlines:
            self._timer.wake_by(min(deadlines))

    def load(self) -> dict[str, Any]:
        return {
            "mode": "prefill",
            "prefill_prealloc_queue_reqs": sum(
                reader.want.room not in self._rooms for reader in self._readers
            ),
            "prefill_inflight_queue_reqs": len(self._scheduler.exchange.kept),
            "transferred_tokens": self._page_count * PAGE_TOKENS,
        }

    def _serve_readers(self, now: float) -> None:
        queued = sum(reader.outbox.qsize() for reader in self._readers + self._draining)
        spare = _BATCHES_IN_OUTBOXES * self._pool.batch_pages - queued
        identity = self._pool.identity()
        for reader in list(self._readers):
            room, before = self._rooms.get(reader.want.room), reader.next_page
            if room is None:
                end = End("absent") if reader.deadline <= now else None
            else:
                end = self._queue_pages(reader, room, identity, spare)
                spare -= reader.next_page - before
            if end is not None or reader.is_gone:
                reader.outbox.put(end or End())
                self._readers.remove(reader)
                self._draining.append(reader)
                if room is not None and all(other.want.room != room.number for other in self._readers):
                    self._release_kept(room)

    def _queue_pages(self, reader: Reader, room: _Room, identity: bytes, spare: int) -> End | None:
        """Queue at most `spare` pages. Returns the reader's `End`, if it is time for it."""
        want, sequence = reader.want, self._sequence(room)
        if sequence is None or (room.end is not None and room.end.refusal is not None):
            return room.end  # which is None while the request waits for its grammar, or for a pause to end
        if want.identity != identity:
            return End("other_model")
        if want.end_page * PAGE_TOKENS > len(sequence.tokens) or (
            want.end_page and want.digest != sequence.digest(want.end_page - 1)
        ):
            return End("other_prompt")
        sequence.is_claimed = True
        count = min(spare, self._pool.batch_pages - reader.outbox.qsize())
        end_page = min(want.end_page, sequence.computed // PAGE_TOKENS, reader.next_page + max(count, 0))
        pages = sequence.pages[reader.next_page : end_page]
        window = self._pool.window_of(sequence, reader.next_page, len(pages))
        if NO_PAGE in window:  # an earlier reader has ended the offer
            return End("expired")
        for page in self._pool.read(pages, window):
            reader.outbox.put(page)
            reader.next_page += 1
            self._page_count += 1
        if reader.next_page < want.end_page:
            return None
        return self._queue_state(reader, sequence) if want.first_page < want.end_page else End()

    def _queue_state(self, reader: Reader, sequence: Sequence) -> End | None:
        if self._pool.state_bytes:
            position = reader.want.end_page * PAGE_TOKENS
            if not (state := self._scheduler.exchange.offered_state(sequence, position)):
                return End("expired") if sequence.computed > position else None  # its next chunk keeps it
            reader.outbox.put(self._pool.read_state(state))
        return End()

    def _sequence(self, room: _Room) -> Sequence | None:
        if not room.ids:
            return None
        return self._scheduler.sequences.get(room.ids[0]) or self._scheduler.exchange.kept.get(room.ids[0])

    def _close(self, room: _Room, end: End) -> None:
        room.end = end
        self._closing.append((monotonic() + self._timeout, room))

    def _release_kept(self, room: _Room) -> None:
        if room.ids:
            self._scheduler.release_kept(room.ids[0])


def _refusal(message: str, status: int) -> End:
    return End(refusal=message[:_REFUSAL_CHARACTERS], status=status)
