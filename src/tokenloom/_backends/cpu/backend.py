"""The CPU back end: tells what memory a graph needs, and loads it."""

from collections.abc import Callable, Iterator

import numpy as np

from tokenloom._backends.backend import refusal
from tokenloom._backends.cpu import _core, machine
from tokenloom._backends.cpu.builder import ProgramBuilder, sizes_after, weight_sizes
from tokenloom._backends.cpu.packing import NUMERICS, Packed, Packer, copied_bytes, packed_bytes
from tokenloom._backends.cpu.page_plan import plan_pages, state_pieces
from tokenloom._backends.cpu.runner import CpuRunner
from tokenloom._backends.cpu.tuning import open_tuned_device
from tokenloom._backends.cpu.weight_cache import WeightCache
from tokenloom._graph.fusion import Convolution, fuse
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import DeltaRule, Embed
from tokenloom._graph.weights import Floats, Weight
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig, Quantization


def open_group(
    shard: int, size: int, memory: memoryview, meeting: float | Callable[[int], None]
) -> _core.Group:
    """`meeting` is the most seconds to wait in memory that the shards share, or else gathers into it."""
    return _core.Group(shard, size, np.frombuffer(memory, np.uint8), meeting)


class CpuBackend:
    numerics = NUMERICS
    saves_packed_weights = True
    has_own_memory = False
    model_path = ""  # whose the weights are that it converts

    def __init__(
        self,
        device: _core.Device,
        graph: Graph,
        quantization: Quantization | None,
        lender: "CpuBackend | None" = None,
        bfloat16: bool = False,
        group: _core.Group | None = None,
        kv_format: _core.KvFormat = _core.KvFormat.bfloat16,
    ) -> None:
        """`bfloat16` rounds to it the matrices that are not quantized."""
        self._graph = fuse(graph)
        for op in self._graph.ops:
            if not ProgramBuilder.runs(op):
                raise refusal("cpu", op)
        self._pages = plan_pages(self._graph, kv_format)
        self._embeddings = next((op.table for op in self._graph.ops if isinstance(op, Embed)), None)
        self._device = device
        self.threads, self.isa = device.threads, device.isa
        self._quantization = quantization
        self._lender = lender
        self._group = group
        self._bfloat16 = bfloat16
        self._packed_ends: dict[str, Packed] = {}  # the embeddings and the output weights, by identity

    @classmethod
    def open(cls, config: EngineConfig, graph: Graph, group: _core.Group | None = None) -> "CpuBackend":
        bfloat16, kv_format = config.dtype == "bfloat16", _core.KvFormat[config.kv_format]
        device = open_tuned_device(config.threads, graph, config.quantization, bfloat16)
        backend = cls(device, graph, config.quantization, None, bfloat16, group, kv_format)
        backend.model_path = config.model_path
        return backend

    def companion(self, graph: Graph, quantization: Quantization | None) -> "CpuBackend":
        companion = CpuBackend(
            self._device, graph, quantization, self, self._bfloat16, None, self._pages.kv_format
        )
        companion.model_path = self.model_path
        companion.saves_packed_weights = self.saves_packed_weights
        return companion

    def available_bytes(self) -> int:
        return machine.available_bytes()

    def weight_bytes(self) -> int:
        return sum(self._weight_sizes())

    def head_bytes(self, dim: int) -> list[int]:
        return [_core.head_page_bytes(dim, self._pages.kv_format)]

    def take_groups_of(self, whole: Graph) -> list[int]:
        whole = fuse(whole)
        kv_format = self._pages.kv_format
        self._pages = plan_pages(self._graph, kv_format, plan_pages(whole, kv_format).groups)
        return [sum(state_pieces(op)) for op in whole.ops if isinstance(op, Convolution | DeltaRule)]

    def page_bytes(self) -> int:
        retain = self._graph.retain
        return self._pages.page_bytes + (retain.width * PAGE_TOKENS * 2 if retain else 0)

    def cache_groups(self) -> CacheGroups:
        return self._pages.groups

    def load(self, page_count: int, on_progress: Callable[[int, int], None]) -> CpuRunner:
        cache = WeightCache.from_environment(writable=self.saves_packed_weights)
        packer, total = Packer(self._device, cache, self._bfloat16), self.weight_bytes()
        graph, table, head = self._graph, None, None
        if graph.output is not None:
            sizes = sizes_after(graph.norm, graph.final.width)
            head = self._pack_end(packer, graph.output, self._head_quantization(), sizes)
        if self._embeddings is not None and self._packs_embeddings():
            sizes = np.ones(self._embeddings.shape[1], np.float32)
            table = self._pack_end(packer, self._embeddings, self._quantization, sizes)
        runner = ProgramBuilder(graph, self._pages, packer, self._quantization, self._group).build(
            table, head, page_count, lambda: on_progress(min(packer.bytes_taken, total), total)
        )
        cache.note_owner(self.model_path)
        on_progress(total, total)
        return runner

    def _weight_sizes(self) -> Iterator[int]:
        def packed(weight: Weight, quantization: Quantization | None = self._quantization) -> int:
            return packed_bytes(weight, quantization, self._bfloat16)

        for op in self._graph.ops:
            yield from weight_sizes(op, packed)
        head, table = self._graph.output, self._embeddings
        if head is not None and not self._borrows(head):
            yield packed(head, self._head_quantization())
        if table is not None and table is not head and not self._borrows(table):
            yield packed(table) if self._packs_embeddings() else copied_bytes(table)

    def _packs_embeddings(self) -> bool:
        """An encoder does so little for each token that unpacking its row would show."""
        return self._graph.output is not None or self._quantization is not None

    def _borrows(self, weight: Weight) -> bool:
        lender = self._lender
        if lender is None or not lender._packs_embeddings():
            return False
        return weight is lender._graph.output or weight is lender._embeddings

    def _pack_end(
        self, packer: Packer, weight: Weight, quantization: Quantization | None, sizes: Floats
    ) -> Packed:
        if self._lender is not None and self._borrows(weight):
            return self._lender._packed_ends[weight.identity]
        if weight.identity not in self._packed_ends:
            self._packed_ends[weight.identity] = packer.pack([weight], quantization, sizes)
        return self._packed_ends[weight.identity]

    def _head_quantization(self) -> Quantization | None:
        return "int8" if self._quantization else None
