"""A `Graph` that only writes down what it is told."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tokenloom._backends.graph import Activation, Heads, Mixture, Norm, Projection, Weight
from tokenloom._backends.runner import Floats
from tokenloom._protocol.errors import StartupError


@dataclass(eq=False)
class Value:
    width: int
    sizes: Floats = field(init=False)  # how large each channel tends to be; guides quantizing
    # Of a value that ranks split, `sizes` has all ranks' channels.

    def __post_init__(self) -> None:
        self.sizes = np.ones(self.width, np.float32)


@dataclass(frozen=True, eq=False)
class Op:
    input: Value
    output: Value  # the input again, for an op that works in place or only reads


@dataclass(frozen=True, eq=False)
class LinearOp(Op):
    name: str
    parts: Sequence[Projection]
    norm: Norm | None = None
    activation: Activation | None = None
    gated: bool = False
    adds: bool = False


@dataclass(frozen=True, eq=False)
class MixtureOp(Op):
    name: str
    mixture: Mixture
    norm: Norm


@dataclass(frozen=True, eq=False)
class AttentionOp(Op):
    heads: Heads


@dataclass(frozen=True, eq=False)
class CopyOp(Op):
    norm: Norm | None = None
    column: int = 0
    adds: bool = False


@dataclass(frozen=True, eq=False)
class LookupOp(Op):
    table: Weight
    by: Literal["position", "segment"]


@dataclass(frozen=True, eq=False)
class GatherOp(Op):
    widths: Sequence[int]
    adds: bool


class RetainOp(Op):
    pass


@dataclass(frozen=True)
class Embedding:
    table: Weight
    scale: float
    output: Value


@dataclass(frozen=True)
class Result:
    input: Value
    weight: Weight | None
    norm: Norm | None


class Recorder:
    result: Result

    def __init__(self) -> None:
        self.embedding: Embedding | None = None
        self.supplied_values: list[Value] = []
        self.ops: list[Op] = []
        self.layers: list[Heads] = []

    def embed(self, table: Weight, scale: float = 1.0) -> Value:
        self.embedding = Embedding(table, scale, Value(table.shape[1]))
        return self.embedding.output

    def supplied(self, width: int) -> Value:
        self.supplied_values.append(Value(width))
        return self.supplied_values[-1]

    def add_lookup(self, total: Value, table: Weight, by: Literal["position", "segment"]) -> None:
        self._record(LookupOp(total, total, table, by))

    def copy(self, x: Value, norm: Norm | None = None) -> Value:
        return self._record(CopyOp(x, Value(x.width), norm))

    def add(self, total: Value, x: Value, norm: Norm) -> None:
        self._record(CopyOp(x, total, norm, adds=True))

    def concatenate(self, parts: Sequence[Value]) -> Value:
        joined, column = Value(sum(part.width for part in parts)), 0
        for part in parts:
            self._record(CopyOp(part, joined, column=column))
            column += part.width
        return joined

    def retain(self, x: Value) -> None:
        self._record(RetainOp(x, x))

    def linear(
        self,
        name: str,
        x: Value,
        parts: Sequence[Projection],
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> Value:
        output = Value(sum(part.weight.shape[0] for part in parts))
        return self._record(LinearOp(x, output, name, parts, norm, activation))

    def gated(
        self, name: str, x: Value, gate: Projection, up: Projection, norm: Norm, activation: Activation
    ) -> Value:
        output = Value(gate.weight.shape[0])
        return self._record(LinearOp(x, output, name, [gate, up], norm, activation, gated=True))

    def add_linear(self, name: str, total: Value, x: Value, projection: Projection) -> None:
        self._record(LinearOp(x, total, name, [projection], adds=True))

    def add_mixture(self, name: str, total: Value, mixture: Mixture, norm: Norm) -> None:
        self._record(MixtureOp(total, total, name, mixture, norm))

    def attention(self, qkv: Value, heads: Heads) -> Value:
        self.layers.append(heads)
        if len({(one.queries, one.keys, one.dim, one.causal) for one in (heads, self.layers[0])}) > 1:
            raise StartupError("Layers with different attention heads are not supported.")
        return self._record(AttentionOp(qkv, Value(heads.queries * heads.dim), heads))

    def gather(self, x: Value, widths: Sequence[int], onto: Value | None = None) -> Value:
        return self._record(GatherOp(x, onto or Value(sum(widths)), widths, adds=onto is not None))

    def head(self, x: Value, weight: Weight | None, norm: Norm | None) -> None:
        self.result = Result(x, weight, norm)

    def _record(self, op: Op) -> Value:
        self.ops.append(op)
        return op.output
