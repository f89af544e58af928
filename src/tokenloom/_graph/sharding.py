"""Tensor parallelism, as a pass that turns a model's graph into one shard's.

Every matrix is split by outputs and attention by KV heads. A value stays split for as long as its readers
can work on a part, and is gathered for the first that cannot. No sum is ever split, so the bits are those
of the whole model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Attend,
    Columns,
    Embed,
    Expert,
    Experts,
    Gather,
    Linear,
    Op,
    Projection,
    StoreKv,
)
from tokenloom._graph.weights import Dtype, Weight
from tokenloom._protocol.errors import StartupError

_PANEL = 32  # outputs that are multiplied together, so a shard wastes nothing if it has a multiple

Widths = list[int]
"""How many of something each shard has, in order."""


@dataclass(frozen=True, eq=False)
class ShardWeight:
    """One shard's rows of a matrix. Back ends gather by themselves for embeddings, logits and experts."""

    whole: Weight
    runs: Sequence[range]  # of the whole's rows
    widths: Widths

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(len, self.runs)), *self.whole.shape[1:])

    @property
    def dtype(self) -> Dtype:
        return self.whole.dtype

    @property
    def identity(self) -> str:
        return f"{self.whole.identity} shard {[(run.start, run.stop) for run in self.runs]}"

    def read(self) -> NDArray[np.uint8]:
        return self.pick(self.whole.read())

    def pick(self, rows: NDArray[Any]) -> NDArray[Any]:
        """This shard's part of anything that has a row for each of the whole's."""
        pieces = [rows[run.start : run.stop] for run in self.runs]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def unsharded(weight: Weight) -> Weight:
    return weight.whole if isinstance(weight, ShardWeight) else weight


def divide(count: int, parts: int, unit: int = 1) -> Widths:
    """Sizes that add up to `count`, in whole units as far as they go. The first is the largest."""
    units = count // unit
    if units < parts and unit > 1:
        return divide(count, parts)
    sizes = [(units // parts + (part < units % parts)) * unit for part in range(parts)]
    sizes[units % parts] += count % unit
    return sizes


class Shard:
    """Shard `index` of `count`. All of a model's shards have the same ops in the same order."""

    def __init__(self, whole: Graph, index: int, count: int) -> None:
        if whole.output is None:
            raise StartupError("--tp-size does not work with a model that gives embeddings or scores.")
        if whole.retain:
            raise StartupError("--tp-size does not work with a model that keeps more than KV in its pages.")
        self.weights: list[ShardWeight] = []
        self.named: dict[str, ShardWeight] = {}  # by `Projection.name`
        self.kv_layers: list[tuple[Widths, int]] = []  # each one's heads, and their size
        self._index, self._count, self._readers = index, count, whole.readers
        self._wanted = self._wanted_widths(whole)
        self._wholes: dict[Op, Op] = {}
        self._parts: dict[Op, tuple[Op, Widths]] = {}
        self._tables: dict[int, ShardWeight] = {}
        for op in whole.ops:
            self._rewrite(op)
        self.graph = Graph(self._whole(whole.final), whole.norm, self._table(whole.output))

    def _wanted_widths(self, graph: Graph) -> dict[Op, Widths]:
        """Attention decides how its inputs are split, and so do the ops that lead to them."""
        wanted: dict[Op, Widths] = {}
        for op in reversed(graph.ops):
            if isinstance(op, Attend):
                wanted.setdefault(op.queries, self._by_heads(op.queries, op.kv))
                for x in op.kv.inputs():
                    wanted.setdefault(x, self._by_heads(x, op.kv))
            elif _can_split(op, wanted.get(op)):
                for x in op.inputs():
                    wanted.setdefault(x, wanted[op])
        return wanted

    def _rewrite(self, op: Op) -> None:
        if op in self._parts:  # the columns of a product that has been split for them
            return
        match op:
            case Embed():
                self._wholes[op] = replace(op, table=self._table(op.table))
            case Linear():
                self._linear(op)
            case Experts():
                experts = [Expert(*map(self._evenly, (one.gate, one.up, one.down))) for one in op.experts]
                self._wholes[op] = replace(op.with_inputs(self._whole), experts=experts)
            case StoreKv():
                self.kv_layers.append((self._kv_heads(op), op.dim))
                self._split(op, self._by_heads(op, op))
            case Attend():
                self._attend(op)
            case _:
                splits = [self._parts[x][1] if x in self._parts else None for x in op.inputs()]
                common = splits[0] if splits and all(each == splits[0] for each in splits) else None
                if (widths := self._wanted.get(op, common)) and _can_split(op, widths):
                    self._split(op, widths)
                else:
                    self._wholes[op] = op.with_inputs(self._whole)

    def _split(self, op: Op, widths: Widths) -> None:
        self._parts[op] = op.with_inputs(lambda x: self._part(x, widths)), widths

    def _attend(self, op: Attend) -> None:
        widths, bias = self._by_heads(op, op.kv), op.distance_bias
        if bias is not None:
            bias = bias[sum(widths[: self._index]) // op.kv.dim :][: widths[self._index] // op.kv.dim]
        kv = cast(StoreKv, self._parts[op.kv][0])
        self._parts[op] = (
            replace(op, queries=self._part(op.queries, widths), kv=kv, distance_bias=bias),
            widths,
        )

    def _linear(self, op: Linear) -> None:
        """If its readers take it apart into columns, each of those sections is split by itself."""
        readers = self._readers[op]
        columns = sorted((one for one in readers if isinstance(one, Columns)), key=lambda one: one.first)
        bounds = [0, *accumulate(one.width for one in columns)]
        is_taken_apart = len(columns) == len(readers) and bounds == [
            *(one.first for one in columns),
            op.width,
        ]
        sections: Sequence[Op] = columns if is_taken_apart else [op]
        splits = [self._wanted.get(section) or self._even_widths(section.width) for section in sections]
        own = Linear(op.name, self._whole(op.x), self._cut(op.parts, splits))
        if not is_taken_apart:
            self._parts[op] = own, splits[0]
            return
        first = 0
        for section, widths in zip(columns, splits, strict=True):
            whole_columns = range(section.first, section.first + section.width)
            self._parts[section] = Columns(own, first, widths[self._index], whole_columns), widths
            first += widths[self._index]

    def _whole(self, x: Op) -> Op:
        if x not in self._wholes:
            self._wholes[x] = Gather(*self._parts[x])
        return self._wholes[x]

    def _part(self, x: Op, widths: Widths) -> Op:
        if x in self._parts and self._parts[x][1] == widths:
            return self._parts[x][0]
        return Columns(self._whole(x), sum(widths[: self._index]), widths[self._index], range(x.width))

    def _kv_heads(self, kv: StoreKv) -> Widths:
        if kv.heads < self._count:
            raise StartupError(f"--tp-size {self._count} is more than the model's {kv.heads} KV heads.")
        return divide(kv.heads, self._count)

    def _by_heads(self, x: Op, kv: StoreKv) -> Widths:
        return [x.width // kv.heads * heads for heads in self._kv_heads(kv)]

    def _even_widths(self, outputs: int) -> Widths:
        if outputs < self._count:
            raise StartupError(f"--tp-size {self._count} is more than a layer's {outputs} outputs.")
        return divide(outputs, self._count, _PANEL)

    def _evenly(self, projection: Projection) -> Projection:
        return self._cut([projection], [self._even_widths(projection.weight.shape[0])])[0]

    def _table(self, weight: Weight) -> ShardWeight:
        """Tied embeddings and output weights stay one object."""
        if id(weight) not in self._tables:
            self._tables[id(weight)] = cast(ShardWeight, self._evenly(Projection(weight)).weight)
        return self._tables[id(weight)]

    def _cut(self, parts: Sequence[Projection], sections: Sequence[Widths]) -> list[Projection]:
        """The parts' outputs, side by side, are the sections, of which each shard has so many in turn."""
        by_shard: list[list[range]] = [[] for _ in range(self._count)]
        end = 0
        for widths in sections:
            for runs, width in zip(by_shard, widths, strict=True):
                runs.append(range(end, end := end + width))
        own, first = [], 0
        for part in parts:
            count = part.weight.shape[0]
            within = [
                [range(max(run.start - first, 0), min(run.stop - first, count)) for run in runs]
                for runs in by_shard
            ]
            widths = [sum(map(len, runs)) for runs in within]
            if not all(widths):
                raise StartupError("--tp-size does not work with this model's joined projections.")
            weight = ShardWeight(part.weight, [run for run in within[self._index] if run], widths)
            self.weights.append(weight)
            if part.name:
                self.named[part.name] = weight
            own.append(Projection(weight, None if part.bias is None else weight.pick(part.bias), part.name))
            first += count
        return own


def _can_split(op: Op, widths: Widths | None) -> bool:
    unit = op.run_width
    return bool(widths and unit and all(width % unit == 0 for width in widths))
