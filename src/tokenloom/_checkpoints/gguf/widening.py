"""The rarer types, which have no kernels of their own, as groups of integers that hold the same values.

Each of their weights is a small integer times a scale that a group shares. The gguf package gives the
values, and dividing by the scales gives the integers back exactly.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.gguf.header import TensorType
from tokenloom._graph.weights import Grouped, join_rows, row_bytes

Bytes = NDArray[np.uint8]
_Numbers = NDArray[Any]

_STEP_WEIGHTS = 1 << 20  # so that temporaries stay small


def _half(blocks: Bytes, at: int = 0) -> _Numbers:
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def _fields(words: _Numbers, bits: int, count: int) -> _Numbers:
    """The lowest `count` fields of each word, side by side."""
    shifts = np.arange(count, dtype=np.uint8) * bits
    fields: _Numbers = (words[..., None] >> shifts & (1 << bits) - 1).reshape(len(words), -1)
    return fields


def _odd(blocks: Bytes, fields: _Numbers, unit: float) -> _Numbers:
    scales: _Numbers = _half(blocks) * (2 * fields + 1) * unit
    return scales


def _iq1_m(blocks: Bytes) -> _Numbers:
    """The block's scale is spread over the top bits of four words."""
    words = blocks[:, -8:].view("<u2")
    half = (words >> 12 << np.array([0, 4, 8, 12], np.uint16)).sum(1, np.uint16, keepdims=True)
    return _odd(half.view(np.uint8), _fields(words, 3, 4), 1 / 8)


def _nvfp4(blocks: Bytes) -> _Numbers:
    """Half of each unsigned E4M3 scale, since the values step by halves."""
    scales: _Numbers = ((blocks[:, :4].astype(np.uint16) & 0x7F) << 7).view(np.float16).astype(
        np.float32
    ) * 128
    return scales


class _Form(NamedTuple):
    bits: Literal[4, 8]
    group: int
    scales: Callable[[Bytes], _Numbers]  # of each block's groups
    codes: Callable[[Bytes], _Numbers] | None = None  # for the types that the gguf package lacks


_FORMS = {
    "IQ3_S": _Form(8, 32, lambda b: _odd(b, _fields(b[:, -4:], 4, 2), 1)),
    "IQ3_XXS": _Form(8, 32, lambda b: _odd(b, b[:, 69::4] >> 4, 1 / 4)),
    "IQ2_S": _Form(8, 16, lambda b: _odd(b, _fields(b[:, -8:], 4, 2), 1 / 8)),
    "IQ2_XS": _Form(8, 16, lambda b: _odd(b, _fields(b[:, -8:], 4, 2), 1 / 8)),
    "IQ2_XXS": _Form(8, 32, lambda b: _odd(b, b[:, 9::8] >> 4, 1 / 8)),
    "IQ1_S": _Form(8, 32, lambda b: _odd(b, b[:, 35::2] >> 4 & 7, 1 / 8)),
    "IQ1_M": _Form(8, 16, _iq1_m),
    "NVFP4": _Form(8, 16, _nvfp4),
    "TQ1_0": _Form(4, 256, lambda b: _half(b, 52)),
    "TQ2_0": _Form(4, 256, lambda b: _half(b, 64)),
    "Q1_0": _Form(4, 128, _half, lambda b: _fields(b[:, 2:], 1, 8).astype(np.int8) * 2 - 1),
    "Q2_0": _Form(4, 64, _half, lambda b: _fields(b[:, 2:], 2, 4).astype(np.int8) - 1),
}


def wider_dtype(kind: TensorType) -> Grouped | None:
    """None for a type that is served as it is."""
    form = _FORMS.get(kind.name)
    return form and Grouped(form.bits, form.group, "f32")


def widen(rows: Bytes, kind: TensorType, factor: float = 1.0) -> Bytes:
    """`factor` multiplies every scale."""
    form, width = _FORMS[kind.name], rows.shape[1] // kind.size * kind.weights
    wide = np.empty((len(rows), row_bytes(Grouped(form.bits, form.group, "f32"), width)), np.uint8)
    step, zero = max(_STEP_WEIGHTS // width, 1), 1 << form.bits - 1
    for first in range(0, len(rows), step):
        count = len(rows[first : first + step])
        blocks = rows[first : first + step].reshape(-1, kind.size)
        with np.errstate(all="ignore"):  # a scale that is not finite is refused when it is packed
            scales = form.scales(blocks).astype(np.float32).reshape(count, -1)
            signed = form.codes(blocks) if form.codes else _codes(blocks, kind, scales)
            codes: _Numbers = (signed.astype(np.int16) + zero).astype(np.uint8).reshape(count, width)
            scales *= np.float32(factor)
        if form.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        wide[first : first + step] = join_rows(codes, scales, np.full(scales.shape, zero, np.uint8))
    return wide


def _codes(blocks: Bytes, kind: TensorType, scales: _Numbers) -> _Numbers:
    import gguf

    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind.name]).reshape(scales.size, -1)
    codes: _Numbers = np.rint(values / np.where(scales == 0, np.float32(1), scales).reshape(-1, 1))
    return codes
