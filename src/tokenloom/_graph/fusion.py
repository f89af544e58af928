"""Joins small ops into the larger ones that kernels run. An op that fits no pattern is left as it is.

What is fused decides where values are rounded, so these patterns are part of a back end's numerics.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Activation,
    Add,
    Attend,
    ClampedGate,
    Columns,
    Convolve,
    DeltaRule,
    Expert,
    Experts,
    Gather,
    Linear,
    Lookup,
    Multiply,
    MultiplyRuns,
    Norm,
    Normalize,
    Op,
    Projection,
    Rope,
    Rotate,
    Route,
    StoreKv,
)
from tokenloom._graph.weights import Floats, Weight
from tokenloom._protocol.errors import StartupError


@dataclass(frozen=True)
class Heads:
    """One layer's attention, with what is done to its queries and keys on their way in."""

    queries: int
    keys: int
    dim: int
    rope: Rope | None = None
    scale: float | None = None
    window: int | None = None
    causal: bool = True
    query_norm: Norm | None = None  # of each head, before the rope; neither centered nor biased
    key_norm: Norm | None = None
    distance_bias: Floats | None = None
    sinks: Floats | None = None
    mutual: bool = False


@dataclass(frozen=True)
class Routing:
    """The fields of a `Route`, without its input."""

    router: Projection
    chosen: int
    renormalize: bool
    scoring: Literal["softmax", "sigmoid"]
    choice_bias: Floats | None
    epsilon: float
    gains: Floats | None


class Accumulating(Op):
    """With `onto`, the op's result is added onto that value in place. No later op reads the old value."""

    onto: Op | None


class Product(Accumulating):
    name: str
    x: Op
    norm: Norm | None
    parts: Sequence[Projection]
    activation: Activation | None = None
    gated: bool = False  # the first of two parts is activated, and multiplies the second

    def __post_init__(self) -> None:
        self.width = sum(part.weight.shape[0] for part in self.parts[: 1 if self.gated else None])


class Mixture(Accumulating):
    name: str
    x: Op
    norm: Norm | None
    routed: Op | None  # what the router reads, if that is not what the experts read
    routed_norm: Norm | None
    routing: Routing
    experts: Sequence[Expert]
    activation: Activation | ClampedGate


class Multiplication(Accumulating):
    """norm(x) * activation(factors), where each factor multiplies an equal run of columns."""

    x: Op
    norm: Norm | None
    factors: Op
    activation: Activation | None


class Convolution(Op):
    x: Op
    taps: Floats
    bias: Floats | None
    activation: Activation | None = None


class Copy(Accumulating):
    x: Op
    norm: Norm | None = None


class AddLookup(Accumulating):
    onto: Op
    table: Weight
    by: Literal["position", "segment"]


class AddGather(Accumulating):
    onto: Op
    x: Op
    widths: Sequence[int]


class Attention(Op):
    """Stores its keys and values and attends, or else reads those that the op `owner` has stored."""

    queries: Op
    stored: tuple[Op, Op] | None
    owner: "Attention | None"
    heads: Heads
    selection: Op | None = None  # a `Select`


def fuse(graph: Graph) -> Graph:
    is_recurrent = any(isinstance(op, Convolve | DeltaRule) for op in graph.ops)
    causalities = {op.causal for op in graph.ops if isinstance(op, Attend)}
    if is_recurrent and False in causalities:
        raise StartupError("A model with both recurrent layers and bidirectional attention is not supported.")
    if len(causalities) > 1:
        raise StartupError("A model with both causal and bidirectional attention is not supported.")
    return _copy_before_overwriting(graph.rewrite(_Fuser(graph).fused))


def storage_of(op: Op) -> Op | None:
    """The input in whose memory the op's result lies, if there is one."""
    return op.x if isinstance(op, Columns) else op.onto if isinstance(op, Accumulating) else None


class _Fuser:
    """The ops that a pattern takes in are still rewritten, but nothing reads them any more."""

    def __init__(self, graph: Graph) -> None:
        self._readers = graph.readers
        self._owners: dict[StoreKv, Attention] = {}

    def fused(self, op: Op, new: Callable[[Op], Op]) -> Op:
        match op:
            case Linear():
                x, norm = self._before_norm(op.x)
                return Product(None, op.name, new(x), norm, op.parts)
            case Activate(Linear() as linear) if self._read_once(linear) and op.activation != "sigmoid":
                return replace(cast(Product, new(linear)), activation=op.activation)
            case Multiply(Activate(Columns(linear), activation)) if self._is_gated(op, linear):
                return replace(cast(Product, new(linear)), activation=activation, gated=True)
            case Multiply(Activate() as factors, x) | Multiply(x, factors) | MultiplyRuns(x, factors):
                return self._multiplication(x, factors, new)
            case Convolve():
                return Convolution(new(op.x), op.taps, op.bias)
            case Activate(Convolve() as convolve) if self._read_once(convolve):
                return replace(cast(Convolution, new(convolve)), activation=op.activation)
            case Experts():
                return self._mixture(op, new)
            case Normalize():
                return Copy(None, new(op.x), op.norm)
            case Add():
                return self._added(new(op.total), op.x, new)
            case Attend():
                return self._attention(op, new)
        return op.with_inputs(new)

    def _added(self, total: Op, x: Op, new: Callable[[Op], Op]) -> Op:
        match (x, new(x)) if self._read_once(x) else None:
            case _, Product(onto=None, activation=None) | Copy(onto=None) as fused:
                return replace(fused, onto=total)
            case _, Mixture(onto=None) | Multiplication(onto=None) as larger:
                return replace(larger, onto=total)
            case Lookup(table, "position" | "segment" as by), _:
                return AddLookup(total, table, by)
            case Gather(own, widths), _:
                return AddGather(total, new(own), widths)
        return Copy(total, new(x))

    def _multiplication(self, x: Op, factors: Op, new: Callable[[Op], Op]) -> Op:
        fused = Multiplication(None, new(x), None, new(factors), None)
        if isinstance(x, Normalize) and self._read_once(x):
            fused = replace(fused, x=new(x.x), norm=x.norm)
        if isinstance(activated := fused.factors, Activate) and self._read_once(factors):
            fused = replace(fused, factors=activated.x, activation=activated.activation)
        return fused

    def _mixture(self, op: Experts, new: Callable[[Op], Op]) -> Op:
        route = op.route
        (x, norm), (routed, routed_norm) = self._before_norm(op.x), self._before_norm(route.x)
        scoring = route.scoring, route.choice_bias, route.epsilon, route.gains
        routing = Routing(route.router, route.chosen, route.renormalize, *scoring)
        apart = None if route.x is op.x else new(routed)
        return Mixture(None, op.name, new(x), norm, apart, routed_norm, routing, op.experts, op.activation)

    def _attention(self, op: Attend, new: Callable[[Op], Op]) -> Op:
        kv = op.kv
        queries, query_norm, rope = self._before_rope(op.queries, kv.dim)
        keys, key_norm, key_rope = self._before_rope(kv.keys, kv.dim)
        if key_rope != rope and kv not in self._owners:  # the kernel turns both or neither
            queries, query_norm = (op.queries, None) if rope else (queries, query_norm)
            keys, key_norm = (kv.keys, None) if key_rope else (keys, key_norm)
            rope = None
        counts, scores = (op.width // kv.dim, kv.heads, kv.dim), (op.distance_bias, op.sinks, op.mutual)
        heads = Heads(*counts, rope, op.scale, op.window, op.causal, query_norm, None, *scores)
        selection = op.selection and new(op.selection)
        if kv in self._owners:
            return Attention(new(queries), None, self._owners[kv], heads, selection)
        stored = new(keys), new(kv.values)
        self._owners[kv] = Attention(new(queries), stored, None, replace(heads, key_norm=key_norm), selection)
        return self._owners[kv]

    def _before_norm(self, x: Op) -> tuple[Op, Norm | None]:
        """Products apply a norm themselves, as they round their input, unless another op needs it too."""
        is_multiplied = all(isinstance(reader, Linear | Route | Experts) for reader in self._readers[x])
        if isinstance(x, Normalize) and x.run_width == x.width and is_multiplied:
            return x.x, x.norm
        return x, None

    def _before_rope(self, x: Op, dim: int) -> tuple[Op, Norm | None, Rope | None]:
        rope = None
        if isinstance(x, Rotate) and x.dim == dim:
            rope, x = x.rope, x.x
        if isinstance(x, Normalize) and x.run_width == dim and not x.norm.centered and x.norm.bias is None:
            return x.x, x.norm, rope
        return x, None, rope

    def _is_gated(self, op: Multiply, linear: Op) -> bool:
        gates, values = cast(Any, op.x).x, op.y
        return (
            isinstance(linear, Linear)
            and isinstance(values, Columns)
            and cast(Activate, op.x).activation != "sigmoid"
            and [part.weight.shape[0] for part in linear.parts] == [op.width, op.width]
            and self._readers[linear] == [gates, values]
            and (gates.first, values.first) == (0, op.width)
            and self._read_once(gates, values, op.x)
        )

    def _read_once(self, *ops: Op) -> bool:
        return all(len(self._readers[op]) == 1 for op in ops)


def _copy_before_overwriting(graph: Graph) -> Graph:
    order = {op: index for index, op in enumerate([*graph.ops, None])}

    def last_read(x: Op) -> int:
        readers = graph.readers[x]
        return max(last_read(each) if isinstance(each, Columns) else order[each] for each in readers)

    unsafe = {
        op
        for op in graph.ops
        if isinstance(op, Accumulating)
        and op.onto
        and (isinstance(op.onto, Columns) or last_read(op.onto) > order[op])
    }

    def rule(op: Op, new: Callable[[Op], Op]) -> Op:
        rewritten = op.with_inputs(new)
        if op in unsafe and isinstance(rewritten, Accumulating) and rewritten.onto:
            return replace(rewritten, onto=Copy(None, rewritten.onto))
        return rewritten

    return graph.rewrite(rule) if unsafe else graph
