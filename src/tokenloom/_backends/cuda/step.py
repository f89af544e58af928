"""Lays a step's spans out as one array of integers, which goes to the device in one copy.

The array is a header, the per-row columns, the attention tasks, the spans' pages and the passes of recurrent
layers. Only the row count decides where a kernel's arguments point, so a recorded step can be replayed on
another of as many rows.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tokenloom._backends.cuda.states import Drafts, Pass, lay_out
from tokenloom._backends.runner import Span
from tokenloom._graph.fusion import Heads
from tokenloom._protocol.config import PAGE_TOKENS

PIECE_KEYS = 256
"""Keys are cut at multiples of this. It is part of the numerics."""

TASK_FIELDS = 8
"""First row, tokens, first position, place of the pages, first key, end key, first partial, pieces."""

MOST_PARTIALS = 2048
"""Bounds the memory for pieces that run apart. Spans past it fold their own, to the same bits."""

_HEADER = 4  # keeps every column on 16 bytes
_COLUMNS = 8
_MOST_PROGRAMS = 65535  # CUDA's limit on a grid's second dimension
_SPARE_PROGRAMS = 64  # of a recorded step, for its pieces; each program takes every n-th task

Integers = NDArray[np.int64]


def tile_rows(heads: Heads) -> int:
    """64 is the height of Hopper's matrix instruction, so decoding runs the same code as prompts."""
    return max(64, 1 << (heads.queries // heads.keys - 1).bit_length())


class StepLayout:
    """On the host. Rows past the spans' are padding, which reads token 0 and writes no KV or state."""

    def __init__(
        self, spans: Sequence[Span], row_count: int, heads: Heads | None, passes: Sequence[Pass] = ()
    ) -> None:
        lengths = np.array([len(span.tokens) for span in spans], np.int64)
        starts = np.array([span.start for span in spans], np.int64)
        owners, offsets = _spread(lengths)
        self.row_count = row_count
        columns = np.zeros((_COLUMNS, _aligned(row_count)), np.int32)
        self.tokens, self.positions, slots, self.segments, first_partials, partial_counts = columns[
            :6, : len(owners)
        ]
        self.tokens[:] = list(chain.from_iterable(span.tokens for span in spans))
        self.positions[:] = starts[owners] + offsets
        if any(span.second_segment is not None for span in spans):
            bounds = [np.inf if span.second_segment is None else span.second_segment for span in spans]
            self.segments[:] = self.positions >= np.array(bounds)[owners]
        columns[2] = columns[6:] = -1
        self.pass_count, self.drafts = len(passes), Drafts(passes)
        if passes:
            columns[6, : len(owners)] = np.repeat(np.arange(len(passes)), [each.length for each in passes])
            columns[7, self.drafts.rows] = np.arange(len(self.drafts.rows))

        tasks = np.zeros((0, TASK_FIELDS), np.int64)
        self.pages = np.zeros(0, np.int64)
        self.partial_count = 0
        if heads is not None:
            ends = starts + lengths
            page_counts = -(-ends // PAGE_TOKENS)
            self.pages = _pages(spans, page_counts) if heads.causal else np.arange(page_counts.sum())
            first_pages = _starts(page_counts)
            row_pages = self.pages[first_pages[owners] + self.positions // PAGE_TOKENS]
            slots[:] = row_pages * PAGE_TOKENS + self.positions % PAGE_TOKENS

            tile_tokens = tile_rows(heads) // (heads.queries // heads.keys)
            pieces = _pieces_apart(lengths, ends, tile_tokens)
            partials = _starts(pieces * lengths)
            first_partials[:] = partials[owners] + offsets * pieces[owners]
            partial_counts[:] = pieces[owners]
            self.partial_count = int(pieces @ lengths)
            tasks = _tasks(starts, lengths, first_pages, pieces, partials, tile_tokens, heads.causal)
        self.task_count = len(tasks)
        to_passes = _HEADER - 1 + columns.size + tasks.size + len(self.pages)
        header = [self.task_count, to_passes] + [0] * (_HEADER - 2)
        parts: list[ArrayLike] = [header, columns.ravel(), tasks.ravel(), self.pages, lay_out(passes)]
        self.array = np.concatenate(parts, dtype=np.int32)


class StepTable:
    """On the device: views of a buffer that starts with a layout's array."""

    def __init__(self, buffer: Tensor, layout: StepLayout, is_recorded: bool) -> None:
        self.row_count = rows = layout.row_count
        end = _HEADER + _COLUMNS * _aligned(rows)
        columns = buffer[_HEADER:end].view(_COLUMNS, -1)[:, :rows]
        self.tokens, self.positions, self.slots, self.segments = columns[:4]
        self.first_partials, self.partial_counts = columns[4:6]
        self.owners, self.kept_rows = columns[6:]  # each row's pass, and its place among the drafted; or -1
        self.passes, self.most_passes = buffer[1:], rows if is_recorded else layout.pass_count
        self.task_count, self.tasks = buffer, buffer[end:]
        self.program_count = min(rows + _SPARE_PROGRAMS if is_recorded else layout.task_count, _MOST_PROGRAMS)
        self.partial_count = MOST_PARTIALS if is_recorded else layout.partial_count


def _pages(spans: Sequence[Span], counts: Integers) -> Integers:
    lists = (span.pages[:count] for span, count in zip(spans, counts.tolist(), strict=True))
    return np.fromiter(chain.from_iterable(lists), np.int64, int(counts.sum()))


def _pieces_apart(lengths: Integers, ends: Integers, tile_tokens: int) -> Integers:
    """For each span, how many pieces get programs of their own: all or none, the longest spans first."""
    pieces = np.where((lengths <= tile_tokens) & (ends > PIECE_KEYS), -(-ends // PIECE_KEYS), 0)
    order = np.argsort(-pieces, kind="stable")
    pieces[order[np.cumsum((pieces * lengths)[order]) > MOST_PARTIALS]] = 0
    return pieces


def _tasks(
    starts: Integers,
    lengths: Integers,
    first_pages: Integers,
    pieces: Integers,
    partials: Integers,
    tile_tokens: int,
    causal: bool,
) -> Integers:
    """One for each piece of a span whose pieces run apart, and one for each tile of any other."""
    span, index = _spread(np.where(pieces > 0, pieces, -(-lengths // tile_tokens)))
    apart = pieces[span] > 0
    offset = np.where(apart, 0, index * tile_tokens)
    count = np.minimum(lengths[span] - offset, tile_tokens)
    position = starts[span] + offset
    end_key = position + count if causal else lengths[span]
    first_key = np.where(apart, index * PIECE_KEYS, 0)
    end_key = np.where(apart, np.minimum(end_key, first_key + PIECE_KEYS), end_key)
    row = _starts(lengths)[span] + offset
    pages = len(span) * TASK_FIELDS + first_pages[span]
    partial = np.where(apart, partials[span] + index, -1)
    tasks = np.stack([row, count, position, pages, first_key, end_key, partial, pieces[span]], axis=1)
    return tasks[np.argsort(first_key - end_key, kind="stable")]  # the longest start first


def _spread(counts: Integers) -> tuple[Integers, Integers]:
    """For `counts[i]` items of each i: the i, and the item's number within it."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - _starts(counts)[owners]


def _starts(counts: Integers) -> Integers:
    return np.cumsum(counts) - counts


def _aligned(rows: int) -> int:
    return -(-rows // _HEADER) * _HEADER
