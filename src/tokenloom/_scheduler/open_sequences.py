"""Where each sequence stands, and the ways in which one loses its pages."""

from tokenloom._scheduler.cache.kv_manager import KVManager
from tokenloom._scheduler.exchange import Exchange
from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.shares import Shares
from tokenloom._scheduler.waiting_queue import WaitingQueue, is_overdue


class OpenSequences:
    """A sequence is in the queue, in the exchange, reading or decoding. The lists change only in place."""

    def __init__(self, kv: KVManager, policy: str) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.shares = Shares()
        self.queue = WaitingQueue(policy, lambda sequence: kv.match(sequence).token_count, self.shares)
        self.exchange = Exchange(kv)
        self.reading: list[Sequence] = []  # have pages, and tokens to catch up on
        self.decoding: list[Sequence] = []  # have pages, and one token pending
        self._kv = kv

    def retract(self, sequence: Sequence) -> None:
        self.stop_running(sequence)
        sequence.retractions += 1
        self.queue.add(sequence)

    def grow(self, sequence: Sequence, token_count: int) -> None:
        """Find pages for that many of a sequence's tokens. Retracts others, or it, if there are none."""
        while sequence.has_pages and self._kv.available < self._kv.growth(sequence, token_count):
            if not self.exchange.release_unclaimed():
                self.retract(min(self.running(), key=_claim_to_pages))
        if sequence.has_pages:
            self._kv.grow(sequence, token_count)

    def stop_receiving(self, sequence_id: int) -> None:
        """Pages are of no use without the state after them, so such a sequence starts again, unaided."""
        sequence = self.exchange.receiving.pop(sequence_id)
        if self._kv.lacks_state(sequence):
            self._kv.release(sequence)
            sequence.may_be_supplied = False
            sequence.member.count_running(-1)
            self.queue.add(sequence)
        else:
            self.exchange.received.append(sequence)

    def stop_running(self, sequence: Sequence, keeps_pages: bool = False) -> None:
        sequence.member.count_running(-1)
        if not self.exchange.remove(sequence):
            (self.reading if sequence in self.reading else self.decoding).remove(sequence)
        if keeps_pages:
            self.exchange.kept[sequence.id] = sequence
        else:
            self._kv.release(sequence)

    def running(self) -> list[Sequence]:
        return self.decoding + self.reading + self.exchange.running()

    def running_count(self) -> int:
        return len(self.sequences) - len(self.queue.sequences)

    def kept_back(self) -> int:
        """Pages for the running sequences: what their prompts still need, and the next block of each."""
        kv = self._kv
        if kv.block_pages == 1:
            return self.running_count()
        promised = sum(map(kv.promised, self.reading + self.exchange.running()))
        return self.running_count() * kv.block_pages + promised


def _claim_to_pages(sequence: Sequence) -> tuple[int, bool, int, bool, int]:
    """The key with most sequences gives way first, and among equals a crowd."""
    is_protected, priority, age = memory_priority(sequence)
    return -sequence.member.caller.running, is_protected, priority, not sequence.member.call.is_crowd, age


def memory_priority(sequence: Sequence) -> tuple[bool, int, int]:
    """The lowest is retracted first, so the highest always runs to its end."""
    if is_overdue(sequence):
        return True, 0, -sequence.arrival
    return False, sequence.priority, -sequence.arrival
