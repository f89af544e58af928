"""Routing for a mixture of experts. A choice is one of a row's experts, numbered row * chosen + rank."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.kernels.product import Groups

_BLOCK = tl.constexpr(1024)


@triton.jit
def _route(
    scores,
    choices,
    shares,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    experts = tl.arange(0, BLOCK)
    score = tl.load(scores + row * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    weights = tl.exp(score - tl.max(score))
    # Even a row of NaNs must choose distinct experts that exist.
    standing = tl.where(experts < EXPERTS, tl.where(weights >= 0, weights, 0.0), -1.0)
    ranks = tl.full((BLOCK,), CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        best = experts == tl.min(tl.where(standing == tl.max(standing), experts, BLOCK))
        ranks = tl.where(best, rank, ranks)
        standing = tl.where(best, -1.0, standing)
    taken = ranks < CHOSEN
    if RENORMALIZE:
        weights = tl.where(taken, weights, 0.0)
    tl.store(choices + row * CHOSEN + ranks, experts, taken)
    tl.store(shares + row * CHOSEN + ranks, weights / tl.sum(weights), taken)


@triton.jit(do_not_specialize=["row_count"])
def _gather_choices(choices, members, counts, row_count, CHOSEN: tl.constexpr):
    expert = tl.program_id(0)
    count = 0
    for first in range(0, row_count * CHOSEN, _BLOCK):
        numbers = first + tl.arange(0, _BLOCK)
        mine = tl.load(choices + numbers, numbers < row_count * CHOSEN, -1) == expert
        tl.store(members + expert * row_count + count + tl.cumsum(mine.to(tl.int32)) - 1, numbers, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _add_choices(total, results, shares, WIDTH: tl.constexpr, CHOSEN: tl.constexpr, ADDS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    live = columns < WIDTH
    x = tl.load(total + row * WIDTH + columns, live) if ADDS else tl.full((_BLOCK,), 0, tl.float32)
    for rank in tl.static_range(CHOSEN):
        choice = row * CHOSEN + rank
        x += tl.load(shares + choice) * tl.load(results + choice * WIDTH + columns, live)
    tl.store(total + row * WIDTH + columns, x, live)


def route(device: Device, scores: Tensor, chosen: int, renormalize: bool) -> tuple[Groups, Tensor]:
    """Each expert's choices, and each choice's share of its row."""
    rows, experts = scores.shape
    choices, shares = device.integers(rows, chosen), device.floats(rows, chosen)
    members, counts = device.integers(experts, rows), device.integers(experts)
    block = triton.next_power_of_2(experts)
    device.launch(_route, (rows,), scores, choices, shares, experts, chosen, renormalize, block, num_warps=1)
    device.launch(_gather_choices, (experts,), choices, members, counts, rows, chosen)
    return Groups(members, counts, -(-rows * chosen // experts), chosen), shares


def add_choices(device: Device, total: Tensor, results: Tensor, shares: Tensor, adds: bool) -> None:
    rows, width = total.shape
    grid = (rows, -(-width // _BLOCK.value))
    device.launch(_add_choices, grid, total, results, shares, width, shares.shape[1], adds)
