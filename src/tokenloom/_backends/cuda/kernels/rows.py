"""Work on one row at a time: lookups, norms, copies and gates."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.kernels.product import activate
from tokenloom._backends.cuda.weights import PANEL, Gains, Matrix
from tokenloom._graph.ops import Activation

_PANEL = tl.constexpr(PANEL)
_FEED_BLOCK = tl.constexpr(256)
_MULTIPLY_BLOCK = tl.constexpr(1024)


@triton.jit
def _look_up(
    indices,
    panels,
    out,
    scale,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(indices + row).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    start = panels + index // _PANEL * (PADDED * _PANEL) + index % _PANEL * _PANEL
    x = tl.load(start + columns // _PANEL * (_PANEL * _PANEL) + columns % _PANEL, live).to(tl.float32) * scale
    if ADDS:
        x += tl.load(out + row * WIDTH + columns, live)
    tl.store(out + row * WIDTH + columns, x, live)


@triton.jit(do_not_specialize_on_alignment=["sources"])
def _copy_rows(
    x,
    out,
    sources,
    targets,
    gains,
    bias,
    epsilon,
    WIDTH: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    CENTERED: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    source = tl.program_id(0)
    target = tl.program_id(0)
    if sources is not None:
        source = tl.load(sources + source)
    if targets is not None:
        target = tl.load(targets + target)
        if target < 0:
            return
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    row = tl.load(x + source.to(tl.int64) * SOURCE_STRIDE + columns, live, 0.0).to(tl.float32)
    if gains is not None:
        if CENTERED:
            row = tl.where(live, row - tl.sum(row) / WIDTH, 0.0)
        row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * tl.load(gains + columns, live, 0.0)
    if bias is not None:
        row += tl.load(bias + columns, live, 0.0)
    places = out + target.to(tl.int64) * STRIDE + columns
    if ADDS:
        row += tl.load(places, live, 0.0)
    tl.store(places, row.to(out.dtype.element_ty), live)


@triton.jit
def _multiply(
    x,
    factors,
    out,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADDS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _MULTIPLY_BLOCK + tl.arange(0, _MULTIPLY_BLOCK)
    live = columns < WIDTH
    result = tl.load(factors + row * FACTOR_STRIDE + columns // RUN, live, 0.0).to(tl.float32)
    result = activate(result, ACTIVATION)
    if x is not None:
        result *= tl.load(x + row * WIDTH + columns, live, 0.0).to(tl.float32)
    if ADDS:
        result += tl.load(out + row * WIDTH + columns, live, 0.0)
    tl.store(out + row * WIDTH + columns, result, live)


@triton.jit
def _clear(out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + columns, 0.0, columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _feed(tokens, picks, count):
    rows = tl.program_id(0) * _FEED_BLOCK + tl.arange(0, _FEED_BLOCK)
    token = tl.load(tokens + rows, rows < count, 0)
    # A failed pick is -1. Its request is about to end, and meanwhile any token will do.
    tl.store(tokens + rows, tl.maximum(tl.load(picks + (-1 - token), token < 0, 0), 0), token < 0)


def look_up(
    device: Device, indices: Tensor, table: Matrix, out: Tensor, scale: float = 1.0, adds: bool = False
) -> None:
    rows, width = out.shape
    arguments = (indices, table.panels, out, float(scale), width, table.padded_inputs, adds)
    device.launch(_look_up, (rows,), *arguments, **_row_block(width))


def copy_rows(
    device: Device,
    x: Tensor,
    out: Tensor,
    norm: Gains | None = None,
    adds: bool = False,
    sources: Tensor | None = None,
    targets: Tensor | None = None,
) -> None:
    """`x` and `out` may be some of a wider tensor's columns. A negative target is skipped."""
    device.launch(
        _copy_rows,
        (x.shape[0] if sources is None else sources.shape[0],),
        x,
        out,
        sources,
        targets,
        norm and norm.weight,
        norm and norm.bias,
        norm.epsilon if norm else 0.0,
        WIDTH=x.shape[1],
        SOURCE_STRIDE=x.stride(0),
        STRIDE=out.stride(0),
        CENTERED=bool(norm and norm.centered),
        ADDS=adds,
        **_row_block(x.shape[1]),
    )


def multiply_rows(
    device: Device, x: Tensor | None, factors: Tensor, out: Tensor, activation: Activation | None, adds: bool
) -> None:
    """Each activated factor multiplies an equal run of `x`, or of ones."""
    rows, width = out.shape
    constants = (width, width // factors.shape[1], factors.stride(0), activation or "none", adds)
    device.launch(_multiply, (rows, -(-width // _MULTIPLY_BLOCK.value)), x, factors, out, *constants)


def clear_rows(device: Device, out: Tensor) -> None:
    rows, width = out.shape
    device.launch(_clear, (rows,), out, width, **_row_block(width))


def feed(device: Device, tokens: Tensor, picks: Tensor) -> None:
    """Replace each token `~i` by `picks[i]`."""
    count = tokens.shape[0]
    device.launch(_feed, (-(-count // _FEED_BLOCK.value),), tokens, picks, count)


def _row_block(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}
