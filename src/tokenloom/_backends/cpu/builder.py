"""Lowers a fused graph to a native program, packing each op's weights on the way."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce, singledispatchmethod

import numpy as np

from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.conversions import (
    SharedNorms,
    native_activation,
    native_linear,
    native_norm,
    native_scoring,
)
from tokenloom._backends.cpu.ngrams import ngram_lookup
from tokenloom._backends.cpu.packing import Packed, Packer, copied_bytes
from tokenloom._backends.cpu.page_plan import PagePlan
from tokenloom._backends.cpu.runner import AdapterTarget, CpuRunner, ProfiledProduct
from tokenloom._graph.fusion import (
    AddGather,
    AddLookup,
    Attention,
    Convolution,
    Copy,
    Mixture,
    Multiplication,
    Product,
    storage_of,
)
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Activation,
    Clamp,
    Columns,
    Concatenate,
    DeltaRule,
    Embed,
    Gather,
    Lookup,
    LookupNgrams,
    Norm,
    Op,
    Projection,
    Retain,
    Rope,
    Rotate,
    Scale,
    ScaleByPosition,
    Select,
    Similarity,
    Supplied,
    TokenIds,
)
from tokenloom._graph.sharding import ShardWeight
from tokenloom._graph.weights import Floats, Weight
from tokenloom._protocol.config import Quantization

_MOST_KEYS = 2**31 - 1
_NEED_EVERY_ROW = Attention, AddLookup, Lookup, Retain, Rotate, ScaleByPosition, Convolution, DeltaRule


class ProgramBuilder:
    """The methods that are registered with `_add` are the ops that the CPU runs."""

    def __init__(
        self,
        graph: Graph,
        pages: PagePlan,
        packer: Packer,
        quantization: Quantization | None,
        group: _core.Group | None,
    ) -> None:
        self._graph, self._packer, self._quantization, self._group = graph, packer, quantization, group
        self._pages = pages
        self._program = _core.Program(packer.device)
        self._layers = [op for op in graph.ops if isinstance(op, Attention)]
        self._values = self._assign_slots()
        # How large each channel of a value tends to be, which guides quantizing. Of a value that shards
        # split, it has the channels of them all.
        self._sizes: dict[Op, Floats] = {}
        self._products: list[ProfiledProduct] = []
        self._targets: dict[str, AdapterTarget] = {}
        self._linear_count = 0
        self._table: Packed | None = None
        self._selection: Select | None = None
        self._on_all_rows = True

    @classmethod
    def runs(cls, op: Op) -> bool:
        return type(op) in _ADDERS

    def build(
        self, table: Packed | None, head: Packed | None, page_count: int, on_op: Callable[[], None]
    ) -> CpuRunner:
        """`table` and `head` come packed, as they may be shared. An embedding with no `table` is copied."""
        graph, program, self._table = self._graph, self._program, table
        groups = self._pages.groups
        if groups.window_pages or groups.state_pages:
            counts = groups.window_pages, groups.state_pages
            program.set_groups(self._pages.page_bytes, groups.window, *counts, page_count)
        if self._layers:
            causal = self._layers[0].heads.causal
            layers = [self._native_heads(layer) for layer in self._layers]
            program.set_attention(causal, layers, page_count if causal else 0)
        per_token = [index for index, op in enumerate(graph.ops) if isinstance(op, _NEED_EVERY_ROW)]
        for index, op in enumerate(graph.ops):
            self._on_all_rows = index < max(per_token, default=-1)
            sizes = _ADDERS[type(op)](self, op, self._values[op])
            if storage := storage_of(op):
                sizes = sizes if isinstance(op, Columns) else self._sizes[storage]
            self._sizes[op] = np.ones(op.width, np.float32) if sizes is None else sizes
            on_op()
        linear = native_linear(head, graph.norm) if head else None
        norm = native_norm(graph.norm, graph.final.width)
        program.bound_logits(graph.logit_scale, graph.logit_cap)
        program.set_head(linear, self._values[graph.final], norm, self._split_of(graph.output))
        if head:
            self._products.append(ProfiledProduct("head", [head.matrix], on_all_rows=False))
        heads = [layer.heads for layer in self._layers]
        return CpuRunner(
            self._packer.device, program, self._products, heads, self._pages.kv_format, self._targets
        )

    @singledispatchmethod
    def _add(self, op: Op, output: _core.Value) -> Floats | None:
        """Returns the sizes of the result's channels, or None if nothing is known of them."""
        raise NotImplementedError(type(op).__name__)

    @_add.register
    def _add_embed(self, op: Embed, output: _core.Value) -> None:
        source = self._table.matrix if self._table else self._packer.copy(op.table)
        gains = self._table.input_gains if self._table else np.ones(op.width, np.float32)
        by, split = _core.LookupBy.token, self._split_of(op.table)
        self._program.add_lookup(_core.Lookup(source, gains * np.float32(op.scale), by, split), output)

    @_add.register
    def _add_supplied(self, op: Supplied, output: _core.Value) -> None:
        self._program.add_supplied(output, op.optional)

    @_add.register
    def _add_lookup(self, op: Lookup | AddLookup, output: _core.Value) -> None:
        source, gains = self._packer.copy(op.table), np.ones(op.width, np.float32)
        by = _core.LookupBy.id if op.by == "token" else _core.LookupBy[op.by]
        lookup = _core.Lookup(source, gains, by, self._split_of(op.table), isinstance(op, AddLookup))
        self._program.add_lookup(lookup, output)

    @_add.register
    def _add_token_ids(self, op: TokenIds, output: _core.Value) -> None:
        self._program.add_token_ids(op.base, output)

    @_add.register
    def _add_lookup_ngrams(self, op: LookupNgrams, output: _core.Value) -> None:
        self._program.add_call("read n-grams", ngram_lookup(op), self._values[op.recent], output)

    @_add.register
    def _add_columns(self, op: Columns, output: _core.Value) -> Floats:
        columns = op.unsharded or range(op.first, op.first + op.width)
        return self._sizes[op.x][columns.start : columns.stop]

    @_add.register
    def _add_concatenate(self, op: Concatenate, output: _core.Value) -> None:
        first = 0
        for part in op.parts:
            columns = output.columns(first, part.width)
            self._program.add_copy(native_norm(None, part.width), self._values[part], columns, False)
            first += part.width

    @_add.register
    def _add_copy(self, op: Copy, output: _core.Value) -> Floats:
        width = len(op.norm.weight) if op.norm else op.width
        self._program.add_copy(native_norm(op.norm, width), self._values[op.x], output, bool(op.onto))
        return self._normalized_sizes(op.x, op.norm)

    @_add.register
    def _add_activate(self, op: Activate, output: _core.Value) -> Floats:
        self._program.add_activate(native_activation(op.activation), 1, self._values[op.x], output)
        return self._activated_sizes(op.x, op.activation)

    @_add.register
    def _add_scale(self, op: Scale, output: _core.Value) -> Floats:
        self._program.add_activate(_core.Activation.none, op.factor, self._values[op.x], output)
        return self._sizes[op.x]

    @_add.register
    def _add_clamp(self, op: Clamp, output: _core.Value) -> Floats:
        self._program.add_clamp(op.low, op.high, self._values[op.x], output)
        return self._sizes[op.x]

    @_add.register
    def _add_scale_by_position(self, op: ScaleByPosition, output: _core.Value) -> Floats:
        self._program.add_scale_by_position(min(op.period, _MOST_KEYS), op.gain, self._values[op.x], output)
        return self._sizes[op.x]

    @_add.register
    def _add_rotate(self, op: Rotate, output: _core.Value) -> Floats:
        self._program.add_rotate(op.dim, _native_rope(op.rope), self._values[op.x], output)
        return np.ones_like(self._sizes[op.x])

    @_add.register
    def _add_multiplication(self, op: Multiplication, output: _core.Value) -> Floats:
        norm = native_norm(op.norm, len(op.norm.weight)) if op.norm else None
        x, factors = self._values[op.x], self._values[op.factors]
        self._program.add_multiply(norm, x, native_activation(op.activation), factors, output, bool(op.onto))
        sizes = self._normalized_sizes(op.x, op.norm)
        return (
            sizes * self._activated_sizes(op.factors, op.activation)
            if op.factors.width == op.width
            else sizes
        )

    @_add.register
    def _add_similarity(self, op: Similarity, output: _core.Value) -> None:
        self._program.add_similarity(self._values[op.x], self._values[op.y], output)

    @_add.register
    def _add_convolution(self, op: Convolution, output: _core.Value) -> Floats:
        taps, bias = np.ascontiguousarray(op.taps), np.zeros(0, np.float32) if op.bias is None else op.bias
        convolution = _core.Convolution(taps, bias, native_activation(op.activation))
        self._program.add_convolution(convolution, self._values[op.x], output)
        sizes: Floats = self._sizes[op.x] * np.sqrt(reduce(np.add, np.square(taps.T)))
        return sizes

    @_add.register
    def _add_delta_rule(self, op: DeltaRule, output: _core.Value) -> Floats:
        shape = op.keys.width // op.key_dim, op.key_dim, op.value_dim, op.key_heads
        values, queries, keys, decay, write = (self._values[x] for x in op.inputs())
        rule = _core.DeltaRule(*shape, op.rates, op.decay_bias)
        self._program.add_delta_rule(rule, values, queries, keys, decay, write, output)
        return self._sizes[op.values]

    @_add.register
    def _add_product(self, op: Product, output: _core.Value) -> Floats:
        packed = self._pack(op.parts, self._input_sizes(op), op.gated)
        linear = native_linear(packed, op.norm, op.parts, op.activation, bool(op.onto))
        self._program.add_linear(op.name, linear, self._values[op.x], output)
        self._products.append(ProfiledProduct(op.name, [packed.matrix], self._on_all_rows))
        first = 0
        for part in op.parts:
            outputs, inputs = part.weight.shape
            if part.name in self._targets:
                raise ValueError(f"Two projections are named {part.name!r}.")
            if part.name:
                target = AdapterTarget(self._linear_count, first, (outputs, inputs), packed.input_gains)
                self._targets[part.name] = target
            first += outputs
        self._linear_count += 1
        return _output_sizes(packed, op.gated)

    @_add.register
    def _add_mixture(self, op: Mixture, output: _core.Value) -> None:
        sizes, ups, downs, matrices = self._input_sizes(op), [], [], []
        up_norms: SharedNorms = {}
        down_norms: SharedNorms = {}
        for expert in op.experts:
            up = self._pack([expert.gate, expert.up], sizes, gated=True)
            down = self._pack([expert.down], _output_sizes(up, gated=True))
            ups.append(native_linear(up, op.norm, [expert.gate, expert.up], op.activation, shared=up_norms))
            downs.append(native_linear(down, None, [expert.down], shared=down_norms))
            matrices += [up.matrix, down.matrix]
        # In float32, because a rounded input would flip close choices.
        routing = op.routing
        router = native_linear(self._packer.widen(routing.router.weight), op.routed_norm, [routing.router])
        splits = self._split_of(expert.up.weight), self._split_of(expert.down.weight)
        choice = routing.chosen, routing.renormalize
        mixture = _core.Mixture(router, ups, downs, *choice, *splits, native_scoring(routing))
        routed = self._values[op.routed] if op.routed else None
        self._program.add_mixture(op.name, mixture, self._values[op.x], output, bool(op.onto), routed)
        share = routing.chosen / len(op.experts)
        self._products.append(ProfiledProduct(op.name, matrices, self._on_all_rows, share))

    @_add.register
    def _add_select(self, op: Select, output: _core.Value) -> None:
        dim, rope = op.keys.width, _native_rope(op.rope)
        indexer = _core.Indexer(op.queries.width // dim, dim, op.block, op.chosen, rope)
        self._program.add_select(indexer, self._values[op.queries], self._values[op.keys])
        self._selection = op

    @_add.register
    def _add_attention(self, op: Attention, output: _core.Value) -> Floats:
        if op.selection is not self._selection:
            raise ValueError("A selection serves only the next layer of attention.")
        self._selection = None
        keys, values = (self._values[x] for x in op.stored) if op.stored else (None, None)
        self._program.add_attention(self._layers.index(op), self._values[op.queries], keys, values, output)
        stored, heads = (op.owner or op).stored, op.heads
        assert stored is not None
        return np.repeat(
            self._sizes[stored[1]].reshape(-1, heads.dim), heads.queries // heads.keys, 0
        ).ravel()

    @_add.register
    def _add_retain(self, op: Retain, output: _core.Value) -> None:
        self._program.add_retain(self._values[op.x])

    @_add.register
    def _add_gather(self, op: Gather | AddGather, output: _core.Value) -> Floats:
        self._program.add_gather(
            self._split(op.widths), self._values[op.x], output, isinstance(op, AddGather)
        )
        return self._sizes[op.x]

    def _input_sizes(self, op: Product | Mixture) -> Floats:
        return sizes_after(op.norm, op.x.width) if op.norm else self._sizes[op.x]

    def _normalized_sizes(self, x: Op, norm: Norm | None) -> Floats:
        sizes = self._sizes[x]
        return np.resize(sizes_after(norm, x.width), len(sizes)) if norm else sizes

    def _activated_sizes(self, x: Op, activation: Activation | None) -> Floats:
        return np.ones_like(self._sizes[x]) if activation == "sigmoid" else self._sizes[x]

    def _pack(self, parts: Sequence[Projection], sizes: Floats, gated: bool = False) -> Packed:
        return self._packer.pack([part.weight for part in parts], self._quantization, sizes, gated)

    def _split(self, widths: Sequence[int]) -> _core.Split:
        assert self._group is not None
        return _core.Split(self._group, widths)

    def _split_of(self, weight: Weight | None) -> _core.Split | None:
        return self._split(weight.widths) if isinstance(weight, ShardWeight) else None

    def _native_heads(self, op: Attention) -> _core.LayerHeads:
        heads = op.heads
        return _core.LayerHeads(
            queries=heads.queries,
            keys=heads.keys,
            dim=heads.dim,
            rotary=_native_rope(heads.rope or Rope(())),
            scale=heads.scale,
            window=None if heads.window is None else min(heads.window, _MOST_KEYS),
            query_norm=native_norm(heads.query_norm, heads.dim) if heads.query_norm else None,
            key_norm=native_norm(heads.key_norm, heads.dim) if heads.key_norm else None,
            distance_bias=[] if heads.distance_bias is None else heads.distance_bias.ravel().tolist(),
            reads_layer=self._layers.index(op.owner) if op.owner else None,
            sinks=[] if heads.sinks is None else heads.sinks.tolist(),
            stored_in=self._pages.group_of(op),
            mutual=heads.mutual,
            kv_format=self._pages.kv_format if heads.causal else _core.KvFormat.bfloat16,  # else none is kept
        )

    def _assign_slots(self) -> dict[Op, _core.Value]:
        """Reuses the slots of values that are no longer read, so that a step's rows stay in cache."""
        graph = self._graph
        owners: dict[Op, Op] = {}  # the op for which a value's slot was taken
        for op in graph.ops:
            storage = op.x if isinstance(op, Retain) else storage_of(op)
            owners[op] = owners[storage] if storage else op
        last_use = {owners[x]: op for op in graph.ops for x in op.inputs()}
        last_use.pop(owners[graph.final], None)
        values: dict[Op, _core.Value] = {}
        free: dict[int, list[_core.Value]] = {}
        for op in graph.ops:
            if owners[op] is op:
                unused = free.get(op.width)
                values[op] = unused.pop() if unused else self._program.add_slot(op.width)
            elif isinstance(op, Columns):
                values[op] = values[op.x].columns(op.first, op.width)
            else:
                values[op] = values[owners[op]]
            for owner in dict.fromkeys(owners[x] for x in op.inputs()):
                if last_use.get(owner) is op:
                    free.setdefault(owner.width, []).append(values[owner])
        return values


# `_add` itself is never called: in Python 3.13.0 to 3.13.2, that keeps the builder and its weights for ever.
_ADDERS = vars(ProgramBuilder)["_add"].dispatcher.registry


def weight_sizes(op: Op, packed_bytes: Callable[[Weight], int]) -> Iterator[int]:
    """The memory that `ProgramBuilder` takes for an op, apart from the embeddings."""
    match op:
        case Product():
            yield from (packed_bytes(part.weight) for part in op.parts)
        case Lookup() | AddLookup():
            yield copied_bytes(op.table)
        case Mixture():
            yield len(op.experts) * op.width * 4
            for expert in op.experts:
                yield from (packed_bytes(part.weight) for part in (expert.gate, expert.up, expert.down))


def sizes_after(norm: Norm | None, width: int) -> Floats:
    if norm is None:
        return np.ones(width, np.float32)
    if norm.bias is None:
        return np.abs(norm.weight)
    sizes: Floats = np.sqrt(np.square(norm.weight) + np.square(norm.bias))
    return sizes


def _native_rope(rope: Rope) -> _core.Rotary:
    return _core.Rotary(rope.frequencies, rope.scale, rope.axes)


def _output_sizes(packed: Packed, gated: bool) -> Floats:
    sizes: Floats = packed.output_sizes.reshape(2 if gated else 1, -1).prod(axis=0)
    return sizes
