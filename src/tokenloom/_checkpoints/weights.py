"""Matrices that a checkpoint holds in another arrangement. Each is a `Weight`, and nothing is read early."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenloom._graph.ops import Projection
from tokenloom._graph.weights import Dtype, Floats, Weight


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


def whole_of(name: str) -> tuple[str, int]:
    """The projection that a name from `outputs_of` is part of, and the part's first output."""
    part = re.fullmatch(r"(.*)\[(\d+):\d+\]", name)
    return (part[1], int(part[2])) if part else (name, 0)
