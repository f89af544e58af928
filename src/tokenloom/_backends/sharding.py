"""Tensor parallelism, for any back end: a graph that passes on only one rank's share of each op.

Every matrix is split by outputs and attention by KV heads, and the results are gathered. No sum is ever
split, so the bits are those of one rank. Whatever lies between two ops is whole, on every rank.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import xxhash

from tokenloom._backends.graph import Activation, Expert, Heads, Mixture, Norm, Projection, Weight
from tokenloom._backends.ranks import Splittable
from tokenloom._backends.registry import Backend
from tokenloom._backends.runner import Runner
from tokenloom._backends.shard import Shard, divide
from tokenloom._protocol.config import Quantization
from tokenloom._protocol.errors import StartupError

_PANEL = 32  # outputs that are multiplied together, so a share wastes nothing if it is a multiple
_ONLY_GENERATES = "--tp-size does not work with a model that gives embeddings or scores."


@dataclass(eq=False)
class _Linear:
    """How it is split depends on what reads it, so it is recorded along with its first reader."""

    name: str
    x: Any
    parts: Sequence[Projection]
    norm: Norm | None
    activation: Activation | None
    gathered: Any = None


class ShardedGraph:
    """A `Backend` whose sizes are those of all ranks together. Its `load` gives this rank's runner."""

    def __init__(self, inner: Splittable, rank: int, size: int) -> None:
        self.threads, self.isa, self.numerics = inner.threads, inner.isa, inner.numerics
        self.saves_packed_weights = inner.saves_packed_weights
        self.named: dict[str, Shard] = {}  # by `Projection.name`
        self.kv_heads: list[int] = []  # that each rank has
        self.kv_blocks = 0  # in a row of `read_pages`; each holds the rank's heads in order
        self._inner, self._rank, self._size = inner, rank, size
        self._shards: list[Shard] = []
        self._table: Shard | None = None
        self._unread: _Linear | None = None

    def embed(self, table: Weight, scale: float = 1.0) -> Any:
        self._table = self._evenly(table)
        return self._inner.embed(self._table, scale)

    def supplied(self, width: int) -> Any:
        return self._inner.supplied(width)

    def add_lookup(self, total: Any, table: Weight, by: Literal["position", "segment"]) -> None:
        self._inner.add_lookup(self._whole(total), table, by)

    def copy(self, x: Any, norm: Norm | None = None) -> Any:
        return self._inner.copy(self._whole(x), norm)

    def add(self, total: Any, x: Any, norm: Norm) -> None:
        self._inner.add(self._whole(total), self._whole(x), norm)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return self._inner.concatenate([self._whole(part) for part in parts])

    def retain(self, x: Any) -> NoReturn:
        raise StartupError("--tp-size does not work with a model that keeps more than KV in its pages.")

    def linear(
        self,
        name: str,
        x: Any,
        parts: Sequence[Projection],
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> Any:
        self._unread = _Linear(name, self._whole(x), parts, norm, activation)
        return self._unread

    def gated(
        self, name: str, x: Any, gate: Projection, up: Projection, norm: Norm, activation: Activation
    ) -> Any:
        own = self._inner.gated(name, self._whole(x), self._share(gate), self._share(up), norm, activation)
        return self._inner.gather(own, self._widths(gate.weight.shape[0]))

    def add_linear(self, name: str, total: Any, x: Any, projection: Projection) -> None:
        own = self._inner.linear(name, self._whole(x), [self._share(projection)])
        self._inner.gather(own, self._widths(projection.weight.shape[0]), onto=self._whole(total))

    def add_mixture(self, name: str, total: Any, mixture: Mixture, norm: Norm) -> None:
        experts = [Expert(*map(self._share, (each.gate, each.up, each.down))) for each in mixture.experts]
        self._inner.add_mixture(name, self._whole(total), replace(mixture, experts=experts), norm)

    def attention(self, qkv: Any, heads: Heads) -> Any:
        if not heads.causal:
            raise StartupError(_ONLY_GENERATES)
        if not isinstance(qkv, _Linear) or qkv is not self._unread:
            raise StartupError("--tp-size does not work with this model's attention.")
        if heads.keys < self._size:
            raise StartupError(f"--tp-size {self._size} is more than the model's {heads.keys} KV heads.")
        self._unread = None
        self.kv_heads = divide(heads.keys, self._size)
        self.kv_blocks += self._inner.kv_blocks_per_layer
        group, dim = heads.queries // heads.keys, heads.dim
        queries, keys = ([count * width for count in self.kv_heads] for width in (group * dim, dim))
        parts = self._cut(qkv.parts, [queries, keys, keys])
        own = self._inner.linear(qkv.name, qkv.x, parts, qkv.norm, qkv.activation)
        count = self.kv_heads[self._rank]
        attended = self._inner.attention(own, replace(heads, queries=count * group, keys=count))
        return self._inner.gather(attended, queries)

    def head(self, x: Any, weight: Weight | None, norm: Norm | None) -> None:
        if weight is None:
            raise StartupError(_ONLY_GENERATES)
        is_tied = self._table is not None and self._table.whole is weight
        self._inner.head(self._whole(x), self._table if is_tied else self._evenly(weight), norm)

    def companion(self, quantization: Quantization | None) -> Backend:
        """It stays whole, on the rank that loads it."""
        self._inner.saves_packed_weights = self.saves_packed_weights
        return self._inner.companion(quantization)

    def available_bytes(self) -> int:
        available = self._inner.available_bytes()
        if not self._inner.has_own_memory:
            return available
        spare = available - self._inner.weight_bytes()  # rank 0 has the largest share, so it decides
        return max(self.weight_bytes() + spare * sum(self.kv_heads) // self.kv_heads[0], 0)

    def weight_bytes(self) -> int:
        whole = sum(math.prod(shard.whole.shape) for shard in self._shards)
        return self._inner.weight_bytes() * whole // sum(math.prod(shard.shape) for shard in self._shards)

    def page_bytes(self) -> int:
        return self._inner.page_bytes() // self.kv_heads[self._rank] * sum(self.kv_heads)

    def fingerprint(self) -> str:
        """Equal on two ranks if they are about to read the same matrices."""
        identities = "\n".join(shard.whole.identity for shard in self._shards)
        return xxhash.xxh3_128_hexdigest(identities.encode(errors="surrogateescape"))

    def load(self, page_count: int, on_progress: Callable[[int, int], None]) -> Runner:
        self._inner.saves_packed_weights = self.saves_packed_weights
        return self._inner.load(page_count, on_progress)

    def _whole(self, value: Any) -> Any:
        """Every op calls this, so an unread product is recorded before its input can change."""
        if linear := self._unread:
            self._unread = None
            widths = self._widths(sum(part.weight.shape[0] for part in linear.parts))
            parts = self._cut(linear.parts, [widths])
            own = self._inner.linear(linear.name, linear.x, parts, linear.norm, linear.activation)
            linear.gathered = self._inner.gather(own, widths)
        return value.gathered if isinstance(value, _Linear) else value

    def _widths(self, outputs: int) -> list[int]:
        if outputs < self._size:
            raise StartupError(f"--tp-size {self._size} is more than a layer's {outputs} outputs.")
        return divide(outputs, self._size, _PANEL)

    def _share(self, projection: Projection) -> Projection:
        return self._cut([projection], [self._widths(projection.weight.shape[0])])[0]

    def _evenly(self, weight: Weight) -> Shard:
        self._share(Projection(weight))
        return self._shards[-1]

    def _cut(self, parts: Sequence[Projection], sections: Sequence[list[int]]) -> list[Projection]:
        """The parts' outputs, side by side, are the sections, of which each rank has so many in turn."""
        by_rank: list[list[range]] = [[] for _ in range(self._size)]
        end = 0
        for widths in sections:
            for runs, width in zip(by_rank, widths, strict=True):
                runs.append(range(end, end := end + width))
        shares, first = [], 0
        for part in parts:
            count = part.weight.shape[0]
            within = [
                [range(max(run.start - first, 0), min(run.stop - first, count)) for run in runs]
                for runs in by_rank
            ]
            widths = [sum(map(len, runs)) for runs in within]
            if not all(widths):
                raise StartupError("--tp-size does not work with this model's joined projections.")
            shard = Shard(part.weight, [run for run in within[self._rank] if run], widths)
            self._shards.append(shard)
            if part.name:
                self.named[part.name] = shard
            shares.append(Projection(shard, None if part.bias is None else shard.pick(part.bias), part.name))
            first += count
        return shares
