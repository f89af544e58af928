"""Matrix products, with bias, adapters, activation and the residual add in the epilogue.

Weights are the tensor cores' first operand and rows the second, so a step of one row runs the same
instruction as a step of thousands. Every output is one chain of sums over the inputs, in their order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.weights import GATE_RUN, PANEL, Matrix
from tokenloom._graph.ops import Activation

_PANEL = tl.constexpr(PANEL)
_GATE_RUN = tl.constexpr(GATE_RUN)
_BAND = tl.constexpr(8)  # row tiles that pass over the weights together, so that both stay in L2


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int  # panels in one stage of the pipeline
    warps: int
    stages: int


# Each keeps about 100 KB of loads in flight on sm_80, the shared memory of the smallest cards. The first
# is bound by memory and the last by the tensor cores.
TILES = (Tile(16, 64, 2, 4, 5), Tile(64, 64, 1, 4, 6), Tile(128, 128, 1, 8, 4), Tile(256, 128, 1, 8, 3))
_ENOUGH_PROGRAMS = 120  # nearly one for each of an H100's 132 multiprocessors


class Groups(NamedTuple):
    """Which output rows each of a stack of matrices computes."""

    members: Tensor  # a list for each group
    counts: Tensor
    typical: int  # count, which chooses the tile
    fan: int = 1  # output row r reads input row r // fan


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "tanh":
        x = 2 / (1 + tl.exp(-2 * x)) - 1
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    else:
        tl.static_assert(ACTIVATION == "none", "this activation has no kernel")
    return x


@triton.jit(do_not_specialize=["capacity"])
def _product(
    x,
    panels,
    out,
    bias,
    deltas,
    members,
    counts,
    capacity,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    FAN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    band_size = _BAND * (PADDED_OUTPUTS // OUTPUTS)
    band_start = tl.program_id(0) // band_size * _BAND
    band_height = tl.minimum((capacity + ROWS - 1) // ROWS - band_start, _BAND)
    place = tl.program_id(0) % band_size
    first_row = (band_start + place % band_height) * ROWS
    tile = place // band_height
    group = tl.program_id(1).to(tl.int64)

    rows = first_row + tl.arange(0, ROWS)
    if members is None:
        live = rows < capacity
    else:
        count = tl.load(counts + group)
        if first_row >= count:
            return
        live = rows < count
        rows = tl.load(members + group * capacity + rows, live, 0)
    rows = rows.to(tl.int64)

    outputs = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    inputs = tl.arange(0, _PANEL)
    strips = (group * (PADDED_OUTPUTS // _PANEL) + outputs // _PANEL) * (PADDED_INPUTS * _PANEL)
    weights = panels + (strips + outputs % _PANEL * _PANEL)[:, None] + inputs[None, :]
    values = x + (rows // FAN * INPUTS)[:, None] + inputs[None, :]
    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    for stage in range(0, PADDED_INPUTS, DEPTH * _PANEL):
        for step in tl.static_range(DEPTH):
            first = stage + step * _PANEL
            wanted = live[:, None]
            if INPUTS != PADDED_INPUTS:
                wanted = wanted & (first + inputs < INPUTS)[None, :]
            block = tl.load(values + first, wanted, 0.0)
            total = tl.dot(tl.load(weights + first * _PANEL), tl.trans(block), total)

    if bias is not None:
        total += tl.load(bias + group * PADDED_OUTPUTS + outputs)[:, None]
    if deltas is not None:
        total += tl.load(deltas + rows[None, :] * PADDED_OUTPUTS + outputs[:, None], live[None, :], 0.0)
    if GATED:
        runs = tl.reshape(total, (OUTPUTS // 2 // _GATE_RUN, 2, _GATE_RUN, ROWS))
        gate, up = tl.split(tl.permute(runs, (0, 2, 3, 1)))
        result = tl.reshape(activate(gate, ACTIVATION) * up, (OUTPUTS // 2, ROWS))
        columns = tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    else:
        result = activate(total, ACTIVATION)
        columns = outputs
    targets = out + rows[None, :] * WIDTH + columns[:, None]
    stored = live[None, :] & (columns < WIDTH)[:, None]
    if ADDS:
        result += tl.load(targets, stored, 0.0)
    tl.store(targets, result.to(out.dtype.element_ty), stored)


def choose_tile(rows: int, outputs: int) -> Tile:
    """The largest that is over half full and leaves work for the whole GPU."""
    if rows <= TILES[0].rows:
        return TILES[0]
    for tile in TILES[:1:-1]:
        if 2 * rows > tile.rows and -(-rows // tile.rows) * (outputs // tile.outputs) >= _ENOUGH_PROGRAMS:
            return tile
    return TILES[1]


def product(
    device: Device,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    activation: Activation | None = None,
    adds: bool = False,
    deltas: Tensor | None = None,
    groups: Groups | None = None,
    tile: Tile | None = None,
) -> None:
    """`x` is bfloat16. `deltas` are added before the activation, and lie as the padded outputs do."""
    capacity = groups.members.shape[1] if groups else x.shape[0]
    tile = tile or choose_tile(groups.typical if groups else capacity, matrix.padded_outputs)
    device.launch(
        _product,
        (-(-capacity // tile.rows) * (matrix.padded_outputs // tile.outputs), matrix.group_count),
        x,
        matrix.panels,
        out,
        matrix.bias,
        deltas,
        groups.members if groups else None,
        groups.counts if groups else None,
        capacity,
        INPUTS=x.shape[1],
        WIDTH=out.shape[1],
        PADDED_INPUTS=matrix.padded_inputs,
        PADDED_OUTPUTS=matrix.padded_outputs,
        FAN=groups.fan if groups else 1,
        ACTIVATION=activation or "none",
        GATED=matrix.gated,
        ADDS=adds,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
