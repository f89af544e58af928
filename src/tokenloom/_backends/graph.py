"""The op interface. A model describes its forward pass to a `Graph` once; the back end does the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.runner import Floats

Value = TypeVar("Value")
Dtype = Literal["f32", "f16", "bf16"]


class Weight(Protocol):
    """A checkpoint's matrix, one row for each output, not yet read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Dtype: ...

    @property
    def identity(self) -> str:
        """Differs whenever the values may."""

    def read(self) -> NDArray[np.uint8]:
        """The raw rows. They hold memory only as long as the array lives."""


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: Floats | None = None


@dataclass(frozen=True)
class RmsNorm:
    weight: Floats
    epsilon: float


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int
    rope_frequencies: tuple[float, ...]  # dim / 2 of them, in radians a position


class Graph(Protocol[Value]):
    """A `Value` is one row for each token of a step. `name` only labels an op in profiles."""

    def embed(self, table: Weight) -> Value: ...

    def supplied(self, width: int) -> Value:
        """A second input: the rows that each span brings as `supplied`."""

    def copy(self, x: Value, norm: RmsNorm | None = None) -> Value:
        """The rows as they are now, whatever is added onto `x` later; normalised if `norm` is given."""

    def concatenate(self, parts: Sequence[Value]) -> Value: ...

    def retain(self, x: Value) -> None:
        """Keep each token's row with its KV page, in 16 bits, for `Runner.retained`. Once a graph at most."""

    def linear(self, name: str, x: Value, parts: Sequence[Projection], norm: RmsNorm | None = None) -> Value:
        """The parts' outputs, side by side."""

    def swiglu(self, name: str, x: Value, gate: Projection, up: Projection, norm: RmsNorm) -> Value: ...

    def add_linear(self, name: str, total: Value, x: Value, projection: Projection) -> None:
        """Add the projection of `x` onto `total`, in place."""

    def attention(self, qkv: Value, heads: Heads) -> Value:
        """Rotate queries and keys, store keys and values, and attend causally."""

    def head(self, x: Value, weight: Weight, norm: RmsNorm | None) -> None:
        """Name the graph's result. `weight` may be the very object that `embed` was given."""
