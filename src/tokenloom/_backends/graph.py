"""The op interface. A model describes its forward pass to a `Graph` once; the back end does the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from tokenloom._backends.runner import Floats
from tokenloom._graph.weights import Dtype as Dtype
from tokenloom._graph.weights import Weight as Weight

Value = TypeVar("Value")
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh"]


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: Floats | None = None
    name: str = ""  # by which `Runner.add_adapter` finds it


@dataclass(frozen=True)
class Norm:
    """Divides a row by its root mean square, then scales it. `centered` makes it a layer norm."""

    weight: Floats
    epsilon: float
    centered: bool = False
    bias: Floats | None = None


@dataclass(frozen=True)
class Rope:
    """Turns a head's dimensions i and i + len(frequencies) together, and leaves any further ones alone."""

    frequencies: tuple[float, ...]  # in radians a position
    scale: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class Heads:
    """One layer's attention. A graph's layers agree on `queries`, `keys`, `dim` and `causal`."""

    queries: int
    keys: int
    dim: int
    rope: Rope | None = None
    scale: float | None = None  # of the scores; None is dim ** -0.5
    window: int | None = None  # the most keys that a causal query sees, its own included
    causal: bool = True
    query_norm: Norm | None = None  # of each head, before the rope; neither centered nor biased
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Expert:
    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Mixture:
    """Each row takes the `chosen` SwiGLU experts with the highest router softmax, weighted by it."""

    router: Projection
    experts: Sequence[Expert]
    chosen: int  # of equal scores, the lower index wins
    renormalize: bool  # make the chosen weights sum to 1


class Graph(Protocol[Value]):
    """A `Value` is one row for each token of a step. `name` only labels an op in profiles.

    A graph with no causal attention keeps nothing between steps: each of its spans is a whole sequence
    that starts at 0, and needs no pages. One without `embed` counts its spans' tokens and does not read them.
    """

    def embed(self, table: Weight, scale: float = 1.0) -> Value:
        """A span's own `embeds` are not scaled."""

    def supplied(self, width: int) -> Value:
        """A second input: the rows that each span brings as `supplied`."""

    def add_lookup(self, total: Value, table: Weight, by: Literal["position", "segment"]) -> None:
        """Add the table's row for each token's position, or for its segment, 0 or 1. Never quantized."""

    def copy(self, x: Value, norm: Norm | None = None) -> Value:
        """The rows as they are now, whatever is added onto `x` later; normalised if `norm` is given."""

    def add(self, total: Value, x: Value, norm: Norm) -> None:
        """Add the normalised `x` onto `total`, in place."""

    def concatenate(self, parts: Sequence[Value]) -> Value: ...

    def retain(self, x: Value) -> None:
        """Keep each token's row with its KV page, in 16 bits, for `Runner.retained`. Once a graph at most."""

    def linear(
        self,
        name: str,
        x: Value,
        parts: Sequence[Projection],
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> Value:
        """The parts' outputs, side by side."""

    def gated(
        self, name: str, x: Value, gate: Projection, up: Projection, norm: Norm, activation: Activation
    ) -> Value:
        """activation(gate(x)) * up(x), of the normalised `x`."""

    def add_linear(self, name: str, total: Value, x: Value, projection: Projection) -> None:
        """Add the projection of `x` onto `total`, in place."""

    def add_mixture(self, name: str, total: Value, mixture: Mixture, norm: Norm) -> None:
        """Add the mixture of the normalised `total` onto `total`, in place."""

    def attention(self, qkv: Value, heads: Heads) -> Value:
        """Rotate queries and keys, store keys and values, and attend."""

    def head(self, x: Value, weight: Weight | None, norm: Norm | None) -> None:
        """Name the graph's result. `weight` may be the very object that `embed` was given.

        With no weight there are no logits, only `Runner.hidden_states`.
        """
