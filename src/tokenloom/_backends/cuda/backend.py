"""Lowers a graph to kernel launches, then moves its weights to the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from tokenloom._backends.backend import refusal
from tokenloom._backends.collective import TorchGroup
from tokenloom._backends.cuda import ops
from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.gathering import Split
from tokenloom._backends.cuda.program import Launch, Part, Program, Value
from tokenloom._backends.cuda.runner import CudaRunner
from tokenloom._backends.cuda.states import groups_of, lines_of, recurrent_ops, state_floats
from tokenloom._backends.cuda.weights import (
    AttentionLayer,
    Constant,
    ConvolutionLayer,
    DeltaLayer,
    Gains,
    Matrix,
)
from tokenloom._graph.fusion import (
    AddGather,
    AddLookup,
    Attention,
    Convolution,
    Copy,
    Mixture,
    Multiplication,
    Product,
    fuse,
    storage_of,
)
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Activation,
    Attend,
    Columns,
    Concatenate,
    DeltaRule,
    Embed,
    Experts,
    Gather,
    Norm,
    Op,
    Projection,
    Retain,
    Rotate,
    Route,
    Supplied,
)
from tokenloom._graph.sharding import ShardWeight, unsharded
from tokenloom._graph.weights import Weight
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig, Quantization
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.settings import DEFAULT_CUDA_GRAPH_ROWS, DEFAULT_MEM_FRACTION

_MOST_HEAD_DIM = 256  # a larger head's tiles do not fit in shared memory

_Constant = TypeVar("_Constant", bound=Constant)


def available_bytes(device: Device, config: EngineConfig) -> int:
    free, total = device.memory()
    return max(free - int(total * (1 - (config.mem_fraction_static or DEFAULT_MEM_FRACTION))), 0)


class CudaBackend:
    saves_packed_weights = False  # nothing is worth saving: loading only copies
    has_own_memory = True

    def __init__(
        self,
        device: Device,
        graph: Graph,
        config: EngineConfig,
        lender: "CudaBackend | None" = None,
        group: TorchGroup | None = None,
    ) -> None:
        self.threads, self.isa, self.numerics = torch.get_num_threads(), device.isa, device.numerics
        self._device, self._config, self._group = device, config, group
        self._program = program = Program()
        self._constants: list[Constant] = []  # those that this graph loads
        self._tables: list[tuple[Weight, Matrix]] = list(lender._tables) if lender else []
        self._values: dict[Op, Value] = {}
        _refuse_options(graph)
        graph = fuse(graph)
        for op in graph.ops:
            if not isinstance(op, Columns):
                onto = storage_of(op)
                self._values[op] = _wide(self._value(onto)) if onto else Value(op.width)
                self._lower(op, self._values[op])
        if program.recurrent and not program.keeps_kv:
            raise refusal(
                "cuda", recurrent_ops(graph)[0], ", whose state needs the pages of an attention layer"
            )
        self._groups = groups_of(graph)
        program.final, program.final_norm = _wide(self._value(graph.final)), self._gains(graph.norm)
        program.output = None if graph.output is None else self._table(graph.output)
        program.output_split = self._split_of(graph.output)
        self._values.clear()  # the ops keep the checkpoint open

    def companion(self, graph: Graph, quantization: Quantization | None) -> "CudaBackend":
        assert quantization is None  # `settle_device` refuses it
        return CudaBackend(self._device, graph, self._config, self)

    def available_bytes(self) -> int:
        return available_bytes(self._device, self._config)

    def weight_bytes(self) -> int:
        return sum(constant.bytes for constant in self._constants)

    def head_bytes(self, dim: int) -> list[int]:
        return [dim * PAGE_TOKENS * 2] * 2  # keys, then values

    def take_groups_of(self, whole: Graph) -> list[int]:
        assert self._group is not None
        whole = fuse(whole)
        self._groups = groups_of(whole, self._group.size)
        return [4 * state_floats(op) for op in recurrent_ops(whole)]

    def cache_groups(self) -> CacheGroups:
        return self._groups

    def page_bytes(self) -> int:
        program, heads = self._program, self._program.heads
        kv_width = 2 * heads.keys * heads.dim * program.layer_count if heads and heads.causal else 0
        return (kv_width + program.retained_width) * PAGE_TOKENS * 2

    def load(self, page_count: int, on_progress: Callable[[int, int], None]) -> CudaRunner:
        config, done, total = self._config, 0, self.weight_bytes()
        is_eager = config.disable_cuda_graph or self._group is not None
        graph_rows = 0 if is_eager else config.cuda_graph_max_bs_decode or DEFAULT_CUDA_GRAPH_ROWS
        self._program.state_pages = self._groups.state_pages
        try:
            for constant in self._constants:
                constant.load(self._device)
                if constant.bytes:
                    done += constant.bytes
                    on_progress(done, total)
            runner = CudaRunner(self._device, self._program, page_count, graph_rows)
            runner.compile()
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error
        return runner

    def _lower(self, op: Op, out: Value) -> None:
        match op:
            case Embed(table, scale):
                self._program.token_count = unsharded(table).shape[0]
                split = self._split_of(table)
                self._record("embed", ops.embed, out, table=self._table(table), scale=scale, split=split)
            case Supplied():
                self._program.supplied = op
                self._record("copy", ops.supply, out)
            case AddLookup():
                self._record("embed", ops.add_lookup, out, table=self._table(op.table), by=op.by)
            case Copy(onto, x, norm):
                self._record("copy", ops.copy, self._value(x), out, norm=self._gains(norm), adds=bool(onto))
            case Concatenate(parts):
                self._concatenate(parts, out)
            case Retain(x):
                self._program.retained_width = x.width
                self._record("copy", ops.retain, self._value(x))
            case Product():
                out.is_narrow = op.activation is not None
                rows, matrix = self._normalized(op), Matrix([op.parts], gated=op.gated)
                self._multiply(op.name, rows, matrix, out, op.activation, adds=bool(op.onto))
            case Mixture():
                self._mixture(op, out)
            case Attention():
                self._attention(op, out)
            case Multiplication():
                self._multiplication(op, out)
            case Activate(x, activation):
                self._record("gate", ops.multiply, self._part(x), out, activation=activation, adds=False)
            case Convolution() | DeltaRule():
                self._recurrent(op, out)
            case Gather() | AddGather():
                own, adds = self._value(op.x), isinstance(op, AddGather)
                out.is_narrow = own.is_narrow and not adds
                self._record("gather", ops.gather, own, out, split=self._split(op.widths), adds=adds)
            case _:
                raise refusal("cuda", op)

    def _mixture(self, op: Mixture, total: Value) -> None:
        x, scores = self._normalized(op), Value(len(op.experts))
        router = replace(op.routing.router, name="")  # so that no adapter finds it
        self._multiply(op.name, x, Matrix([[router]]), scores, None)
        self._record(
            op.name,
            ops.add_experts,
            x,
            scores,
            total,
            gated=self._keep(Matrix([[expert.gate, expert.up] for expert in op.experts], gated=True)),
            down=self._keep(Matrix([[expert.down] for expert in op.experts])),
            gated_split=self._split_of(op.experts[0].up.weight),
            down_split=self._split_of(op.experts[0].down.weight),
            chosen=op.routing.chosen,
            renormalize=op.routing.renormalize,
            adds=bool(op.onto),
        )

    def _multiplication(self, op: Multiplication, out: Value) -> None:
        x = self._value(op.x)
        if op.norm:  # apart, so that the bits are the same where a gather comes between the two
            x, raw = Value(op.width), x
            self._record("gate", ops.copy, raw, x, norm=self._gains(op.norm))
        # Factors that are columns of the sum are copied, or one program would change what another reads.
        factors = Part(self._value(op.factors), slice(None)) if op.onto else self._part(op.factors)
        self._record("gate", ops.multiply, factors, out, x, activation=op.activation, adds=bool(op.onto))

    def _recurrent(self, op: Convolution | DeltaRule, out: Value) -> None:
        layers, inputs = self._program.recurrent, map(self._part, op.inputs())
        first_line = sum(lines_of(layer.state_floats) for layer in layers)
        if isinstance(op, Convolution):
            layers.append(ConvolutionLayer(op, first_line))
            self._record("convolution", ops.convolution, *inputs, out, layer=self._keep(layers[-1]))
        else:
            layers.append(DeltaLayer(op, first_line))
            self._record("delta rule", ops.delta_rule, out, *inputs, layer=self._keep(layers[-1]))

    def _attention(self, op: Attention, out: Value) -> None:
        program, heads = self._program, op.heads
        program.heads = first = program.heads or heads
        if heads.dim > _MOST_HEAD_DIM:
            raise StartupError(f"--device cuda runs heads of size up to {_MOST_HEAD_DIM}, not {heads.dim}.")
        if (heads.queries, heads.keys, heads.dim) != (first.queries, first.keys, first.dim):
            raise refusal("cuda", op, ", whose heads differ between layers")
        if heads.distance_bias is not None:
            raise refusal("cuda", op, ", which has a bias by distance")
        if op.stored is None:
            raise refusal("cuda", op, ", which reads another layer's KV")
        qkv, layer = self._joined([op.queries, *op.stored]), self._keep(AttentionLayer(heads))
        out.is_narrow = True
        self._record("attention", ops.attention, qkv, out, layer=layer, index=program.layer_count)
        program.layer_count += 1

    def _value(self, op: Op) -> Value:
        """Most kernels take whole values, so columns are copied out when they are first read."""
        if op not in self._values and isinstance(op, Columns):
            self._values[op] = Value(op.width)
            self._record("copy", ops.take_columns, self._value(op.x), self._values[op], first=op.first)
        return self._values[op]

    def _part(self, op: Op) -> Part:
        if isinstance(op, Columns):
            return Part(self._value(op.x), slice(op.first, op.first + op.width))
        return Part(self._value(op), slice(None))

    def _joined(self, parts: Sequence[Op]) -> Value:
        """The parts side by side, as they usually lie already."""
        joined, source = Value(sum(part.width for part in parts)), storage_of(parts[0])
        if source:
            found = [(part.x, part.first) for part in parts if isinstance(part, Columns)]
            if found == [(source, sum(part.width for part in parts[:index])) for index in range(len(parts))]:
                return self._value(
                    source if source.width == joined.width else Columns(source, 0, joined.width)
                )
        self._concatenate(parts, joined)
        return joined

    def _concatenate(self, parts: Sequence[Op], out: Value) -> None:
        column = 0
        for part in parts:
            self._record("copy", ops.copy, self._value(part), out, norm=None, column=column)
            column += part.width

    def _record(
        self, name: str, launch: Callable[..., None], *values: Value | Part, **constants: Any
    ) -> None:
        used = tuple(each.value if isinstance(each, Part) else each for each in values)
        self._program.launches.append(Launch(name, lambda step: launch(step, *values, **constants), used))

    def _multiply(
        self,
        name: str,
        x: Value,
        matrix: Matrix,
        out: Value,
        activation: Activation | None,
        adds: bool = False,
    ) -> None:
        self._program.adaptable.append(self._keep(matrix))
        self._record(name, ops.linear, x, out, matrix=matrix, activation=activation, adds=adds)

    def _normalized(self, op: Product | Mixture) -> Value:
        if op.norm is None and isinstance(op, Product):
            return self._value(op.x)
        rounded = Value(op.x.width, is_narrow=True)
        self._record(op.name, ops.copy, self._value(op.x), rounded, norm=self._gains(op.norm))
        return rounded

    def _gains(self, norm: Norm | None) -> Gains | None:
        return self._keep(Gains(norm)) if norm else None

    def _table(self, weight: Weight) -> Matrix:
        """Embeddings and output weights, which may be given twice or be the lender's."""
        for known, matrix in self._tables:
            if known is weight:
                return matrix
        self._tables.append((weight, self._keep(Matrix([[Projection(weight)]]))))
        return self._tables[-1][1]

    def _split(self, widths: Sequence[int]) -> Split:
        assert self._group is not None
        return Split(self._device, self._group, widths)

    def _split_of(self, weight: Weight | None) -> Split | None:
        return self._split(weight.widths) if isinstance(weight, ShardWeight) else None

    def _keep(self, constant: _Constant) -> _Constant:
        self._constants.append(constant)
        return constant


def _refuse_options(graph: Graph) -> None:
    """Those that the kernels lack, and would otherwise pass over."""
    if graph.logit_scale != 1 or graph.logit_cap is not None:
        raise StartupError("--device cuda cannot run this model, which scales or caps its logits.")
    is_causal = all(op.causal for op in graph.ops if isinstance(op, Attend))
    for op in graph.ops:
        match op:
            case Attend() if op.sinks is not None:
                raise refusal("cuda", op, ", which has sinks")
            case Attend(causal=False) if op.window is not None:
                raise refusal("cuda", op, ", which has a window on both sides")
            case Rotate() if (
                op.rope.axes and not is_causal
            ):  # a decoder's text is at one position on all axes
                raise refusal("cuda", op, ", which turns by positions in an image")
            case Route(scoring="sigmoid"):
                raise refusal("cuda", op, ", which scores by a sigmoid")
            case Route() if op.choice_bias is not None or op.epsilon or op.gains is not None:
                raise refusal("cuda", op, ", which has a choice bias, an epsilon or gains")
            case Experts() if op.activation != "silu":
                raise refusal("cuda", op, ", whose activation is not silu")
            case Experts() if op.route.x is not op.x:
                raise refusal("cuda", op, ", whose router has an input of its own")


def _wide(total: Value) -> Value:
    total.is_narrow = False
    return total
