"""Tensor parallelism, as a pass that turns a model's graph into one shard's.

Every matrix is split by outputs, attention by KV heads, and a delta rule by value heads. A value stays
split for as long as its readers can work on a part, and is gathered for the first that cannot. No sum is
ever split, so the bits are those of the whole model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Attend,
    Columns,
    Convolve,
    DeltaRule,
    Embed,
    Expert,
    Experts,
    Gather,
    Linear,
    Lookup,
    Op,
    Projection,
    Select,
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
        self.weights: list[ShardWeight] = []
        self.named: dict[str, ShardWeight] = {}  # by `Projection.name`
        self.kv_layers: list[tuple[Widths, int]] = []  # each one's heads, and their size
        self.recurrent_layers: list[Widths | None] = []  # each one's heads; None if all shards run it whole
        self._index, self._count, self._readers = index, count, whole.readers
        self._wanted = self._wanted_widths(whole)
        self._wholes: dict[Op, Op] = {}
        self._parts: dict[Op, tuple[Op, Widths]] = {}
        self._tables: dict[int, ShardWeight] = {}
        for op in whole.ops:
            self._rewrite(op)
        final, retain = self._whole(whole.final), whole.retain and self._whole(whole.retain)
        self.graph = replace(whole, final=final, retain=retain, output=self._table(whole.output))

    def _wanted_widths(self, graph: Graph) -> dict[Op, Widths]:
        """Ops with heads decide how their inputs are split, and so do the ops that lead to them."""
        wanted: dict[Op, Widths] = {}
        for op in reversed(graph.ops):
            if isinstance(op, Attend):
                wanted.setdefault(op.queries, self._by_heads(op.queries, op.kv))
                for x in op.kv.inputs():
                    wanted.setdefault(x, self._by_heads(x, op.kv))
            elif isinstance(op, DeltaRule) and (heads := self._value_heads(op)):
                for x in (op.decay, op.write):
                    wanted.setdefault(x, heads)
            elif _can_split(op, wanted.get(op)):
                for x in op.inputs():
                    wanted.setdefault(x, wanted[op])
        return wanted

    def _rewrite(self, op: Op) -> None:
        if op in self._parts or op in self._wholes:  # the columns of a product that has been split for them
            return
        match op:
            case Embed() | Lookup(by="token"):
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
            case DeltaRule() if heads := self._value_heads(op):
                self.recurrent_layers.append(heads)
                self._delta_rule(op, heads)
            case DeltaRule() | Convolve():
                self.recurrent_layers.append(None)
                self._wholes[op] = op.with_inputs(self._whole)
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
        widths = self._by_heads(op, op.kv)
        heads = self._own([width // op.kv.dim for width in widths])
        bias, sinks = (None if each is None else each[heads] for each in (op.distance_bias, op.sinks))
        queries, kv = self._part(op.queries, widths), cast(StoreKv, self._parts[op.kv][0])
        selection = op.selection and cast(Select, self._whole(op.selection))
        own = replace(op, queries=queries, kv=kv, distance_bias=bias, sinks=sinks, selection=selection)
        self._parts[op] = own, widths

    def _delta_rule(self, op: DeltaRule, heads: Widths) -> None:
        """Queries and keys stay whole, as they are after a convolution."""
        own, widths = self._own(heads), [count * op.value_dim for count in heads]
        part = replace(
            op,
            values=self._part(op.values, widths),
            queries=self._whole(op.queries),
            keys=self._whole(op.keys),
            decay=self._part(op.decay, heads),
            write=self._part(op.write, heads),
            rates=op.rates[own],
            decay_bias=op.decay_bias[own],
            own_key_heads=op.key_heads[own],
        )
        self._parts[op] = part, widths

    def _linear(self, op: Linear) -> None:
        """If its readers take it apart into columns, each of those sections is split by itself.

        Every shard has the whole of a section that is too narrow to split.
        """
        readers = self._readers[op]
        columns = sorted((one for one in readers if isinstance(one, Columns)), key=lambda one: one.first)
        bounds = [0, *accumulate(one.width for one in columns)]
        is_taken_apart = len(columns) == len(readers) and bounds == [
            *(one.first for one in columns),
            op.width,
        ]
        sections: Sequence[Op] = columns if is_taken_apart else [op]
        splits = [self._section_widths(section) for section in sections]
        runs = self._runs([section.width for section in sections], splits)
        if not _leaves_each_shard_rows(op.parts, runs):
            splits = [None] * len(sections)
            runs = self._runs([section.width for section in sections], splits)
        own, first = Linear(op.name, self._whole(op.x), self._cut(op.parts, runs)), 0
        for section, widths in zip(sections, splits, strict=True):
            part: Op = own
            if isinstance(section, Columns):
                whole_columns = range(section.first, section.first + section.width)
                part = Columns(own, first, widths[self._index] if widths else section.width, whole_columns)
            if widths:
                self._parts[section] = part, widths
            else:
                self._wholes[section] = part
            first += part.width

    def _section_widths(self, section: Op) -> Widths | None:
        if section.width < self._count:
            return None
        return self._wanted.get(section) or self._even_widths(section.width)

    def _own(self, widths: Widths) -> slice:
        return slice(sum(widths[: self._index]), sum(widths[: self._index + 1]))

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

    def _value_heads(self, op: DeltaRule) -> Widths | None:
        return divide(op.heads, self._count) if op.heads >= self._count else None

    def _by_heads(self, x: Op, kv: StoreKv) -> Widths:
        return [x.width // kv.heads * heads for heads in self._kv_heads(kv)]

    def _even_widths(self, outputs: int) -> Widths:
        if outputs < self._count:
            raise StartupError(f"--tp-size {self._count} is more than a layer's {outputs} outputs.")
        return divide(outputs, self._count, _PANEL)

    def _evenly(self, projection: Projection) -> Projection:
        outputs = projection.weight.shape[0]
        return self._cut([projection], self._runs([outputs], [self._even_widths(outputs)]))[0]

    def _table(self, weight: Weight) -> ShardWeight:
        """Tied embeddings and output weights stay one object."""
        if id(weight) not in self._tables:
            self._tables[id(weight)] = cast(ShardWeight, self._evenly(Projection(weight)).weight)
        return self._tables[id(weight)]

    def _runs(self, sections: Sequence[int], splits: Sequence[Widths | None]) -> list[list[range]]:
        """Each shard's outputs, of sections that lie side by side. One with no split goes to all."""
        by_shard: list[list[range]] = [[] for _ in range(self._count)]
        for first, size, widths in zip(accumulate(sections, initial=0), sections, splits, strict=False):
            bounds = list(pairwise(accumulate(widths, initial=first))) if widths else None
            for shard, runs in enumerate(by_shard):
                runs.append(range(*bounds[shard]) if bounds else range(first, first + size))
        return by_shard

    def _cut(self, parts: Sequence[Projection], by_shard: list[list[range]]) -> list[Projection]:
        own = []
        for part, within in zip(parts, _runs_within(parts, by_shard), strict=True):
            widths = [sum(map(len, runs)) for runs in within]
            weight = ShardWeight(part.weight, within[self._index], widths)
            self.weights.append(weight)
            if part.name:
                self.named[part.name] = weight
            own.append(Projection(weight, None if part.bias is None else weight.pick(part.bias), part.name))
        return own


def _runs_within(parts: Sequence[Projection], by_shard: list[list[range]]) -> Iterator[list[list[range]]]:
    """For each part and each shard, the runs of the part's own rows."""
    for first, end in pairwise(accumulate((part.weight.shape[0] for part in parts), initial=0)):
        clipped = (
            (range(max(run.start, first) - first, min(run.stop, end) - first) for run in runs)
            for runs in by_shard
        )
        yield [list(filter(None, runs)) for runs in clipped]


def _leaves_each_shard_rows(parts: Sequence[Projection], by_shard: list[list[range]]) -> bool:
    return all(map(all, _runs_within(parts, by_shard)))


def _can_split(op: Op, widths: Widths | None) -> bool:
    unit = op.run_width
    return bool(widths and unit and all(width % unit == 0 for width in widths))
