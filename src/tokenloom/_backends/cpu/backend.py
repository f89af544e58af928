"""The CPU back end: records a model's ops, tells what memory they need, and loads them."""

import os
from collections.abc import Callable, Iterator

import numpy as np

from tokenloom._backends.cpu import _core, machine
from tokenloom._backends.cpu.builder import ProgramBuilder, sizes_after
from tokenloom._backends.cpu.packing import NUMERICS, Packed, Packer, copied_bytes, packed_bytes
from tokenloom._backends.cpu.recorder import LinearOp, LookupOp, MixtureOp, Recorder, RetainOp
from tokenloom._backends.cpu.runner import CpuRunner
from tokenloom._backends.cpu.weight_cache import WeightCache
from tokenloom._backends.graph import Weight
from tokenloom._backends.runner import Floats
from tokenloom._protocol.config import PAGE_TOKENS, Quantization
from tokenloom._protocol.errors import StartupError


def open_device(threads: int | None) -> _core.Device:
    isa, usable = os.environ.get("TOKENLOOM_ISA", ""), _core.usable_isas()
    if isa and isa not in usable:
        raise StartupError(f"TOKENLOOM_ISA is {isa!r}, but this CPU runs only {', '.join(usable)}.")
    return _core.Device(threads or machine.usable_threads(), isa)


def open_group(
    rank: int, size: int, memory: memoryview, meeting: float | Callable[[int], None]
) -> _core.Group:
    """`meeting` is the most seconds to wait in memory that the ranks share, or else gathers into it."""
    return _core.Group(rank, size, np.frombuffer(memory, np.uint8), meeting)


class CpuBackend(Recorder):
    numerics = NUMERICS
    saves_packed_weights = True
    has_own_memory = False
    kv_blocks_per_layer = 1

    def __init__(
        self,
        device: _core.Device,
        quantization: Quantization | None,
        lender: "CpuBackend | None" = None,
        bfloat16: bool = False,
        group: _core.Group | None = None,
    ) -> None:
        """`bfloat16` rounds to it the matrices that are not quantized."""
        super().__init__()
        self._device = device
        self.threads, self.isa = device.threads, device.isa
        self._quantization = quantization
        self._lender = lender
        self._group = group
        self._bfloat16 = bfloat16
        self._packed_ends: dict[str, Packed] = {}  # the embeddings and the output weights, by identity

    def companion(self, quantization: Quantization | None) -> "CpuBackend":
        companion = CpuBackend(self._device, quantization, self, self._bfloat16)
        companion.saves_packed_weights = self.saves_packed_weights
        return companion

    def available_bytes(self) -> int:
        return machine.available_bytes()

    def weight_bytes(self) -> int:
        return sum(self._weight_sizes())

    def page_bytes(self) -> int:
        retained = sum(op.input.width * PAGE_TOKENS * 2 for op in self.ops if isinstance(op, RetainOp))
        kept = [heads for heads in self.layers if heads.causal]
        return retained + sum(heads.keys * _core.head_page_bytes(heads.dim) for heads in kept)

    def load(self, page_count: int, on_progress: Callable[[int, int], None]) -> CpuRunner:
        cache = WeightCache.from_environment(writable=self.saves_packed_weights)
        packer, total = Packer(self._device, cache, self._bfloat16), self.weight_bytes()
        result, table, head = self.result, None, None
        if result.weight is not None:
            sizes = sizes_after(result.norm, result.input.width)
            head = self._pack_end(packer, result.weight, self._head_quantization(), sizes)
        if self.embedding and self._packs_embeddings():
            sizes = np.ones(self.embedding.output.width, np.float32)
            table = self._pack_end(packer, self.embedding.table, self._quantization, sizes)
        runner = ProgramBuilder(self, packer, self._quantization, self._group).build(
            table, head, page_count, lambda: on_progress(min(packer.bytes_taken, total), total)
        )
        on_progress(total, total)
        return runner

    def _weight_sizes(self) -> Iterator[int]:
        def packed(weight: Weight, quantization: Quantization | None = self._quantization) -> int:
            return packed_bytes(weight, quantization, self._bfloat16)

        for op in self.ops:
            if isinstance(op, LinearOp):
                yield from (packed(part.weight) for part in op.parts)
            elif isinstance(op, LookupOp):
                yield copied_bytes(op.table)
            elif isinstance(op, MixtureOp):
                yield len(op.mixture.experts) * op.input.width * 4
                for expert in op.mixture.experts:
                    yield from (packed(part.weight) for part in (expert.gate, expert.up, expert.down))
        head = self.result.weight
        if head is not None and not self._borrows(head):
            yield packed(head, self._head_quantization())
        if self.embedding and (table := self.embedding.table) is not head and not self._borrows(table):
            yield packed(table) if self._packs_embeddings() else copied_bytes(table)

    def _packs_embeddings(self) -> bool:
        """An encoder does so little for each token that unpacking its row would show."""
        return self.result.weight is not None or self._quantization is not None

    def _borrows(self, weight: Weight) -> bool:
        lender = self._lender
        if lender is None or not lender._packs_embeddings():
            return False
        return weight is lender.result.weight or bool(lender.embedding and weight is lender.embedding.table)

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
