"""Sorts a fused graph's layers into cache groups, and sizes the pages that the groups share."""

from bisect import bisect_left
from dataclasses import dataclass

from tokenloom._backends.cpu import _core
from tokenloom._graph.fusion import Attention, Convolution
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import DeltaRule, Op, Select
from tokenloom._protocol.cache_groups import CacheGroups, Group

_LINE = 64  # bytes; a page is whole cache lines
# If every layer has a window, one in so many stays in the full group, whose pages stand for the tokens.
_LAYERS_FOR_A_FULL_ONE = 8
_LONGEST_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class PagePlan:
    page_bytes: int  # without what is retained
    groups: CacheGroups
    windowed: frozenset[Attention]  # the layers that store their KV in the window group
    kv_format: _core.KvFormat

    def group_of(self, layer: Attention) -> Group:
        return "window" if (layer.owner or layer) in self.windowed else "full"


def plan_pages(graph: Graph, kv_format: _core.KvFormat, whole: CacheGroups | None = None) -> PagePlan:
    """A shard takes the groups of the `whole` model, and pages that are as large as it needs for those."""
    stored = [op for op in graph.ops if isinstance(op, Attention) and op.stored and op.heads.causal]
    windows = _windows(graph, stored) if graph.frees_windows else {}
    heads = {op: [_core.head_page_bytes(op.heads.dim, kv_format)] * op.heads.keys for op in stored}
    indexers = [
        _core.Indexer.page_bytes(op.keys.width, op.block) for op in graph.ops if isinstance(op, Select)
    ]
    full_bytes = sum(sum(heads[op]) for op in stored if op not in windows) + sum(indexers)
    block = [size for op in windows for size in heads[op]]
    state = [size for op in graph.ops for size in state_pieces(op)]
    if not block and not state:
        return PagePlan(full_bytes, CacheGroups(), frozenset(), kv_format)

    least = max(full_bytes, *block, *state)
    if whole is None:
        layers: list[tuple[Group, int]] = [
            ("window" if op in windows else "full", sum(heads[op])) for op in stored
        ]
        layers += [("full", size) for size in indexers]
        counts = _core.pages_holding(block, least), _core.pages_holding(state, least)
        groups = CacheGroups(max(windows.values(), default=0), *counts, sum(state), tuple(layers))
        return PagePlan(least, groups, frozenset(windows), kv_format)

    def suffices(size: int) -> bool:
        fits_block = _core.pages_holding(block, size) <= whole.window_pages
        return fits_block and _core.pages_holding(state, size) <= whole.state_pages

    sizes = range(least, max(least, sum(block), sum(state)) + _LINE, _LINE)
    return PagePlan(sizes[bisect_left(sizes, True, key=suffices)], whole, frozenset(windows), kv_format)


def state_pieces(op: Op) -> list[int]:
    """The bytes of each piece of the op's state."""
    match op:
        case Convolution():
            return _core.Convolution.pieces(op.width, op.taps.shape[1])
        case DeltaRule():
            return _core.DeltaRule.pieces(op.heads, op.key_dim, op.value_dim)
    return []


def _windows(graph: Graph, stored: list[Attention]) -> dict[Attention, int]:
    """Of each layer in the window group, the widest through which any layer reads its KV."""
    widest = dict.fromkeys(stored, 0)
    for op in graph.ops:
        if isinstance(op, Attention) and op.heads.causal:
            owner = op.owner or op
            widest[owner] = max(widest[owner], op.heads.window or _LONGEST_WINDOW)
    windows = {op: window for op, window in widest.items() if window < _LONGEST_WINDOW}
    if len(windows) == len(stored):
        for op in stored[::_LAYERS_FOR_A_FULL_ONE]:
            del windows[op]
    return windows
