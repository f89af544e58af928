"""Records a model's ops, then packs their weights and builds the native program."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenloom._backends.cpu import _core, machine
from tokenloom._backends.cpu.packing import NUMERICS, Packed, Packer, packed_bytes
from tokenloom._backends.cpu.weight_cache import WeightCache
from tokenloom._backends.graph import Heads, Norm, Projection, Weight
from tokenloom._backends.runner import Floats
from tokenloom._protocol.config import PAGE_TOKENS, Quantization
from tokenloom._protocol.errors import StartupError


@dataclass(eq=False)
class _Value:
    width: int
    sizes: Floats = field(init=False)  # how large each channel tends to be; guides quantizing

    def __post_init__(self) -> None:
        self.sizes = np.ones(self.width, np.float32)


@dataclass
class _Linear:
    name: str
    input: _Value
    output: _Value
    parts: Sequence[Projection]
    norm: Norm | None = None
    gated: bool = False
    adds: bool = False


@dataclass
class _Attention:
    input: _Value
    output: _Value


@dataclass
class _Copy:
    input: _Value
    output: _Value
    column: int = 0
    norm: Norm | None = None


@dataclass
class _Retain:
    input: _Value

    @property
    def output(self) -> _Value:
        return self.input


_Op = _Linear | _Attention | _Copy | _Retain


def open_device(threads: int | None) -> _core.Device:
    isa, usable = os.environ.get("TOKENLOOM_ISA", ""), _core.usable_isas()
    if isa and isa not in usable:
        raise StartupError(f"TOKENLOOM_ISA is {isa!r}, but this CPU runs only {', '.join(usable)}.")
    return _core.Device(threads or machine.usable_threads(), isa)


class CpuRunner:
    """A `Runner` whose methods are the native ones, so that a step passes through no Python wrapper."""

    def __init__(self, device: _core.Device, program: _core.Program, matrices: dict[str, list[_core.Matrix]]):
        self.device = device
        self.matrices = matrices  # by op name
        self.forward = program.forward
        self.logits = program.logits
        self.hidden_states = program.hidden_states
        self.raw_states = program.raw_states
        self.retained = program.retained
        self.copy_page = program.copy_page
        self.take_timings = program.take_timings
        self.sample = device.sample
        self.log_normalizers = device.log_normalizers


class CpuBackend:
    numerics = NUMERICS

    def __init__(
        self, device: _core.Device, quantization: Quantization | None, lender: "CpuBackend | None" = None
    ) -> None:
        self._device = device
        self.threads, self.isa = self._device.threads, self._device.isa
        self._quantization = quantization
        self._lender = lender
        self._ops: list[_Op] = []
        self._heads: list[Heads] = []
        self._supplied: list[_Value] = []
        self._packed_ends: dict[str, Packed] = {}  # the embeddings and the output weights, by identity

    def companion(self, quantization: Quantization | None) -> "CpuBackend":
        return CpuBackend(self._device, quantization, self)

    def embed(self, table: Weight) -> _Value:
        self._table, self._embedded = table, _Value(table.shape[1])
        return self._embedded

    def supplied(self, width: int) -> _Value:
        self._supplied.append(_Value(width))
        return self._supplied[-1]

    def copy(self, x: _Value, norm: Norm | None = None) -> _Value:
        return self._record(_Copy(x, _Value(x.width), norm=norm))

    def concatenate(self, parts: Sequence[_Value]) -> _Value:
        joined, column = _Value(sum(part.width for part in parts)), 0
        for part in parts:
            self._record(_Copy(part, joined, column))
            column += part.width
        return joined

    def retain(self, x: _Value) -> None:
        self._record(_Retain(x))

    def linear(self, name: str, x: _Value, parts: Sequence[Projection], norm: Norm | None = None) -> _Value:
        return self._record(
            _Linear(name, x, _Value(sum(part.weight.shape[0] for part in parts)), parts, norm)
        )

    def gated(
        self, name: str, x: _Value, gate: Projection, up: Projection, norm: Norm, activation: str
    ) -> _Value:
        return self._record(_Linear(name, x, _Value(gate.weight.shape[0]), [gate, up], norm, gated=True))

    def add_linear(self, name: str, total: _Value, x: _Value, projection: Projection) -> None:
        self._record(_Linear(name, x, total, [projection], adds=True))

    def attention(self, qkv: _Value, heads: Heads) -> _Value:
        if self._heads and heads != self._heads[0]:
            raise StartupError("Layers with different attention heads are not supported.")
        self._heads.append(heads)
        return self._record(_Attention(qkv, _Value(heads.queries * heads.dim)))

    def head(self, x: _Value, weight: Weight, norm: Norm | None) -> None:
        self._final, self._head, self._final_norm = x, weight, norm

    def available_bytes(self) -> int:
        return machine.available_bytes()

    def weight_bytes(self) -> int:
        weights = [part.weight for op in self._ops if isinstance(op, _Linear) for part in op.parts]
        weights += [] if self._table is self._head or self._borrows(self._table) else [self._table]
        layers = sum(packed_bytes(weight, self._quantization) for weight in weights)
        head = 0 if self._borrows(self._head) else packed_bytes(self._head, self._head_quantization())
        return layers + head

    def page_bytes(self) -> int:
        retained = sum(op.input.width * PAGE_TOKENS * 2 for op in self._ops if isinstance(op, _Retain))
        return retained + sum(heads.keys * _core.head_page_bytes(heads.dim) for heads in self._heads)

    def load(self, page_count: int, on_progress: Callable[[int, int], None]) -> CpuRunner:
        packer = Packer(self._device, WeightCache.from_environment())
        program = _core.Program(self._device)
        slots = self._assign_slots(program)
        heads, total = self._heads[0], self.weight_bytes()

        final_gains, final_epsilon = _gains_and_epsilon(self._final_norm, self._final.width)
        head = self._pack_end(packer, self._head, self._head_quantization(), np.abs(final_gains))
        table = self._pack_end(packer, self._table, self._quantization, self._embedded.sizes)
        program.add_embedding(table.matrix, table.input_gains, slots[self._embedded])
        for value in self._supplied:
            program.add_supplied(slots[value])
        matrices = {"head": [head.matrix]}
        done = sum(packed.matrix.bytes.size for packed in self._packed_ends.values())

        for op in self._ops:
            if isinstance(op, _Attention):
                values = op.input.sizes[-heads.keys * heads.dim :].reshape(heads.keys, heads.dim)
                op.output.sizes = np.repeat(values, heads.queries // heads.keys, axis=0).ravel()
                program.add_attention(slots[op.input], slots[op.output])
                continue
            if isinstance(op, _Copy):
                gains, epsilon = _gains_and_epsilon(op.norm, op.input.width)
                op.output.sizes[op.column : op.column + op.input.width] = np.abs(gains)
                program.add_copy(slots[op.input], slots[op.output], op.column, gains, epsilon)
                continue
            if isinstance(op, _Retain):
                program.add_retain(slots[op.input])
                continue
            sizes = np.abs(op.norm.weight) if op.norm else op.input.sizes
            packed = packer.pack([part.weight for part in op.parts], self._quantization, sizes, op.gated)
            if not op.adds:
                op.output.sizes = packed.output_sizes.reshape(-1, op.output.width).prod(axis=0)
            linear = _native_linear(packed, op.norm, op.parts, op.adds)
            program.add_linear(op.name, linear, slots[op.input], slots[op.output])
            matrices.setdefault(op.name, []).append(packed.matrix)
            done += packed.matrix.bytes.size
            on_progress(min(done, total), total)

        program.set_attention(heads.queries, heads.keys, heads.dim, heads.rope.frequencies, page_count)
        program.set_head(
            _native_linear(head, self._final_norm), slots[self._final], final_gains, final_epsilon
        )
        on_progress(total, total)
        return CpuRunner(self._device, program, matrices)

    def _borrows(self, weight: Weight) -> bool:
        return self._lender is not None and (weight is self._lender._table or weight is self._lender._head)

    def _pack_end(
        self, packer: Packer, weight: Weight, quantization: Quantization | None, sizes: Floats
    ) -> Packed:
        if self._lender is not None and self._borrows(weight):
            return self._lender._packed_ends[weight.identity]
        if weight.identity not in self._packed_ends:
            self._packed_ends[weight.identity] = packer.pack([weight], quantization, sizes)
        return self._packed_ends[weight.identity]

    def _record(self, op: _Op) -> _Value:
        self._ops.append(op)
        return op.output

    def _head_quantization(self) -> Quantization | None:
        return "int8" if self._quantization else None

    def _assign_slots(self, program: _core.Program) -> dict[_Value, int]:
        """Give each value a slot, reusing those of dead values so that a step's rows stay in cache."""
        last_use = {value: op for op in self._ops for value in (op.input, op.output)}
        slots = {value: program.add_slot(value.width) for value in (self._embedded, *self._supplied)}
        free: dict[int, list[int]] = {}
        for op in self._ops:
            if op.output not in slots:
                unused = free.get(op.output.width)
                slots[op.output] = unused.pop() if unused else program.add_slot(op.output.width)
            if last_use[op.input] is op and op.input is not self._final:
                free.setdefault(op.input.width, []).append(slots[op.input])
        return slots


def _gains_and_epsilon(norm: Norm | None, width: int) -> tuple[Floats, float | None]:
    return (norm.weight, norm.epsilon) if norm else (np.ones(width, np.float32), None)


def _native_linear(
    packed: Packed, norm: Norm | None, parts: Sequence[Projection] = (), adds: bool = False
) -> _core.Linear:
    bias = np.zeros(0, np.float32)
    if any(part.bias is not None for part in parts):
        biases = [np.zeros(part.weight.shape[0]) if part.bias is None else part.bias for part in parts]
        bias = np.concatenate(biases, dtype=np.float32)
    gains = packed.input_gains * norm.weight if norm else packed.input_gains
    return _core.Linear(packed.matrix, gains, norm.epsilon if norm else None, bias, adds)
