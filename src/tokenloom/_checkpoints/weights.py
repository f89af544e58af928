"""Matrices that a checkpoint holds in another arrangement. Each is a `Weight`, and nothing is read early."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from tokenloom._graph.ops import Projection
from tokenloom._graph.weights import Dtype, Floats, Weight

_PART = re.compile(r"\[(\d+):(\d+)(?::(\d+))?\]$")  # the first run of outputs, and how far apart runs are


@dataclass(frozen=True)
class _Derived:
    shape: tuple[int, ...]
    dtype: Dtype
    identity: str
    _reader: Callable[[], NDArray[np.uint8]]

    def read(self) -> NDArray[np.uint8]:
        return self._reader()


def rows(weight: Weight, first: int, count: int) -> Weight:
    end = first + count
    identity = f"{weight.identity} [{first}:{end}]"
    return _Derived((count, *weight.shape[1:]), weight.dtype, identity, lambda: weight.read()[first:end])


def reordered(weight: Weight, order: NDArray[np.intp]) -> Weight:
    identity = f"{weight.identity} reordered {crc32(order.tobytes())}"
    return _Derived(weight.shape, weight.dtype, identity, lambda: weight.read()[order])


def transposed(weight: Weight) -> Weight:
    def read() -> NDArray[np.uint8]:
        values = weight.read().view("<u4" if weight.dtype == "f32" else "<u2")
        return np.ascontiguousarray(values.T).view(np.uint8)

    return _Derived(weight.shape[::-1], weight.dtype, f"{weight.identity} transposed", read)


def as_floats(raw: NDArray[np.uint8], dtype: Dtype) -> Floats:
    if dtype == "bf16":
        return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return raw.view("<f2" if dtype == "f16" else "<f4").astype(np.float32)


def outputs_of(fused: Projection, first: int, count: int) -> Projection:
    """Some of a projection's outputs. Their name says which, so that an adapter of the whole finds them."""
    end = first + count
    bias = None if fused.bias is None else fused.bias[first:end]
    return Projection(rows(fused.weight, first, count), bias, f"{fused.name}[{first}:{end}]")


def alternating(fused: Projection, run: int) -> tuple[Projection, Projection]:
    """Two projections whose outputs take turns in `fused`, `run` at a time."""
    weight, count = fused.weight, fused.weight.shape[0] // 2

    def part(first: int) -> Projection:
        cut = f"[{first}:{first + run}:{2 * run}]"
        outputs = places_in_whole(cut, count)
        own = _Derived(
            (count, *weight.shape[1:]),
            weight.dtype,
            f"{weight.identity} {cut}",
            lambda: weight.read()[outputs],
        )
        return Projection(
            own, None if fused.bias is None else fused.bias[outputs], fused.name and fused.name + cut
        )

    return part(0), part(run)


def whole_of(name: str) -> str:
    """The projection that a name from `outputs_of` or `alternating` is part of."""
    return _PART.sub("", name)


def places_in_whole(name: str, count: int) -> NDArray[np.intp]:
    """Which of that projection's outputs the part's `count` are."""
    if not (part := _PART.search(name)):
        return np.arange(count)
    first, end, period = (int(number or 0) for number in part.groups())
    runs, within = np.divmod(np.arange(count), end - first)
    places: NDArray[np.intp] = first + runs * period + within
    return places
