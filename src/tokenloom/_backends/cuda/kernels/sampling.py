"""Picking a token by the race of native/kernels/sample.h, from the same random bits."""

from collections.abc import Sequence
from math import e, log2

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.runner import Draw

_LOG2_E = tl.constexpr(log2(e))
_DRAW_FIELDS = tl.constexpr(8)
_MOST_PER_PASS = 8192


@triton.jit
def _most_likely(row, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The largest logit and its first token, which is -1 if the row is not a distribution."""
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    places = tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, COUNT, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(row + tokens, tokens < COUNT, -float("inf"))
        x = tl.where(x < float("inf"), x, float("inf"))  # a NaN too
        places = tl.where(x > peaks, tokens, places)
        peaks = tl.maximum(x, peaks)
    peak = tl.max(peaks)
    return peak, tl.where(tl.abs(peak) < float("inf"), tl.min(tl.where(peaks == peak, places, COUNT)), -1)


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _exponential(bits):
    """-log(1 - u), to float32's precision at both ends, for u = (bits + 0.5) / 2**32."""
    u = (bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10
    rest = tl.where(u < 0.5, 1 - u, ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.3283064365386963e-10)
    return tl.where(rest == 1, u, -tl.log(rest) * tl.where(u < 0.5, u / (1 - rest), 1.0))


@triton.jit
def _ranks_above(x, tokens, logit, token):
    return (x > logit) | ((x == logit) & (tokens < token))


@triton.jit(do_not_specialize_on_alignment=["picks"])
def _sample(logits, draws, picks, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    draw = draws + tl.program_id(0) * _DRAW_FIELDS
    row = logits + tl.load(draw).to(tl.int64) * COUNT
    top_k = tl.load(draw + 1)
    key_low = tl.load(draw + 2).to(tl.uint32, bitcast=True)
    key_high = tl.load(draw + 3).to(tl.uint32, bitcast=True)
    sharpness = tl.load(draw + 4).to(tl.float32, bitcast=True)
    top_p = tl.load(draw + 5).to(tl.float32, bitcast=True)
    min_p = tl.load(draw + 6).to(tl.float32, bitcast=True)

    peak, favourite = _most_likely(row, COUNT, BLOCK)
    winner = favourite
    racing = (favourite >= 0) & (top_k != 1)
    # Only what ranks above the last winner runs, since that one was outside top-k or top-p.
    bar = tl.full((), -float("inf"), tl.float32)
    bar_token = tl.full((), 0, tl.int32)
    while racing:
        earliest = tl.full((BLOCK,), float("inf"), tl.float32)
        leaders = tl.full((BLOCK,), 0, tl.int32)
        for first in range(0, COUNT, BLOCK):
            tokens = first + tl.arange(0, BLOCK)
            x = tl.load(row + tokens, tokens < COUNT, -float("inf"))
            weight = tl.exp2((x - peak) * sharpness)
            time = _exponential(_scramble(_scramble(tokens.to(tl.uint32) ^ key_low) + key_high)) / weight
            leads = _ranks_above(x, tokens, bar, bar_token) & (weight >= min_p) & (time < earliest)
            leaders = tl.where(leads, tokens, leaders)
            earliest = tl.where(leads, time, earliest)
        winner = tl.min(tl.where(earliest == tl.min(earliest), leaders, COUNT))
        racing = (winner != favourite) & ((top_k > 0) | (top_p < 1))
        if racing:
            bar = tl.load(row + winner)
            bar_token = winner
            mass = tl.full((BLOCK,), 0, tl.float32)
            mass_above = tl.full((BLOCK,), 0, tl.float32)
            count_above = tl.full((BLOCK,), 0, tl.int32)
            for first in range(0, COUNT, BLOCK):
                tokens = first + tl.arange(0, BLOCK)
                x = tl.load(row + tokens, tokens < COUNT, -float("inf"))
                weight = tl.exp2((x - peak) * sharpness)
                above = _ranks_above(x, tokens, bar, bar_token)
                mass += weight
                mass_above += tl.where(above, weight, 0.0)
                count_above += above.to(tl.int32)
            outside_top_k = (top_k > 0) & (tl.sum(count_above) >= top_k)
            racing = outside_top_k | ((top_p < 1) & (tl.sum(mass_above) >= top_p * tl.sum(mass)))
    tl.store(picks + tl.program_id(0), winner)


@triton.jit
def _log_normalizers(logits, rows, out, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    row = logits + tl.load(rows + tl.program_id(0)).to(tl.int64) * COUNT
    peak, favourite = _most_likely(row, COUNT, BLOCK)
    mass = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, COUNT, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        mass += tl.exp2((tl.load(row + tokens, tokens < COUNT, -float("inf")) - peak) * _LOG2_E)
    tl.store(out + tl.program_id(0), tl.where(favourite < 0, float("nan"), peak + tl.log(tl.sum(mass))))


def sample(device: Device, logits: Tensor, draws: Sequence[Draw], picks: Tensor) -> None:
    table = device.upload(_draw_table(draws))
    device.launch(_sample, (len(draws),), logits, table, picks, **_passes(logits))


def log_normalizers(device: Device, logits: Tensor, rows: list[int]) -> Tensor:
    out, indices = device.floats(len(rows)), device.upload(np.array(rows, np.int32))
    device.launch(_log_normalizers, (len(rows),), logits, indices, out, **_passes(logits))
    return out


def _passes(logits: Tensor) -> dict[str, int]:
    block = min(triton.next_power_of_2(logits.shape[1]), _MOST_PER_PASS)
    return {"COUNT": logits.shape[1], "BLOCK": block, "num_warps": max(block // 256, 1)}


def _draw_table(draws: Sequence[Draw]) -> NDArray[np.int32]:
    rows, temperatures, top_k, top_p, min_p, *counters = zip(*draws, strict=True)
    key = np.zeros(len(draws), np.uint64)
    for counter in counters:
        key = _scramble64(key ^ np.array(counter, np.uint64))
    temperature = np.array(temperatures, np.float64)
    table = np.zeros((len(draws), _DRAW_FIELDS.value), np.int32)
    table[:, 0] = rows
    table[:, 1] = np.where(temperature < 1e-6, 1, top_k)
    table[:, 2:4] = key.view(np.int32).reshape(-1, 2)
    table.view(np.float32)[:, 4:7] = np.transpose([log2(e) / temperature.clip(1e-6, 1e30), top_p, min_p])
    return table


def _scramble64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x + np.uint64(0x9E3779B97F4A7C15)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(31)) * np.uint64(0x94D049BB133111EB)
    x = (x ^ x >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return x ^ x >> np.uint64(32)
