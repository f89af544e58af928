"""The disk tier's threads. Pages are written as they are cached, so a crash loses only the last few."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from time import monotonic

from tokenloom._scheduler.cache.prefix_cache import Node
from tokenloom._worker.pages.incoming import IncomingPages
from tokenloom._worker.pages.pool import Pool
from tokenloom._worker.pages.tiers.costs import Cost
from tokenloom._worker.pages.tiers.disk import Disk

_MAX_JOBS = 4096  # past this, a disk that has fallen behind is not told which prefixes were used
_CLEAR_SECONDS = 20.0


class Storage:
    """Its methods are for the step's thread, and only `clear` and `drain` wait for the disk."""

    def __init__(self, disk: Disk, pool: Pool, cost: Cost, wake: Callable[[], None]) -> None:
        self.read_count = self.written_count = self.failed_count = 0  # pages
        self._disk = disk
        self._pool = pool
        self._cost = cost
        self._wake = wake
        self._unsaved: dict[Node, None] = {}  # wait in the pool for space in the queue
        self._queued_count = 0
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._readers = ThreadPoolExecutor(4, "page-read")
        threading.Thread(target=self._work, name="page-write", daemon=True).start()

    @property
    def pending_count(self) -> int:
        return len(self._unsaved) + self._in_queue

    @property
    def _in_queue(self) -> int:
        return self._queued_count - self.written_count - self.failed_count

    def add(self, node: Node) -> None:
        self._unsaved[node] = None

    def save(self) -> None:
        if self._unsaved:
            free = range(self._pool.batch_pages - self._in_queue)
            self._queue([node for _, node in zip(free, self._unsaved, strict=False)])

    def evicting(self, nodes: list[Node]) -> None:
        """Those that do not fit the queue are lost: no step waits for the disk."""
        unsaved = [node for node in reversed(nodes) if node in self._unsaved]
        self._queue(unsaved[: max(2 * self._pool.batch_pages - self._in_queue, 0)])
        for node in unsaved:
            self._unsaved.pop(node, None)

    def forget_unsaved(self) -> None:
        self._unsaved.clear()

    def touch(self, path: list[Node]) -> None:
        if path and self._jobs.qsize() < _MAX_JOBS:
            self._jobs.put(partial(self._disk.touch, self._pool.identity(), [node.digest for node in path]))

    def fetch(self, digests: list[bytes], incoming: IncomingPages) -> None:
        self._readers.submit(self._read, self._pool.identity(), digests, incoming)

    def clear(self) -> None:
        self._jobs.put(partial(self._disk.clear, self._pool.identity()))
        self.drain(_CLEAR_SECONDS)

    def drain(self, seconds: float) -> None:
        """Waits for the jobs in the queue. Safe in any thread, and in a signal handler."""
        done = threading.Event()
        self._jobs.put(done.set)
        done.wait(seconds)

    def _queue(self, nodes: list[Node]) -> None:
        identity = self._pool.identity()
        for node, page in zip(nodes, self._pool.read([node.page for node in nodes]), strict=True):
            del self._unsaved[node]
            self._queued_count += 1
            self._jobs.put(partial(self._write, identity, node.digest, page))

    def _work(self) -> None:
        while True:
            self._jobs.get()()
            if self._unsaved and self._jobs.empty():
                self._wake()

    def _write(self, identity: bytes, digest: bytes, page: bytes) -> None:
        if self._disk.write(identity, digest, page):
            self.written_count += 1
            return
        if not self.failed_count:
            print("A page cannot be written to hicache_storage_dir; is it full?", file=sys.stderr, flush=True)
        self.failed_count += 1

    def _read(self, identity: bytes, digests: list[bytes], incoming: IncomingPages) -> None:
        try:
            for digest in digests:
                started = monotonic()
                if incoming.is_cancelled or (page := self._disk.read(identity, digest)) is None:
                    break
                self._cost.add(monotonic() - started, 1)
                self.read_count += 1
                incoming.put(page)
        finally:
            incoming.close()
