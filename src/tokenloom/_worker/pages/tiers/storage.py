"""The disk tier's threads. Pages are written as they are cached, so a crash loses only the last few."""

import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from queue import SimpleQueue
from time import monotonic

from tokenloom._scheduler.cache.digests import state_digest
from tokenloom._scheduler.cache.prefix_cache import Node
from tokenloom._worker.pages.incoming import IncomingPages
from tokenloom._worker.pages.pool import Pool
from tokenloom._worker.pages.tiers.costs import Cost
from tokenloom._worker.pages.tiers.disk import Disk

_MAX_JOBS = 4096  # past this, a disk that has fallen behind is not told which prefixes were used
_CLEAR_SECONDS = 20.0


def resumable(digests: list[bytes], has: Callable[[bytes], bool]) -> list[bytes]:
    """The most of these pages that are there together with the state after them."""
    found = list(takewhile(has, digests))
    while found and not has(state_digest(found[-1])):
        found.pop()
    return found


class Storage:
    """Its methods are for the step's thread, and only `clear` and `drain` wait for the disk."""

    def __init__(self, disk: Disk, pool: Pool, cost: Cost, wake: Callable[[], None]) -> None:
        self.read_count = self.written_count = self.failed_count = 0  # pages, or a state's weight in them
        self._disk = disk
        self._pool = pool
        self._cost = cost
        self._wake = wake
        self._unsaved: dict[Node, None] = {}  # wait in the pool for space in the queue
        self._unsaved_states: dict[Node, None] = {}  # so do the snapshots at these nodes' ends
        self._queued_count = 0
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._readers = ThreadPoolExecutor(4, "page-read")
        threading.Thread(target=self._work, name="page-write", daemon=True).start()

    @property
    def pending_count(self) -> int:
        return len(self._unsaved) + len(self._unsaved_states) * self._pool.state_weight + self._in_queue

    @property
    def _in_queue(self) -> int:
        return self._queued_count - self.written_count - self.failed_count

    def add(self, node: Node) -> None:
        self._unsaved[node] = None

    def add_state(self, node: Node) -> None:
        self._unsaved_states[node] = None

    def save(self) -> None:
        if self._unsaved:
            free = range(self._pool.batch_pages - self._in_queue)
            self._queue([node for _, node in zip(free, self._unsaved, strict=False)])
        while self._unsaved_states and self._in_queue < self._pool.batch_pages:
            self._queue_state(next(iter(self._unsaved_states)))

    def evicting(self, nodes: list[Node]) -> None:
        """Those that do not fit the queue are lost: no step waits for the disk."""
        unsaved = [node for node in reversed(nodes) if node in self._unsaved]
        self._queue(unsaved[: max(2 * self._pool.batch_pages - self._in_queue, 0)])
        for node in unsaved:
            self._unsaved.pop(node, None)

    def states_evicting(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node in self._unsaved_states and self._in_queue < 2 * self._pool.batch_pages:
                self._queue_state(node)
            self._unsaved_states.pop(node, None)

    def forget_unsaved(self) -> None:
        self._unsaved.clear()
        self._unsaved_states.clear()

    def touch(self, path: list[Node]) -> None:
        if path and self._jobs.qsize() < _MAX_JOBS:
            digests = [node.digest for node in path]
            digests += [state_digest(node.digest) for node in path if () in (node.snapshots or ())]
            for identity in self._pool.identities():
                self._jobs.put(partial(self._disk.touch, identity, digests))

    def fetch(self, digests: list[bytes], incoming: IncomingPages) -> None:
        self._readers.submit(self._read, self._pool.identities(), digests, incoming)

    def fetch_with_state(
        self, digests: list[bytes], held: Mapping[bytes, bytes], incoming: IncomingPages
    ) -> None:
        """`held` are the pages and states that need not be read."""
        self._readers.submit(self._read_with_state, self._pool.identities(), digests, held, incoming)

    def clear(self) -> None:
        for identity in self._pool.identities():
            self._jobs.put(partial(self._disk.clear, identity))
        self.drain(_CLEAR_SECONDS)

    def drain(self, seconds: float) -> None:
        """Waits for the jobs in the queue. Safe in any thread, and in a signal handler."""
        done = threading.Event()
        self._jobs.put(done.set)
        done.wait(seconds)

    def _queue(self, nodes: list[Node]) -> None:
        identities = self._pool.identities()
        for node, page in zip(nodes, self._pool.read_nodes(nodes), strict=True):
            del self._unsaved[node]
            self._queued_count += 1
            self._jobs.put(partial(self._write, identities, node.digest, page))

    def _queue_state(self, node: Node) -> None:
        del self._unsaved_states[node]
        self._queued_count += self._pool.state_weight
        state = self._pool.read_snapshot(node)
        self._jobs.put(partial(self._write, self._pool.identities(), state_digest(node.digest), state, True))

    def _work(self) -> None:
        while True:
            self._jobs.get()()
            if (self._unsaved or self._unsaved_states) and self._jobs.empty():
                self._wake()

    def _write(self, identities: list[bytes], digest: bytes, page: bytes, is_state: bool = False) -> None:
        weight = self._pool.state_weight if is_state else 1
        if self._has(identities[1:], digest) or self._disk.write(identities[0], digest, page, is_state):
            self.written_count += weight
            return
        if not self.failed_count:
            print("A page cannot be written to hicache_storage_dir; is it full?", file=sys.stderr, flush=True)
        self.failed_count += weight

    def _has(self, identities: list[bytes], digest: bytes) -> bool:
        return any(self._disk.has(identity, digest) for identity in identities)

    def _find(self, identities: list[bytes], digest: bytes, is_state: bool = False) -> memoryview | None:
        return next(filter(None, (self._disk.read(each, digest, is_state) for each in identities)), None)

    def _read(self, identities: list[bytes], digests: list[bytes], incoming: IncomingPages) -> None:
        try:
            self._put_pages(identities, digests, {}, incoming)
        finally:
            incoming.close()

    def _read_with_state(
        self,
        identities: list[bytes],
        digests: list[bytes],
        held: Mapping[bytes, bytes],
        incoming: IncomingPages,
    ) -> None:
        try:
            if digests := resumable(digests, lambda digest: digest in held or self._has(identities, digest)):
                last = state_digest(digests[-1])
                state = held.get(last) or self._find(identities, last, is_state=True)
                if state is not None and self._put_pages(identities, digests, held, incoming):
                    self.read_count += 0 if last in held else self._pool.state_weight
                    incoming.state = state
        finally:
            incoming.close()

    def _put_pages(
        self,
        identities: list[bytes],
        digests: list[bytes],
        held: Mapping[bytes, bytes],
        incoming: IncomingPages,
    ) -> bool:
        """Whether all of them have been put."""
        for digest in digests:
            started = monotonic()
            if incoming.is_cancelled or (page := held.get(digest) or self._find(identities, digest)) is None:
                return False
            if digest not in held:
                self._cost.add(monotonic() - started, 1)
                self.read_count += 1
            incoming.put(page)
        return True
