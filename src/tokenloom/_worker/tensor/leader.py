"""Shard 0's side: it divides its cores, starts the followers, and loads each model on all shards."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from msgspec.structs import replace

from tokenloom._backends.backend import Backend, ShardBackend
from tokenloom._backends.cpu import machine
from tokenloom._backends.runner import Runner
from tokenloom._backends.shards import Meeting, ShardedBackend, join_shards, open_meeting
from tokenloom._checkpoints.revision import Revision
from tokenloom._graph.graph import Graph
from tokenloom._graph.sharding import divide
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._worker import cores
from tokenloom._worker.tensor.channel import Load, Start
from tokenloom._worker.tensor.followers import Followers
from tokenloom._worker.tensor.runner import LeadingRunner

_START_SECONDS = 60.0  # for a follower's imports
_Progress = Callable[[int, int], None]


class ShardLeader:
    def __init__(self, config: EngineConfig) -> None:
        """`config` has been through `settle_device`, and no compute thread has started."""
        size = config.tp_size
        total = config.threads or (machine.usable_threads() if config.device == "cpu" else 1)
        self.threads = divide(max(total, size), size)  # by shard
        cpus, descriptor = _divide_cpus(self.threads), open_meeting(config)
        own = [replace(config, threads=count, cluster_secret=None) for count in self.threads]
        starts = [Start(own[shard], shard, cpus[shard], descriptor) for shard in range(1, size)]
        self._followers = Followers(starts, config.watchdog_timeout)
        if cpus[0]:
            os.sched_setaffinity(0, cpus[0])
        self._open_backend = join_shards(own[0], Meeting(0, size, descriptor))
        self._numbers = itertools.count()
        self._runners: WeakValueDictionary[int, LeadingRunner] = WeakValueDictionary()

    def opener(self, revision: Revision) -> Callable[[EngineConfig, Graph], Backend]:
        """For `load_model`, in place of `open_backend`."""
        return lambda config, graph: _LeadingBackend(
            partial(self._open_backend, replace(config, threads=self.threads[0])), graph, self, revision
        )

    def return_memory(self) -> None:
        """Returns once the followers have dropped the models that this shard has."""
        self._followers.tell(0, "keep_only", list(self._runners), wants_answer=True)
        self._followers.answers(_START_SECONDS)

    def load(self, backend: ShardedBackend, order: Load, load_own: Callable[[], Runner]) -> Runner:
        number, began = next(self._numbers), time.monotonic()
        self._followers.tell(0, "keep_only", list(self._runners))
        self._followers.tell(number, "load", order, wants_answer=True)
        try:
            own = load_own()
        finally:
            problems = self._followers.answers(_START_SECONDS + 2 * (time.monotonic() - began))
        for shard, problem in enumerate(problems, 1):
            if problem is not None:
                raise StartupError(f"Tensor-parallel shard {shard}: {problem}")
        runner = self._runners[number] = LeadingRunner(own, backend, self._followers, number)
        return runner


class _LeadingBackend(ShardedBackend):
    def __init__(
        self, open_own: Callable[[Graph], ShardBackend], graph: Graph, leader: ShardLeader, revision: Revision
    ) -> None:
        super().__init__(open_own, graph, 0, len(leader.threads))
        self.threads = sum(leader.threads)
        self._leader, self._revision, self._frees_windows = leader, revision, graph.frees_windows

    def load(self, page_count: int, on_progress: _Progress) -> Runner:
        folder, *overlays = map(os.fsencode, (self._revision.folder, *self._revision.overlays))
        order = Load(
            folder, overlays, page_count, self.saves_packed_weights, self.fingerprint(), self._frees_windows
        )
        return self._leader.load(self, order, lambda: ShardedBackend.load(self, page_count, on_progress))


def _divide_cpus(threads: list[int]) -> list[list[int] | None]:
    """Shards are pinned only if they fill the cores: otherwise other servers would take the same ones."""
    nodes = cores.numa_nodes(os.sched_getaffinity(0)) if hasattr(os, "sched_setaffinity") else []
    fills = sum(threads) == sum(map(len, nodes))
    parts = cores.divide(nodes, len(threads), min(threads)) if fills or len(nodes) > 1 else None
    if not parts:
        return [None] * len(threads)
    return [[cpu for core in part for cpu in core] for part in sorted(parts, key=len, reverse=True)]
