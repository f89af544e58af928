"""Ragged attention over KV pages.

Keys are cut into pieces at fixed positions, and the pieces' sums are folded together in order. One program
may do that for all of a query's pieces, as in a prompt, or each piece may have its own and `_merge` fold
them, so that one long stream fills the GPU. The arithmetic is the same, and keys that a query cannot see
leave its sums exactly as they were.
"""

from math import e, log2

import triton
import triton.language as tl
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.step import PIECE_KEYS, TASK_FIELDS, StepTable, tile_rows
from tokenloom._graph.fusion import Heads
from tokenloom._protocol.config import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_TASK_FIELDS = tl.constexpr(TASK_FIELDS)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that two of them can be subtracted


@triton.jit
def _fold(peak, mass, total, piece_peak, piece_mass, piece_total):
    top = tl.maximum(peak, piece_peak)
    old = tl.exp2(peak - top)
    new = tl.exp2(piece_peak - top)
    return top, mass * old + piece_mass * new, total * old[:, None] + piece_total * new[:, None]


@triton.jit
def _attend(
    queries,
    kv,
    out,
    partials,
    statistics,
    task_count,
    tasks,
    scale,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    PIECE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # A tile's rows are a few tokens, each with all the query heads that share this key head.
    key_head = tl.program_id(0)
    tokens = tl.arange(0, TILE) // (QUERIES // KEYS)
    heads = key_head * (QUERIES // KEYS) + tl.arange(0, TILE) % (QUERIES // KEYS)
    dims = tl.arange(0, BLOCK)[None, :]
    for index in range(tl.program_id(1), tl.load(task_count), tl.num_programs(1)):
        task = tasks + index * _TASK_FIELDS
        live = tokens < tl.load(task + 1)
        position = tl.load(task + 2)
        pages = tasks + tl.load(task + 3)
        first_key = tl.load(task + 4)
        end_key = tl.load(task + 5)
        if WINDOW is not None:
            first_key = tl.maximum(first_key, tl.maximum(position - WINDOW + 1, 0) // STEP * STEP)
        places = ((tl.load(task) + tokens).to(tl.int64) * QUERIES + heads)[:, None] * DIM + dims
        stored = live[:, None] & (dims < DIM)
        query = tl.load(queries + places, stored, 0.0)

        peak = tl.full((TILE,), _NO_PEAK, tl.float32)
        mass = tl.full((TILE,), 0, tl.float32)
        total = tl.full((TILE, BLOCK), 0, tl.float32)
        piece_peak, piece_mass, piece_total = peak, mass, total
        for first in range(first_key, end_key, STEP):
            if first % PIECE == 0:
                peak, mass, total = _fold(peak, mass, total, piece_peak, piece_mass, piece_total)
                # With no peak, the piece's sums count for nothing. Zeroing them would stall the tensor cores.
                piece_peak = tl.full((TILE,), _NO_PEAK, tl.float32)
            keys = first + tl.arange(0, STEP)
            written = keys < end_key  # the rest of a page may hold anything, even NaN
            page = tl.load(pages + keys // _PAGE, written, 0).to(tl.int64)
            source = kv + (((page * (2 * KEYS) + key_head) * _PAGE + keys % _PAGE) * DIM)[:, None] + dims
            wanted = written[:, None] & (dims < DIM)
            scores = tl.dot(query, tl.trans(tl.load(source, wanted, 0.0))) * scale
            seen = written[None, :]
            if CAUSAL:
                seen = seen & (keys[None, :] <= (position + tokens)[:, None])
            if WINDOW is not None:
                seen = seen & (keys[None, :] > (position + tokens - WINDOW)[:, None])
            scores = tl.where(seen, scores, -float("inf"))

            top = tl.maximum(piece_peak, tl.max(scores, 1))
            decay = tl.exp2(piece_peak - top)
            weights = tl.exp2(scores - top[:, None])
            values = tl.load(source + KEYS * _PAGE * DIM, wanted, 0.0)
            piece_peak = top
            piece_mass = piece_mass * decay + tl.sum(weights, 1)
            piece_total = tl.dot(weights.to(tl.bfloat16), values, piece_total * decay[:, None])
        peak, mass, total = _fold(peak, mass, total, piece_peak, piece_mass, piece_total)

        partial = tl.load(task + 6)
        if partial < 0:
            tl.store(out + places, (total / mass[:, None]).to(out.dtype.element_ty), stored)
        else:
            entries = (partial + tokens * tl.load(task + 7)) * QUERIES + heads
            tl.store(partials + entries[:, None] * DIM + dims, total, stored)
            tl.store(statistics + 2 * entries, peak, live)
            tl.store(statistics + 2 * entries + 1, mass, live)


@triton.jit
def _merge(
    out,
    partials,
    statistics,
    first_partials,
    partial_counts,
    QUERIES: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    count = tl.load(partial_counts + row)
    if count == 0:
        return
    first = tl.load(first_partials + row)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    dims = tl.arange(0, BLOCK)[None, :]
    live = heads < QUERIES
    stored = live[:, None] & (dims < DIM)
    peak = tl.full((HEADS,), _NO_PEAK, tl.float32)
    mass = tl.full((HEADS,), 0, tl.float32)
    total = tl.full((HEADS, BLOCK), 0, tl.float32)
    for partial in tl.range(first, first + count, num_stages=4):
        entries = partial * QUERIES + heads
        piece_peak = tl.load(statistics + 2 * entries, live, 0.0)
        piece_mass = tl.load(statistics + 2 * entries + 1, live, 1.0)
        piece_total = tl.load(partials + entries[:, None] * DIM + dims, stored, 0.0)
        peak, mass, total = _fold(peak, mass, total, piece_peak, piece_mass, piece_total)
    places = (row.to(tl.int64) * QUERIES + heads)[:, None] * DIM + dims
    tl.store(out + places, (total / mass[:, None]).to(out.dtype.element_ty), stored)


def attend(device: Device, table: StepTable, heads: Heads, queries: Tensor, kv: Tensor, out: Tensor) -> None:
    block = max(triton.next_power_of_2(heads.dim), 16)
    entries = max(table.partial_count, 1) * heads.queries
    partials, statistics = device.floats(entries, heads.dim), device.floats(entries, 2)
    shape = {"QUERIES": heads.queries, "DIM": heads.dim, "BLOCK": block}
    device.launch(
        _attend,
        (heads.keys, table.program_count),
        queries,
        kv,
        out,
        partials,
        statistics,
        table.task_count,
        table.tasks,
        (heads.dim**-0.5 if heads.scale is None else heads.scale) * log2(e),
        KEYS=heads.keys,
        CAUSAL=heads.causal,
        WINDOW=heads.window if heads.causal else None,
        PIECE=PIECE_KEYS,
        TILE=tile_rows(heads),
        # Two sets of sums must fit in the registers, and two programs in a multiprocessor's shared memory.
        STEP=64 if block <= 128 else 32,
        num_warps=4 if block <= 128 else 8,
        # Finding a key's page takes half of the stages, so with 3 no keys would load while others multiply.
        num_stages=5 if block <= 128 else 3,
        **shape,
    )
    if table.partial_count:
        per_program = 4
        grid = (out.shape[0], -(-heads.queries // per_program))
        arguments = (out, partials, statistics, table.first_partials, table.partial_counts)
        device.launch(_merge, grid, *arguments, HEADS=per_program, **shape)
