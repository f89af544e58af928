"""Finds the tensors that make up a quantized matrix, checks them, and joins them into rows when read."""

import functools
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.quantized import codes
from tokenloom._checkpoints.quantized.codes import Bytes, Words
from tokenloom._checkpoints.tensor import Tensor, mapped
from tokenloom._graph.weights import Dtype, FloatDtype, Fp8, Grouped, join_rows, rows_to_float32
from tokenloom._protocol.errors import StartupError, log_warning
from tokenloom._protocol.quantization_config import Coding, Scheme

_FLOATS: dict[str, FloatDtype] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_EXPONENTS = ("U8", "F8_E8M0")
_ARRAY_TYPES = {"I32": "<u4", "F32": "<u4", "F16": "<u2", "BF16": "<u2", "I64": "<i8"}  # the rest are bytes


@dataclass(frozen=True)
class Field:
    """A tensor of any type, as a file holds it."""

    name: str
    type: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    size: int
    identity: str

    def bits(self) -> NDArray[Any]:
        """Floats too come as unsigned integers."""
        return (
            mapped(self.path, self.offset, self.size)
            .view(_ARRAY_TYPES.get(self.type, "u1"))
            .reshape(self.shape)
        )

    def __getitem__(self, index: int) -> "Field":
        size, identity = self.size // self.shape[0], f"{self.identity} [{index}]"
        offset = self.offset + index * size
        return replace(self, shape=self.shape[1:], size=size, identity=identity, offset=offset)


@dataclass(frozen=True)
class _Joined(Tensor):
    """A matrix, or several that are stacked along the first axis. Its place is that of its codes."""

    name: str
    fields: tuple[Field, ...]
    join: Callable[..., Bytes]  # takes the fields

    def read(self) -> Bytes:
        if len(self.shape) > 2:
            return np.stack([self[index].read().ravel() for index in range(self.shape[0])])
        return self.join(*self.fields)

    def __getitem__(self, index: int) -> Self:
        return replace(super().__getitem__(index), fields=tuple(field[index] for field in self.fields))


class Matrices:
    """The quantized matrices of a checkpoint, by the names that they would have as floats."""

    def __init__(self, scheme: Scheme, names: Collection[str], field: Callable[[str], Field]) -> None:
        self.scheme, self._names, self._field = scheme, names, field
        if scheme.also_quantizes:
            _warn_once(" and ".join(scheme.also_quantizes))
        for name in names if scheme.layout == "awq" else ():
            if name.endswith(".scales") and name.removesuffix("scales") + "qweight" not in names:
                raise StartupError(f"AWQ's scaled activation, {name}, is not supported.")

    def __contains__(self, name: str) -> bool:
        return self._codes_name(name) is not None

    def has_any(self) -> bool:
        return any(name.endswith((".qweight", "_packed", "_blocks")) or name in self for name in self._names)

    def is_transposed(self, name: str) -> bool:
        """Whether a matrix that has a row for each input as floats is still stored so."""
        if name in self and self.scheme.layout == "rows":
            raise StartupError(
                f"Tensor {name} has a row for each input, so only GPTQ or AWQ may quantize it."
            )
        return name not in self

    def matrix(self, name: str, shape: tuple[int, ...]) -> Tensor:
        stored = self._codes_name(name)
        if stored is None or len(shape) < 2:
            raise StartupError(f"Tensor {name} is quantized, which only a matrix may be.")
        if self.scheme.layout != "rows":
            return self._by_input(name, shape)
        field = self._field(stored)
        kind = {"U8": "mxfp4", "F8_E4M3": "fp8"}.get(field.type, "int")
        declared = [coding.kind for coding in self.scheme.codings]
        if not declared:
            raise StartupError(
                f"Tensor {stored} is quantized, but the quantization_config covers no weights."
            )
        readers = {"int": self._by_output, "fp8": self._fp8, "mxfp4": self._mxfp4}
        return readers[kind if kind in declared else declared[0]](name, shape, field)

    def _codes_name(self, name: str) -> str | None:
        if self.scheme.layout != "rows":
            return self._first(name.removesuffix("weight"), "qweight")
        packed = self._first(name, "_packed", "_blocks") or self._first(
            name.removesuffix(".weight"), "_blocks"
        )
        if packed or name not in self._names:
            return packed
        is_plain = self._field(name).type in _FLOATS and not self._first(name, "_scale", "_scale_inv")
        return None if is_plain else name

    def _first(self, name: str, *endings: str) -> str | None:
        return next((name + ending for ending in endings if name + ending in self._names), None)

    def _by_input(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """GPTQ and AWQ, whose tensors have a column for each output."""
        module, layout, (outputs, width) = name.removesuffix("weight"), self.scheme.layout, shape[-2:]
        stored, zeros, scales = (self._field(module + part) for part in ("qweight", "qzeros", "scales"))

        def packed(coding: Coding) -> tuple[int, int]:
            return (width, outputs // 8) if layout == "awq" else (_words(width, coding.bits), outputs)

        def scaled(coding: Coding) -> tuple[int, int]:
            return _scale_shape(coding, shape)[::-1]

        if len(shape) > 2 or (layout == "awq" and outputs % 8):
            raise StartupError(f"Tensor {name} has shape {shape} by config.json, which {layout} cannot hold.")
        coding = self._coding("int", shape, (stored, packed), (scales, scaled))
        _check(stored, ["I32"])
        _check(scales, _FLOATS)
        _check(zeros, ["I32"], (scales.shape[0], _words(outputs, coding.bits)))
        dtype, indices = self._grouped(coding, width, scales, module + "g_idx")

        def join(stored: Field, zeros: Field, scales: Field, *_: Field) -> Bytes:
            places, zero_words = np.arange(outputs), zeros.bits()
            if layout == "awq":
                rows, places = codes.awq_rows(stored.bits()), places // 8 * 8 + codes.AWQ_PLACES[places % 8]
            else:
                rows = _rows_of(stored.bits(), coding.bits, _order(dtype), width)
            if layout == "gptq":
                # Each zero is stored less one. GPTQModel subtracts from whole words, so a 0 has borrowed.
                zero_words = zero_words + np.uint32(0xFFFFFFFF // ((1 << coding.bits) - 1))
            zero_codes = codes.codes_at(zero_words.T, coding.bits, places).astype(np.uint8)
            return join_rows(rows, scales.bits().T, zero_codes)

        return self._joined(name, shape, dtype, coding, (stored, zeros, scales, *indices), join)

    def _by_output(self, name: str, shape: tuple[int, ...], stored: Field) -> Tensor:
        """compressed-tensors' integers. They are signed, and raised by half their range when packed."""
        (*stack, outputs, width), scales, is_packed = shape, self._field(name + "_scale"), stored.name != name

        def packed(coding: Coding) -> tuple[int, ...]:
            return (*stack, outputs, _words(width, coding.bits) if is_packed else width)

        coding = self._coding(
            "int", shape, (stored, packed), (scales, lambda coding: _scales_as(scales, coding, shape))
        )
        bits, grid = coding.bits if is_packed else 8, _scale_shape(coding, shape)
        _check(stored, ["I32" if is_packed else "I8"])
        _check(scales, _FLOATS)
        zeros = []
        if coding.has_zeros or name + "_zero_point" in self._names:
            zeros = [self._field(name + "_zero_point")]
            packed_zeros = (*stack, _words(grid[0], bits), grid[1])
            _check(zeros[0], ["I32", "I8"], packed_zeros if zeros[0].type == "I32" else scales.shape)
        dtype, indices = self._grouped(coding._replace(bits=bits), width, scales, name + "_g_idx")

        def join(stored: Field, scales: Field, *rest: Field) -> Bytes:
            rows, places, middle = stored.bits(), _order(dtype), 1 << bits - 1
            if not is_packed:
                rows = (rows if places is None else rows[:, places]) ^ np.uint8(middle)
            elif places is not None or bits < 4:
                rows = _rows_of(codes.transposed(rows), bits, places, width)
            else:
                rows = rows.view(np.uint8)[:, : -(-width * bits // 8)]
            if not zeros:
                zero_codes = np.full(grid, middle, np.uint8)
            elif rest[0].type == "I32":
                zero_codes = codes.codes_at(rest[0].bits(), bits, np.arange(grid[0])).astype(np.uint8)
            else:
                zero_codes = rest[0].bits().ravel() + np.uint8(middle)
                if zero_codes.max() >= 2 * middle:
                    raise StartupError(
                        f"Tensor {rest[0].name} is damaged: a zero needs more than {bits} bits."
                    )
            return join_rows(rows, *(_by_row(each, coding, shape) for each in (scales.bits(), zero_codes)))

        if stack and indices:
            raise StartupError(f"Tensor {indices[0].name} reorders stacked matrices, which is not supported.")
        return self._joined(name, shape, dtype, coding, (stored, scales, *zeros, *indices), join)

    def _fp8(self, name: str, shape: tuple[int, ...], stored: Field) -> Tensor:
        whole = re.sub(r"shard_\d+\.(?=weight$)", "", name)  # the shards of a table share its scale
        own = self._first(name, "_scale_inv", "_scale")  # either multiplies
        scales = self._field(own or whole + "_scale")
        coding = self._coding("fp8", shape, (scales, lambda coding: _scales_as(scales, coding, shape)))
        _check(stored, ["F8_E4M3"], shape)
        _check(scales, [*_FLOATS, *_EXPONENTS])

        def join(stored: Field, scales: Field) -> Bytes:
            raw = scales.bits().reshape(1, -1)
            if scales.type in _EXPONENTS:  # the highest means NaN, and becomes infinite
                values = np.maximum(raw.astype(np.uint32) << 23, 1 << 22).view(np.float32)
            else:
                values = rows_to_float32(raw.view(np.uint8), _FLOATS[scales.type], raw.size)
            return join_rows(stored.bits(), _by_row(values, coding, shape))

        return self._joined(name, shape, Fp8(min(coding.group, shape[-1])), coding, (stored, scales), join)

    def _mxfp4(self, name: str, shape: tuple[int, ...], stored: Field) -> Tensor:
        *rows, width = shape
        in_blocks = stored.name.endswith("_blocks")
        scales = self._field(stored.name.removesuffix("blocks") + "scales" if in_blocks else name + "_scale")
        if width % 32:
            raise StartupError(f"Tensor {name} has {width} inputs by config.json, which MXFP4 cannot hold.")
        coding = self._coding("mxfp4", shape, (scales, lambda coding: (*rows, width // 32)))
        _check(stored, ["U8"], (*rows, width // 32, 16) if in_blocks else (*rows, width // 2))
        _check(scales, _EXPONENTS)

        def join(stored: Field, scales: Field) -> Bytes:
            return codes.mxfp4_rows(stored.bits(), scales.bits())

        return self._joined(name, shape, "mxfp4", coding, (stored, scales), join)

    def _joined(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: Dtype,
        coding: Coding,
        fields: tuple[Field, ...],
        join: Callable[..., Bytes],
    ) -> Tensor:
        identity = " ".join([self.scheme.layout, str(coding), *(field.identity for field in fields)])
        first = fields[0]
        return _Joined(first.path, first.offset, first.size, shape, dtype, identity, name, fields, join)

    def _coding(
        self, kind: str, shape: tuple[int, ...], *fields: tuple[Field, Callable[[Coding], tuple[int, ...]]]
    ) -> Coding:
        """The one declared coding under which each field has the shape that its function gives."""
        outputs, width = shape[-2:]
        fitting = [coding for coding in self.scheme.codings if coding.kind == kind]
        for field, implied in fields:
            if not (left := [coding for coding in fitting if implied(coding) == field.shape]):
                raise _misshapen(field, implied(fitting[0]))
            fitting = left
        if len({(min(each.outputs, outputs), min(each.group, width)) for each in fitting}) > 1:
            raise StartupError(f"Tensor {field.name} fits {' and '.join(map(str, fitting))} alike.")
        return min(fitting, key=lambda coding: coding.has_zeros)

    def _grouped(
        self, coding: Coding, width: int, scales: Field, indices_name: str
    ) -> tuple[Grouped, list[Field]]:
        """Also returns the tensor that gives each input's group, if that changes their order."""
        dtype = Grouped(8 if coding.bits == 8 else 4, min(coding.group, width), _FLOATS[scales.type])
        if indices_name not in self._names:
            return dtype, []
        indices = self._field(indices_name)
        _check(indices, ["I32", "I64"], (width,))
        found = indices.bits().view("<i4" if indices.type == "I32" else "<i8")
        in_order = np.arange(width) // dtype.group
        if np.array_equal(found, in_order) or (found == -1).all():  # the latter stands for no order
            return dtype, []
        order = np.argsort(found, kind="stable")
        if not np.array_equal(found[order], in_order):
            raise StartupError(
                f"Tensor {indices_name} is damaged: it must put {dtype.group} inputs in each "
                f"of the groups from 0 to {in_order[-1]}."
            )
        return replace(dtype, order=order.astype(np.int32).tobytes()), [indices]


def _order(dtype: Grouped) -> NDArray[np.int32] | None:
    return None if dtype.order is None else np.frombuffer(dtype.order, np.int32)


def _rows_of(words: Words, bits: int, order: NDArray[np.int32] | None, width: int) -> Bytes:
    """From a column of words for each output. Two bits are held in four."""
    held = max(bits, 4)
    if order is not None or held != bits:
        words = codes.repacked(words, bits, np.arange(width) if order is None else order, held)
    return codes.transposed(words).view(np.uint8)[:, : -(-width * held // 8)]


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _scale_shape(coding: Coding, shape: tuple[int, ...]) -> tuple[int, int]:
    return -(-shape[-2] // coding.outputs), -(-shape[-1] // coding.group)


def _scales_as(scales: Field, coding: Coding, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that they should have. Tools may leave out last axes of length one."""
    full = (*shape[:-2], *_scale_shape(coding, shape))
    kept = max(len(scales.shape), len(shape) - 2)
    return full[:kept] if math.prod(full[kept:]) == 1 else full


def _by_row(values: NDArray[Any], coding: Coding, shape: tuple[int, ...]) -> NDArray[Any]:
    """Repeats what several outputs share."""
    grid = values.reshape(_scale_shape(coding, shape))
    return grid if coding.outputs == 1 else grid[np.arange(shape[-2]) // coding.outputs]


def _check(field: Field, types: Collection[str], shape: tuple[int, ...] | None = None) -> None:
    if field.type not in types:
        raise StartupError(f"Tensor {field.name} is {field.type!r}, but should be {' or '.join(types)}.")
    if shape is not None and field.shape != shape:
        raise _misshapen(field, shape)
    if field.size != math.prod(field.shape) * np.dtype(_ARRAY_TYPES.get(field.type, "u1")).itemsize:
        raise StartupError(f"Tensor {field.name} is damaged: its size does not fit its shape.")


def _misshapen(field: Field, implied: tuple[int, ...]) -> StartupError:
    return StartupError(f"Tensor {field.name} has shape {field.shape}, but config.json implies {implied}.")


@functools.cache
def _warn_once(what: str) -> None:
    log_warning(
        "The checkpoint also quantizes its %s. Its weights are served exactly, and the rest as in any model.",
        what,
    )
