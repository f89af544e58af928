"""Brings together the shards of a split model, and stands for them all as one back end."""

import math
import mmap
import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom._backends.backend import Backend, ShardBackend
from tokenloom._backends.runner import Runner
from tokenloom._graph.graph import Graph
from tokenloom._graph.sharding import Shard
from tokenloom._protocol.cache_groups import CacheGroups, Group
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig, Quantization

_GATHER_BYTES = 8 << 20  # half holds a row of a million logits; a larger step is gathered in pieces


class Meeting(NamedTuple):
    shard: int
    size: int
    descriptor: int  # from `open_meeting`, inherited by the shards


def open_meeting(config: EngineConfig) -> int:
    """The file that the shards will map, or the loopback socket at which torch brings them together."""
    if config.tp_backend != "shared_memory":
        return socket.create_server(("127.0.0.1", 0)).detach()
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("tokenloom-shards")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, _GATHER_BYTES)
    return descriptor


def join_shards(config: EngineConfig, meeting: Meeting) -> Callable[[EngineConfig, Graph], ShardBackend]:
    """Once in a process. The result opens back ends as `open_backend` does."""
    seconds = config.watchdog_timeout
    if config.device == "cuda":
        import torch

        from tokenloom._backends.collective import TorchGroup
        from tokenloom._backends.cuda.backend import CudaBackend
        from tokenloom._backends.cuda.startup import open_gpu

        if config.tp_backend == "nccl":
            torch.cuda.set_device(meeting.shard)
        shards = TorchGroup(config.tp_backend, *meeting, seconds)
        return lambda config, graph: CudaBackend(open_gpu(config.threads), graph, config, group=shards)

    from tokenloom._backends.cpu.backend import CpuBackend, open_group

    shard, size, descriptor = meeting
    if config.tp_backend == "gloo":
        from tokenloom._backends.collective import TorchGroup

        memory = memoryview(mmap.mmap(-1, _GATHER_BYTES))
        group = open_group(shard, size, memory, TorchGroup("gloo", *meeting, seconds).in_place(memory))
    else:
        group = open_group(shard, size, memoryview(mmap.mmap(descriptor, _GATHER_BYTES)), seconds)
    return lambda config, graph: CpuBackend.open(config, graph, group)


class PageLayout:
    """Where each shard's heads lie in a row of the whole model's `read_pages`."""

    def __init__(self, blocks: Sequence[Sequence[int] | int], shards: int) -> None:
        """A row is the blocks in turn. Each is so many bytes from each shard, or bytes that all have."""
        self._columns: list[list[slice]] = [[] for _ in range(shards)]
        end = 0
        for block in blocks:
            if isinstance(block, int):
                runs = [slice(end, end := end + block)] * shards
            else:
                runs = [slice(*pair) for pair in pairwise(accumulate(block, initial=end))]
                end += sum(block)
            for columns, run in zip(self._columns, runs, strict=True):
                columns.append(run)
        self.row_bytes = end

    def join(self, shards: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
        whole = np.empty((len(shards[0]), self.row_bytes), np.uint8)
        for rows, columns in zip(shards, self._columns, strict=True):
            end = 0
            for run in columns:
                first, end = end, end + run.stop - run.start
                whole[:, run] = rows[:, first:end]
        return whole

    def split(self, rows: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        return [np.hstack([rows[:, :0], *(rows[:, run] for run in columns)]) for columns in self._columns]


class ShardedBackend:
    """A `Backend` whose sizes are those of all shards together. Its `load` gives this shard's runner."""

    def __init__(
        self, open_own: Callable[[Graph], ShardBackend], graph: Graph, index: int, count: int
    ) -> None:
        shard = Shard(graph, index, count)
        self._own = own = open_own(shard.graph)
        self._weights, self.named = shard.weights, shard.named
        self.threads, self.isa, self.numerics = own.threads, own.isa, own.numerics
        self.saves_packed_weights = own.saves_packed_weights
        blocks: dict[Group, list[Sequence[int] | int]] = {"full": [], "window": [], "state": []}
        for size, split in zip(own.take_groups_of(graph), shard.recurrent_layers, strict=True):
            blocks["state"].append([size // sum(split) * each for each in split] if split else size)
        layers = own.cache_groups().layers
        for layer, (heads, dim) in enumerate(shard.kv_layers):
            group = layers[layer][0] if layers else "full"
            blocks[group] += [[size * each for each in heads] for size in own.head_bytes(dim)]
        blocks["full"] += [size for _, size in layers[len(shard.kv_layers) :]]  # indexers, which stay whole
        if graph.retain:  # every shard keeps it whole
            blocks["full"].append(graph.retain.width * PAGE_TOKENS * 2)
        self.layouts = {group: PageLayout(each, count) for group, each in blocks.items()}
        self._count = count

    def companion(self, graph: Graph, quantization: Quantization | None) -> Backend:
        """It stays whole, on the shard that loads it."""
        self._own.saves_packed_weights = self.saves_packed_weights
        return self._own.companion(graph, quantization)

    def available_bytes(self) -> int:
        available = self._own.available_bytes()
        if not self._own.has_own_memory:
            return available
        spare = available - self._own.weight_bytes()  # the first shard is the largest, so it decides
        return max(self.weight_bytes() + spare * self.page_bytes() // self._own.page_bytes(), 0)

    def weight_bytes(self) -> int:
        whole = sum(math.prod(weight.whole.shape) for weight in self._weights)
        return self._own.weight_bytes() * whole // sum(math.prod(weight.shape) for weight in self._weights)

    def page_bytes(self) -> int:
        if self.cache_groups() == CacheGroups():
            return self.layouts["full"].row_bytes
        return self._own.page_bytes() * self._count  # the first shard's are the largest

    def cache_groups(self) -> CacheGroups:
        return self._own.cache_groups()

    def fingerprint(self) -> str:
        """Equal on two shards if they are about to read the same matrices."""
        identities = "\n".join(weight.whole.identity for weight in self._weights)
        return xxhash.xxh3_128_hexdigest(identities.encode(errors="surrogateescape"))

    def load(self, page_count: int, on_progress: Callable[[int, int], None]) -> Runner:
        self._own.saves_packed_weights = self.saves_packed_weights
        return self._own.load(page_count, on_progress)
