"""The small ops that models are made of.

An op stands for its own result: `width` floats for each token of a step. Its inputs are the ops among its
fields, so a forward pass is an expression. No op is changed once it is made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, cast, dataclass_transform

from tokenloom._graph.weights import Floats, LazyTable, Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"]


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
    # For each frequency, the column of `Span.rope_positions` that turns it. With none, the rope takes each
    # token's position in its sequence, whatever its span says.
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Expert:
    """down(activation(gate(x)) * up(x))."""

    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class ClampedGate:
    """g * sigmoid(sharpness * g) * (u + 1), with the gate g at most `limit`, and u within it either way."""

    limit: float
    sharpness: float


@dataclass_transform(eq_default=False)
class Op:
    """A subclass is a dataclass. Its result is as wide as its first input unless it sets `width`."""

    width: int

    def __init_subclass__(cls) -> None:
        dataclass(eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        self.width = self.inputs()[0].width

    @property
    def run_width(self) -> int | None:
        """Given if the op treats each run of so many columns alike and by itself, so shards can split it."""
        return None

    def inputs(self) -> list["Op"]:
        found = []
        for value in vars(self).values():
            if isinstance(value, Op):
                found.append(value)
            elif _are_ops(value):
                found += value
        return found

    def with_inputs(self, replacement: Callable[["Op"], "Op"]) -> Self:
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Op):
                changes[name] = replacement(value)
            elif _are_ops(value):
                changes[name] = tuple(map(replacement, value))
        return cast(Self, replace(cast(Any, self), **changes)) if changes else self


def _are_ops(value: object) -> bool:
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], Op)


class Embed(Op):
    """The table's row for each token. A span's own `embeds` replace these rows, and are not scaled."""

    table: Weight
    scale: float = 1.0

    def __post_init__(self) -> None:
        self.width = self.table.shape[1]


class Supplied(Op):
    """The rows that each span brings as `supplied`."""

    width: int
    optional: bool = False  # a span may bring rows for only its first tokens, or none; the rest are zeros

    def __post_init__(self) -> None:
        pass


class Lookup(Op):
    """The table's row for each token's position, for its segment, 0 or 1, or for its id."""

    table: Weight
    by: Literal["position", "segment", "token"]

    def __post_init__(self) -> None:
        self.width = self.table.shape[1]


class TokenIds(Op):
    """Each token's id less `base`, in every column."""

    width: int
    base: int

    def __post_init__(self) -> None:
        pass


class LookupNgrams(Op):
    """A row of the table for each head, side by side. Equally many heads hash 2 tokens, 3, and so on.

    An earlier token counts as `boundary` if one between it and the latest is that. The hash is the
    exclusive or of each id times its multiplier, and a head takes the row offset + hash % size.
    """

    recent: Op  # the id of the token and of each one before it, less `boundary`
    table: LazyTable
    boundary: int
    multipliers: Sequence[int]  # for each column of `recent`
    sizes: Sequence[int]  # for each head, as in `offsets`
    offsets: Sequence[int]

    def __post_init__(self) -> None:
        self.width = len(self.sizes) * self.table.shape[1]


class Columns(Op):
    x: Op
    first: int
    width: int
    unsharded: range | None = None  # in a shard's graph: the columns that the whole model takes here

    def __post_init__(self) -> None:
        if not 0 <= self.first < self.first + self.width <= self.x.width:
            raise ValueError("The columns do not fit their value.")


class Concatenate(Op):
    parts: tuple[Op, ...]

    def __post_init__(self) -> None:
        self.width = sum(part.width for part in self.parts)


class Elementwise(Op):
    @property
    def run_width(self) -> int:
        return 1


class Add(Elementwise):
    """Give the residual stream first: back ends add `x` onto it in place."""

    total: Op
    x: Op


class Multiply(Elementwise):
    x: Op
    y: Op

    def __post_init__(self) -> None:
        if self.x.width != self.y.width:
            raise ValueError("The factors of a product differ in width.")
        self.width = self.x.width


class MultiplyRuns(Op):
    """Each column of `factors` multiplies an equal run of `x`: a head, or with one column the whole row."""

    x: Op
    factors: Op


class Similarity(Op):
    """With s = x . y / sqrt(x.width), one column of sign(s) * sqrt(max(|s|, 1e-6))."""

    x: Op
    y: Op

    def __post_init__(self) -> None:
        self.width = 1


class Scale(Elementwise):
    x: Op
    factor: float


class ScaleByPosition(Elementwise):
    """Multiplies by 1 + gain * ln(1 + position // period)."""

    x: Op
    period: int
    gain: float


class Clamp(Elementwise):
    x: Op
    low: float
    high: float


class Activate(Elementwise):
    x: Op
    activation: Activation


class Normalize(Op):
    """A norm that is narrower than `x` applies to each run of its width, such as each head."""

    x: Op
    norm: Norm

    @property
    def run_width(self) -> int:
        return len(self.norm.weight)


class Linear(Op):
    """The parts' outputs, side by side. `name` only labels the op in profiles."""

    name: str
    x: Op
    parts: Sequence[Projection]

    def __post_init__(self) -> None:
        self.width = sum(part.weight.shape[0] for part in self.parts)


class Rotate(Op):
    """Turns each head by its token's position."""

    x: Op
    dim: int
    rope: Rope

    @property
    def run_width(self) -> int:
        return self.dim


class StoreKv(Op):
    """Keys and values in heads of `dim`, kept in the sequence's pages. Only `Attend` reads this op."""

    keys: Op
    values: Op
    dim: int

    @property
    def heads(self) -> int:
        return self.width // self.dim


class Select(Op):
    """Narrows the keys that one `Attend` sees to `chosen` whole blocks, and the block that is unfinished.

    A block's key is the row of `keys` at its last token, turned by the position of its first, and is kept in
    the sequence's pages. Its score is the sum of relu(q . key) over the turned heads of `queries`.
    """

    queries: Op
    keys: Op  # one head
    rope: Rope
    block: int  # tokens; a page holds whole blocks
    chosen: int  # of equal scores, the earlier block wins

    def __post_init__(self) -> None:
        self.width = 1


class Attend(Op):
    """Softmax attention. Each KV head serves as many consecutive query heads.

    A graph's attention is all causal, or none of it is. If none is, the graph keeps nothing between steps:
    each span is a whole sequence that starts at 0, and needs no pages.
    """

    queries: Op
    kv: StoreKv
    scale: float | None = None  # of the scores; None is dim ** -0.5
    window: int | None = None  # a query sees only the keys that are less than this far from it
    causal: bool = True
    # A row for each query head: what a score gains by the key's position less the query's. Distance 0 is in
    # the middle, and the outermost entries serve all greater distances.
    distance_bias: Floats | None = None
    sinks: Floats | None = None  # for each query head, the score of one more key, whose value is zero
    mutual: bool = False  # a span's `mutual_rows` also see the later ones among them
    selection: Select | None = None


class Convolve(Op):
    """Each column's weighted sum over the latest tokens. Earlier inputs are part of the sequence's state."""

    x: Op
    taps: Floats  # a row for each column of `x`; the last entry is for the token itself
    bias: Floats | None = None


class DeltaRule(Op):
    """Gated DeltaNet. Each value head has a float32 state S, of `key_dim` rows and `value_dim` columns.

    A token's q and k are scaled to unit length, and q then by key_dim ** -0.5. In order:
    S *= exp(rate * softplus(decay + decay_bias)); d = sigmoid(write) * (v - S'k); S += k d'.
    The result is S'q.
    """

    values: Op
    queries: Op
    keys: Op
    decay: Op  # a column for each value head, as in `write`
    write: Op
    key_dim: int
    value_dim: int
    rates: Floats  # negative
    decay_bias: Floats
    # Value head i takes key head i % count, as in a GGUF file. Otherwise a key head serves consecutive ones.
    cycles_keys: bool = False
    own_key_heads: Sequence[int] = ()  # in a shard's graph: the key head of each value head that it has

    @property
    def heads(self) -> int:
        return self.width // self.value_dim

    @property
    def key_heads(self) -> Sequence[int]:
        """For each value head, the one whose key and query it takes."""
        count, heads = self.keys.width // self.key_dim, self.heads
        return self.own_key_heads or [
            head % count if self.cycles_keys else head * count // heads for head in range(heads)
        ]


class Route(Op):
    """Picks each token's `chosen` experts by the router's scores. Only `Experts` reads this op."""

    x: Op
    router: Projection
    chosen: int  # of equal scores, the lower index wins
    renormalize: bool  # make the chosen shares sum to 1
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: Floats | None = None  # added to the scores for the choice, and not for the shares
    epsilon: float = 0.0  # added to the sum that `renormalize` divides by
    gains: Floats | None = None  # for each expert, what its share is multiplied by in the end


class Experts(Op):
    """The sum of the chosen experts' results, each weighted by its share."""

    name: str
    x: Op
    route: Route
    experts: Sequence[Expert]
    activation: Activation | ClampedGate = "silu"


class Retain(Op):
    """Keeps each token's row with its KV page, in 16 bits, for `Runner.retained`."""

    x: Op


class Gather(Op):
    """Every shard's `x`, side by side. Only sharding makes this op."""

    x: Op
    widths: Sequence[int]

    def __post_init__(self) -> None:
        self.width = sum(self.widths)


def split(x: Op, widths: Sequence[int]) -> list[Op]:
    """Consecutive columns of `x`."""
    return [Columns(x, sum(widths[:index]), width) for index, width in enumerate(widths)]


def gated(name: str, x: Op, gate: Projection, up: Projection, activation: Activation) -> Op:
    """activation(gate(x)) * up(x)."""
    gates, values = split(Linear(name, x, [gate, up]), [gate.weight.shape[0], up.weight.shape[0]])
    return Multiply(Activate(gates, activation), values)
