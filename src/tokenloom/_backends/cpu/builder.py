"""Packs the weights of recorded ops, and adds the ops to a native program."""

from collections.abc import Callable, Sequence

import numpy as np

from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.packing import Packed, Packer
from tokenloom._backends.cpu.recorder import (
    AttentionOp,
    CopyOp,
    GatherOp,
    LinearOp,
    LookupOp,
    MixtureOp,
    Op,
    Recorder,
    RetainOp,
    Value,
)
from tokenloom._backends.cpu.runner import AdapterTarget, CpuRunner, Product
from tokenloom._backends.graph import Activation, Heads, Norm, Projection, Rope, Weight
from tokenloom._backends.runner import Floats
from tokenloom._backends.shard import Shard
from tokenloom._protocol.config import Quantization

_MOST_KEYS = 2**31 - 1


class ProgramBuilder:
    def __init__(
        self, graph: Recorder, packer: Packer, quantization: Quantization | None, group: _core.Group | None
    ) -> None:
        self._group = group
        self._graph, self._packer, self._quantization = graph, packer, quantization
        self._program = _core.Program(packer.device)
        self._slots = self._assign_slots()
        self._products: list[Product] = []
        self._targets: dict[str, AdapterTarget] = {}

    def build(
        self, table: Packed | None, head: Packed | None, page_count: int, on_op: Callable[[], None]
    ) -> CpuRunner:
        """`table` and `head` come packed, as they may be shared. An embedding with no `table` is copied."""
        graph, program = self._graph, self._program
        self._add_inputs(table)
        per_token = (AttentionOp, LookupOp, RetainOp)
        last = max((index for index, op in enumerate(graph.ops) if isinstance(op, per_token)), default=-1)
        for index, op in enumerate(graph.ops):
            self._add(op, on_all_rows=index < last)
            on_op()
        if graph.layers:
            first, layers = graph.layers[0], [_native_heads(heads) for heads in graph.layers]
            pages = page_count if first.causal else 0
            program.set_attention(first.queries, first.keys, first.dim, first.causal, layers, pages)
        result = graph.result
        linear = _native_linear(head, result.norm) if head else None
        norm = _native_norm(result.norm, result.input.width)
        program.set_head(linear, self._slots[result.input], norm, self._split_of(result.weight))
        if head:
            self._products.append(Product("head", [head.matrix], on_all_rows=False))
        return CpuRunner(self._packer.device, program, self._products, graph.layers, self._targets)

    def _add_inputs(self, table: Packed | None) -> None:
        if embedding := self._graph.embedding:
            source = table.matrix if table else self._packer.copy(embedding.table)
            gains = table.input_gains if table else np.ones(embedding.output.width, np.float32)
            gains = gains * np.float32(embedding.scale)
            lookup = _core.Lookup(source, gains, _core.LookupBy.token, self._split_of(embedding.table))
            self._program.add_lookup(lookup, self._slots[embedding.output])
        for value in self._graph.supplied_values:
            self._program.add_supplied(self._slots[value])

    def _add(self, op: Op, on_all_rows: bool) -> None:
        program, source, target = self._program, self._slots[op.input], self._slots[op.output]
        match op:
            case LinearOp():
                self._add_linear(op, on_all_rows)
            case MixtureOp():
                self._add_mixture(op, on_all_rows)
            case AttentionOp(heads=heads):
                readers = heads.queries // heads.keys
                values = op.input.sizes.reshape(readers + 2, -1, heads.dim)[-1]
                op.output.sizes = np.repeat(values, readers, axis=0).ravel()
                program.add_attention(source, target)
            case CopyOp():
                width = op.input.width
                if not op.adds:
                    op.output.sizes[op.column : op.column + width] = sizes_after(op.norm, width)
                program.add_copy(source, target, op.column, _native_norm(op.norm, width), op.adds)
            case LookupOp():
                gains = np.ones(op.output.width, np.float32)
                lookup = _core.Lookup(self._packer.copy(op.table), gains, _core.LookupBy[op.by])
                program.add_lookup(lookup, target)
            case GatherOp():
                if not op.adds:
                    op.output.sizes = op.input.sizes
                program.add_gather(self._split(op.widths), source, target, op.adds)
            case RetainOp():
                program.add_retain(source)

    def _add_linear(self, op: LinearOp, on_all_rows: bool) -> None:
        sizes = sizes_after(op.norm, op.input.width) if op.norm else op.input.sizes
        packed = self._pack(op.parts, sizes, op.gated)
        if not op.adds:
            op.output.sizes = packed.output_sizes.reshape(2 if op.gated else 1, -1).prod(axis=0)
        linear = _native_linear(packed, op.norm, op.parts, op.activation, op.adds)
        layer = self._program.add_linear(op.name, linear, self._slots[op.input], self._slots[op.output])
        self._products.append(Product(op.name, [packed.matrix], on_all_rows))
        first = 0
        for part in op.parts:
            outputs, inputs = part.weight.shape
            if part.name in self._targets:
                raise ValueError(f"Two projections are named {part.name!r}.")
            if part.name:
                self._targets[part.name] = AdapterTarget(layer, first, (outputs, inputs), packed.input_gains)
            first += outputs

    def _add_mixture(self, op: MixtureOp, on_all_rows: bool) -> None:
        mixture, sizes = op.mixture, sizes_after(op.norm, op.input.width)
        ups, downs, matrices = [], [], []
        for expert in mixture.experts:
            up = self._pack([expert.gate, expert.up], sizes, gated=True)
            down = self._pack([expert.down], up.output_sizes.reshape(2, -1).prod(axis=0))
            ups.append(_native_linear(up, op.norm, [expert.gate, expert.up], "silu"))
            downs.append(_native_linear(down, None, [expert.down]))
            matrices += [up.matrix, down.matrix]
        # In float32, because a rounded input would flip close choices.
        router = _native_linear(self._packer.widen(mixture.router.weight), op.norm, [mixture.router])
        splits = self._split_of(expert.up.weight), self._split_of(expert.down.weight)
        native = _core.Mixture(router, ups, downs, mixture.chosen, mixture.renormalize, *splits)
        self._program.add_mixture(op.name, native, self._slots[op.output])
        self._products.append(Product(op.name, matrices, on_all_rows, mixture.chosen / len(mixture.experts)))

    def _pack(self, parts: Sequence[Projection], sizes: Floats, gated: bool = False) -> Packed:
        return self._packer.pack([part.weight for part in parts], self._quantization, sizes, gated)

    def _split(self, widths: Sequence[int]) -> _core.Split:
        assert self._group is not None
        return _core.Split(self._group, widths)

    def _split_of(self, weight: Weight | None) -> _core.Split | None:
        return self._split(weight.widths) if isinstance(weight, Shard) else None

    def _assign_slots(self) -> dict[Value, int]:
        """Give each value a slot, reusing those of dead values so that a step's rows stay in cache."""
        graph, add_slot = self._graph, self._program.add_slot
        last_use = {value: op for op in graph.ops for value in (op.input, op.output)}
        inputs = [graph.embedding.output] if graph.embedding else []
        slots = {value: add_slot(value.width) for value in inputs + graph.supplied_values}
        free: dict[int, list[int]] = {}
        for op in graph.ops:
            if op.output not in slots:
                unused = free.get(op.output.width)
                slots[op.output] = unused.pop() if unused else add_slot(op.output.width)
            if last_use[op.input] is op and op.input is not graph.result.input:
                free.setdefault(op.input.width, []).append(slots[op.input])
        return slots


def sizes_after(norm: Norm | None, width: int) -> Floats:
    if norm is None:
        return np.ones(width, np.float32)
    if norm.bias is None:
        return np.abs(norm.weight)
    sizes: Floats = np.sqrt(np.square(norm.weight) + np.square(norm.bias))
    return sizes


def _native_norm(norm: Norm | None, width: int, then_gains: Floats | None = None) -> _core.RowNorm:
    gains = np.ones(width, np.float32) if then_gains is None else then_gains
    if norm is None:
        return _core.RowNorm(gains)
    shifts = None if norm.bias is None else gains * norm.bias
    return _core.RowNorm(gains * norm.weight, norm.epsilon, norm.centered, shifts)


def _native_linear(
    packed: Packed,
    norm: Norm | None,
    parts: Sequence[Projection] = (),
    activation: Activation | None = None,
    adds: bool = False,
) -> _core.Linear:
    bias = np.zeros(0, np.float32)
    if any(part.bias is not None for part in parts):
        biases = [np.zeros(part.weight.shape[0]) if part.bias is None else part.bias for part in parts]
        bias = np.concatenate(biases, dtype=np.float32)
    native_norm = _native_norm(norm, packed.matrix.width, packed.input_gains)
    return _core.Linear(packed.matrix, native_norm, bias, adds, _core.Activation[activation or "none"])


def _native_heads(heads: Heads) -> _core.LayerHeads:
    rope = heads.rope or Rope(())
    window = None if heads.window is None else min(heads.window, _MOST_KEYS)
    query_norm = _native_norm(heads.query_norm, heads.dim) if heads.query_norm else None
    key_norm = _native_norm(heads.key_norm, heads.dim) if heads.key_norm else None
    return _core.LayerHeads(rope.frequencies, rope.scale, heads.scale, window, query_norm, key_norm)
