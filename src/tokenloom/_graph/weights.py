"""A checkpoint's matrix, and the ways in which its rows may be stored."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

FloatDtype = Literal["f32", "f16", "bf16"]
BlockDtype = Literal[
    "q8_0",
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "mxfp4",
]

FLOAT_BYTES: dict[FloatDtype, int] = {"f32": 4, "f16": 2, "bf16": 2}
BLOCKS: dict[BlockDtype, tuple[int, int]] = {
    "q8_0": (32, 34),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "mxfp4": (32, 17),
}
"""The weights and the bytes in a block of each GGUF type. A row is whole blocks, as GGUF lays them out."""


@dataclass(frozen=True)
class Grouped:
    """Weights that are scale * (code - zero), with unsigned codes and zeros.

    A row is its codes, then each group's scale, then a byte for each group's zero. Neighbouring 4-bit
    codes share a byte, low nibble first.
    """

    bits: Literal[4, 8]
    group: int  # inputs: a multiple of 16, or the whole row. The last group may be short
    scale: FloatDtype
    order: bytes | None = field(default=None, repr=False)  # int32: the input that each code multiplies

    def __str__(self) -> str:
        return f"{self.bits}-bit groups of {self.group}"


@dataclass(frozen=True)
class Fp8:
    """Weights that are scale * value. A row is its E4M3 values, then a float32 scale for each group."""

    group: int  # as in `Grouped`

    def __str__(self) -> str:
        return "fp8"


Dtype = FloatDtype | BlockDtype | Grouped | Fp8


class Weight(Protocol):
    """A checkpoint's matrix, one row for each output, not yet read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Dtype: ...

    @property
    def identity(self) -> str:
        """Differs whenever the values may."""

    def read(self) -> NDArray[np.uint8]:
        """The raw rows. They hold memory only as long as the array lives."""


RowReader = Callable[[NDArray[np.int64]], Floats]
"""Gives the exact values of the rows with these numbers."""


class LazyTable(Protocol):
    """A matrix that is never loaded."""

    shape: tuple[int, int]

    def open(self) -> RowReader: ...


def is_float(dtype: Dtype) -> TypeGuard[FloatDtype]:
    return dtype in FLOAT_BYTES


def row_bytes(dtype: Dtype, width: int) -> int:
    if isinstance(dtype, Grouped):
        return -(-width * dtype.bits // 8) + -(-width // dtype.group) * (FLOAT_BYTES[dtype.scale] + 1)
    if isinstance(dtype, Fp8):
        return width + -(-width // dtype.group) * 4
    if is_float(dtype):
        return width * FLOAT_BYTES[dtype]
    weights, size = BLOCKS[cast(BlockDtype, dtype)]
    return width // weights * size


def join_rows(*fields: NDArray[Any]) -> NDArray[np.uint8]:
    """Raw rows that hold the bytes of each field's row in turn."""
    return np.concatenate([np.ascontiguousarray(each).view(np.uint8) for each in fields], axis=1)


def to_float32(weight: Weight) -> NDArray[np.float32]:
    """The exact values."""
    return rows_to_float32(weight.read(), weight.dtype, weight.shape[-1]).reshape(weight.shape)


def rows_to_float32(rows: NDArray[np.uint8], dtype: Dtype, width: int) -> NDArray[np.float32]:
    if isinstance(dtype, Grouped):
        return _grouped_values(rows, dtype, width)
    if isinstance(dtype, Fp8):
        scales = rows_to_float32(rows[:, width:], "f32", -1)
        return _e4m3_values()[rows[:, :width]] * scales[:, np.arange(width) // dtype.group]
    if dtype == "bf16":
        return (rows.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if is_float(dtype):
        return rows.view(f"<f{FLOAT_BYTES[dtype]}").astype(np.float32)
    import gguf

    values: NDArray[np.float32] = gguf.dequantize(rows, gguf.GGMLQuantizationType[dtype.upper()])
    return values


def _grouped_values(rows: NDArray[np.uint8], dtype: Grouped, width: int) -> NDArray[np.float32]:
    groups, code_bytes = -(-width // dtype.group), -(-width * dtype.bits // 8)
    codes, zeros = rows[:, :code_bytes], rows[:, -groups:]
    scales = rows_to_float32(rows[:, code_bytes:-groups], dtype.scale, groups)
    if dtype.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(rows), -1)[:, :width]
    group_of = np.arange(width) // dtype.group
    values = (codes.astype(np.float32) - zeros[:, group_of]) * scales[:, group_of]
    return values if dtype.order is None else values[:, np.argsort(np.frombuffer(dtype.order, np.int32))]


def _e4m3_values() -> NDArray[np.float32]:
    """By code. Its bits, moved into a float16's, are the value over 256."""
    codes = np.arange(256, dtype=np.uint16)
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * np.float32(256)
    values[[0x7F, 0xFF]] = np.nan
    return values
