"""The second cache tier: host memory for what the pool evicts, and a disk for all that it caches."""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from tokenloom._backends.cpu.machine import available_bytes
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.settings import DEFAULT_HICACHE_RATIO, DEFAULT_HICACHE_STORAGE_GB
from tokenloom._scheduler.cache.digests import state_digest
from tokenloom._scheduler.cache.prefix_cache import Node
from tokenloom._scheduler.sequence import Sequence
from tokenloom._worker.pages.incoming import Buffer, IncomingPages
from tokenloom._worker.pages.pool import Pool
from tokenloom._worker.pages.tiers.costs import Costs
from tokenloom._worker.pages.tiers.disk import Disk
from tokenloom._worker.pages.tiers.storage import Storage, resumable

_GB = 10**9
_DEFAULT_SHARE_OF_FREE_MEMORY = 0.25  # on a CPU, the pool has already been promised 0.4 of it
_DISK_TIMEOUT_SECONDS = 5.0
_PROBE_EVERY = 16  # one request in so many loads whatever the rates say, or they could never recover


class Tier:
    """A `Watcher` of the prefix cache. A page is in the pool or in host memory, not in both.

    But a state is useless without the pages before it, so a model that has one keeps those in both.
    """

    def __init__(
        self,
        config: EngineConfig,
        pool: Pool,
        page_count: int,
        buffer: Buffer,
        wake: Callable[[], None],
        is_restart: bool = False,
    ) -> None:
        self.costs = Costs()
        self.storage: Storage | None = None
        self._pool = pool
        self._buffer = buffer
        self._capacity = _host_pages(config, page_count, pool.page_bytes)
        self._pages: OrderedDict[bytes, bytes] = OrderedDict()  # by digest, least recently evicted first
        self._states: set[bytes] = set()  # those of `_pages` that are states
        if config.hicache_storage_dir is not None:
            limit = int((config.hicache_storage_size or DEFAULT_HICACHE_STORAGE_GB) * _GB)
            disk = Disk(
                Path(config.hicache_storage_dir), limit, pool.page_bytes, pool.state_bytes, is_restart
            )
            self.storage = Storage(disk, pool, self.costs.disk, wake)
        elif not self._capacity:
            raise StartupError(f"hicache_size or hicache_ratio is below one page, {pool.page_bytes} bytes.")
        elif self._capacity <= pool.state_weight:
            raise StartupError(f"hicache_size or hicache_ratio is below one state, {pool.state_bytes} bytes.")

    def may_supply(self, sequence: Sequence, first_page: int) -> bool:
        if first_page >= sequence.reuse_limit // PAGE_TOKENS:
            return False
        is_in_memory = bool(self._pages) and sequence.digest(first_page) in self._pages
        return (is_in_memory or self.storage is not None) and self._loads(
            sequence, from_disk=not is_in_memory
        )

    def start(self, sequence: Sequence, first_page: int) -> IncomingPages:
        """Only a thread can tell what the disk has, since other workers write to it too."""
        digests = [sequence.digest(page) for page in range(first_page, sequence.reuse_limit // PAGE_TOKENS)]
        if self._pool.state_bytes:
            return self._start_with_state(sequence, digests)
        ready = []
        for digest in digests:
            if digest not in self._pages:
                break
            ready.append(self._pages.pop(digest))
        incoming = IncomingPages(self._buffer, _DISK_TIMEOUT_SECONDS, is_cached=True, ready=ready)
        if self.storage is not None and len(ready) < len(digests) and self._loads(sequence, from_disk=True):
            self.storage.fetch(digests[len(ready) :], incoming)
        else:
            incoming.close()
        return incoming

    def cached(self, node: Node) -> None:
        if not self._pool.state_bytes:
            self._pages.pop(node.digest, None)
        if self.storage is not None:
            self.storage.add(node)

    def released(self, path: list[Node]) -> None:
        if self.storage is not None:
            self.storage.touch(path)

    def evicting(self, nodes: list[Node]) -> None:
        if self.storage is not None:
            self.storage.evicting(nodes)
        self._keep_pages(nodes)

    def snapshot_cached(self, node: Node) -> None:
        if self.storage is not None:
            self.storage.add_state(node)

    def snapshots_evicting(self, nodes: list[Node]) -> None:
        if self.storage is not None:
            self.storage.states_evicting(nodes)
        for node in nodes:
            path = [node]
            while isinstance(parent := path[-1].parent, Node):
                path.append(parent)
            if len(path) + self._pool.state_weight <= self._capacity:
                digest = state_digest(node.digest)
                self._states.add(digest)
                self._keep(digest, self._pages.get(digest) or self._pool.read_snapshot(node))
                self._keep_pages(
                    [each for each in path if each.digest in self._pages or self._pool.is_whole(each)]
                )

    def cleared(self) -> None:
        """What is on disk stays, since it is filed under the weights that made it."""
        self._pages.clear()
        self._states.clear()
        if self.storage is not None:
            self.storage.forget_unsaved()

    def load(self) -> dict[str, int | float]:
        pages = {"host_used_tokens": self._used, "host_total_tokens": self._capacity}
        if storage := self.storage:
            pages |= {
                "storage_read_tokens": storage.read_count,
                "storage_written_tokens": storage.written_count,
                "storage_failed_tokens": storage.failed_count,
                "storage_pending_tokens": storage.pending_count,
            }
        return {name: count * PAGE_TOKENS for name, count in pages.items()}

    @property
    def _used(self) -> int:
        return len(self._pages) + len(self._states) * (self._pool.state_weight - 1)

    def _start_with_state(self, sequence: Sequence, digests: list[bytes]) -> IncomingPages:
        wanted = (*map(state_digest, digests), *reversed(digests))
        held = {digest: self._pages[digest] for digest in wanted if digest in self._pages}
        for digest in held:
            self._pages.move_to_end(digest)
        found = resumable(digests, held.__contains__)
        if self.storage is not None and len(found) < len(digests) and self._loads(sequence, from_disk=True):
            incoming = IncomingPages(self._buffer, _DISK_TIMEOUT_SECONDS, is_cached=True, ready=[])
            self.storage.fetch_with_state(digests, held, incoming)
            return incoming
        ready = [held[digest] for digest in found]
        incoming = IncomingPages(self._buffer, _DISK_TIMEOUT_SECONDS, is_cached=True, ready=ready)
        incoming.state = held[state_digest(found[-1])] if found else None
        incoming.close()
        return incoming

    def _keep_pages(self, nodes: list[Node]) -> None:
        nodes = nodes[max(len(nodes) - self._capacity, 0) :]
        held = {node: self._pages[node.digest] for node in nodes if node.digest in self._pages}
        read = self._pool.read_nodes([node for node in nodes if node not in held])
        for node in nodes:
            self._keep(node.digest, held[node] if node in held else next(read))

    def _keep(self, digest: bytes, content: bytes) -> None:
        self._pages[digest] = content
        self._pages.move_to_end(digest)
        while self._used > self._capacity:
            self._states.discard(self._pages.popitem(last=False)[0])

    def _loads(self, sequence: Sequence, from_disk: bool) -> bool:
        return sequence.arrival % _PROBE_EVERY == 0 or self.costs.is_worth_loading(from_disk)


def _host_pages(config: EngineConfig, page_count: int, page_bytes: int) -> int:
    if config.hicache_size:
        return int(config.hicache_size * _GB) // page_bytes
    if config.hicache_ratio is not None:
        return int(config.hicache_ratio * page_count)
    fitting = int(_DEFAULT_SHARE_OF_FREE_MEMORY * available_bytes() / config.dp_size) // page_bytes
    return min(DEFAULT_HICACHE_RATIO * page_count, fitting)
