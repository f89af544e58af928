"""Where recurrent layers keep their states, and the table that tells their kernels of a step's spans.

A state is one run of floats, in which each layer has its own lines. The run fills the state's pages in turn.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tokenloom._backends.runner import Span
from tokenloom._graph.fusion import Attention, Convolution
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import DeltaRule
from tokenloom._graph.sharding import divide
from tokenloom._protocol.cache_groups import CacheGroups, Group, GroupPages
from tokenloom._protocol.config import PAGE_TOKENS

LINE = 32
"""Floats. Every layer starts on a line, so one compiled kernel serves them all."""

PASS_FIELDS = 4
"""First row, place of the pages that it starts from, place of its stops, and their end."""

NOWHERE = -1
"""In place of pages: a pass starts from zeros, or a stop saves nothing."""

Recurrent = Convolution | DeltaRule


class Pass(NamedTuple):
    """A span's way through a recurrent layer."""

    first_row: int
    length: int
    start: int
    groups: GroupPages


class States(NamedTuple):
    """What the kernels need to find the states of some passes."""

    pages: Tensor  # the pool as floats: by attention layer, then by page
    table: Tensor  # its first entry says how far on the result of `lay_out` lies
    most_passes: int


def state_floats(op: Recurrent, shards: int = 1) -> int:
    """The most that any shard has."""
    if isinstance(op, Convolution):
        return depth_of(op) * op.width
    heads = divide(op.heads, shards)[0] if op.heads >= shards else op.heads
    return heads * op.value_dim * op.key_dim


def depth_of(op: Convolution) -> int:
    """How many inputs the state holds. One tap needs none, but no state is empty."""
    return max(op.taps.shape[1] - 1, 1)


def lines_of(floats: int) -> int:
    return -(-floats // LINE)


def recurrent_ops(graph: Graph) -> list[Recurrent]:
    return [op for op in graph.ops if isinstance(op, Recurrent)]


def groups_of(whole: Graph, shards: int = 1) -> CacheGroups:
    """Of a fused graph. A state has as many pages as the largest would need in the smallest shard's."""
    recurrent = recurrent_ops(whole)
    if not recurrent:
        return CacheGroups()
    heads = [op.heads for op in whole.ops if isinstance(op, Attention)]
    page_floats = sum(divide(each.keys, shards)[-1] * each.dim * PAGE_TOKENS for each in heads)
    floats = LINE * sum(lines_of(state_floats(op, shards)) for op in recurrent)
    layers: list[tuple[Group, int]] = [("full", 4 * each.keys * each.dim * PAGE_TOKENS) for each in heads]
    return CacheGroups(0, 0, -(-floats // page_floats), 4 * sum(map(state_floats, recurrent)), tuple(layers))


def passes_of(spans: Sequence[Span], state_pages: int, page_count: int) -> list[Pass]:
    """Checked here, since a stray address on the device could not be traced to its cause."""
    passes, row = [], 0
    for span in spans:
        if span.groups is None:
            raise ValueError("a span needs its pages in the state group")
        groups, count, last = GroupPages(*span.groups), len(span.tokens), span.start
        for position, _ in groups.snapshots:
            if not last < position <= span.start + count:
                raise ValueError("snapshots must ascend, and lie within their span")
            last = position
        for pages in (groups.state, *(pages for _, pages in groups.snapshots)):
            if len(pages) != state_pages:
                raise ValueError("a state has the wrong number of pages")
            if min(pages) < 0 or max(pages) >= page_count:
                raise IndexError("a page is out of range")
        if count:
            passes.append(Pass(row, count, span.start, groups))
        row += count
    return passes


def lay_out(passes: Sequence[Pass]) -> list[int]:
    """The count, each pass's fields, and then pages and stops. Places count from the list's start.

    A stop is a number of the pass's tokens, and the place of the pages that get the state after so many.
    The last is at the pass's end.
    """
    table = [len(passes)] + [0] * (PASS_FIELDS * len(passes))
    for index, (first_row, count, start, groups) in enumerate(passes):
        own = len(table)
        stops: list[int] = []
        table += groups.state
        for position, pages in groups.snapshots:
            stops += position - start, len(table)
            table += pages
        stops += count, NOWHERE if groups.is_draft else own
        fields = first_row, own if start else NOWHERE, len(table), len(table) + len(stops)
        table[1 + index * PASS_FIELDS : 1 + (index + 1) * PASS_FIELDS] = fields
        table += stops
    return table


class Drafts:
    """The last step's passes that left their states as they were. Layers keep those rows' inputs."""

    def __init__(self, passes: Sequence[Pass] = ()) -> None:
        self.rows: list[int] = []  # of the step, in the order in which they are kept
        self._waiting: dict[int, Pass] = {}  # by first row in the step; their own is among the kept
        for each in passes:
            if each.groups.is_draft:
                self._waiting[each.first_row] = each._replace(first_row=len(self.rows))
                self.rows += range(each.first_row, each.first_row + each.length)

    def accept(self, rows: Sequence[tuple[int, int]]) -> list[Pass]:
        """Plain passes over the kept rows, each only once."""
        waiting, passes = dict(self._waiting), []
        for row, count in rows:
            draft = waiting.pop(row, None)
            if draft is None or not 0 <= count <= draft.length:
                raise IndexError("the rows are not among the last step's drafts")
            if count:
                passes.append(draft._replace(length=count, groups=GroupPages([], draft.groups.state)))
        self._waiting = waiting
        return passes
