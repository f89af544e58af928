"""Sequences whose pages come from outside, or go there. They hold pages and take no part in steps."""

from typing import Protocol

from tokenloom._protocol.worker import Finish
from tokenloom._scheduler.cache.kv_manager import KVManager
from tokenloom._scheduler.sequence import Sequence


class Supplier(Protocol):
    """Brings whole pages, and then any state after them.

    Its methods are called from within the scheduler, and must not call back.
    """

    def may_supply(self, sequence: Sequence, first_page: int) -> bool:
        """Whether the sequence should wait for its pages from `first_page` on. It may not be admitted yet."""

    def start(self, sequence: Sequence, first_page: int) -> None:
        """Follows `may_supply`. The sequence then waits until `Scheduler.stop_receiving`."""

    def cancel(self, sequence: Sequence) -> None:
        """The sequence has lost its pages while it waited."""

    def ended(self, sequence_id: int, finish: Finish) -> None:
        """Is told of every sequence."""


class Exchange:
    def __init__(self, kv: KVManager) -> None:
        self.supplier: Supplier | None = None
        self.receiving: dict[int, Sequence] = {}
        self.received: list[Sequence] = []  # wait for a share of a step's prompt tokens
        self.kept: dict[int, Sequence] = {}  # have ended, and their pages are yet to be sent; oldest first
        self.fill_count = 0
        self._kv = kv

    def running(self) -> list[Sequence]:
        return [*self.receiving.values(), *self.received]

    def worth_waiting_for(self, sequence: Sequence) -> list[Sequence]:
        """Pages of another bootstrap room may never come. A later sample with no room follows its first."""
        if sequence.bootstrap_room is None and sequence.is_later_sample:
            return self.running()
        return [other for other in self.running() if other.bootstrap_room == sequence.bootstrap_room]

    def vacant_pages(self, sequence_id: int, count: int) -> list[int]:
        return self._kv.vacant_pages(self.receiving[sequence_id], count)

    def fill(self, sequence_id: int, count: int) -> int:
        """That many vacant pages have been written. Returns the number of tokens gained."""
        self.fill_count += 1
        return self._kv.fill(self.receiving[sequence_id], count)

    def offered_state(self, sequence: Sequence, position: int) -> list[int]:
        return self._kv.offered_state(sequence, position)

    def remove(self, sequence: Sequence) -> bool:
        """Whether the sequence was here. The caller takes its pages."""
        if self.supplier is not None and sequence.id in self.receiving:
            del self.receiving[sequence.id]
            self.supplier.cancel(sequence)
        elif sequence in self.received:
            self.received.remove(sequence)
        else:
            return False
        return True

    def release_kept(self, sequence_id: int) -> None:
        if sequence := self.kept.pop(sequence_id, None):
            self._kv.release(sequence)

    def release_all_kept(self) -> None:
        for sequence_id in list(self.kept):
            self.release_kept(sequence_id)

    def release_unclaimed(self) -> bool:
        """Give up the oldest kept pages that nobody is fetching: their decode worker may wait on this."""
        for sequence in self.kept.values():
            if not sequence.is_claimed:
                self.release_kept(sequence.id)
                return True
        return False
