"""Turns a checkpoint's matrices into the core's, quantizing them when asked.

Rounding error in a product grows with |x| * |w|. Dividing an input channel by a factor and multiplying
its weights by the same leaves the product alone, and the error is least when the factor is
sqrt(input size / weight size). Input sizes are estimated from the weights that produce them, so no
calibration text is needed. Only correctly rounded operations are used: every machine packs the same bits.

A matrix that comes quantized is never rounded again: `quantization` and `bfloat16` apply only to floats.
"""

import itertools
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.weight_cache import WeightCache
from tokenloom._graph.sharding import ShardWeight, unsharded
from tokenloom._graph.weights import (
    Dtype,
    FloatDtype,
    Floats,
    Fp8,
    Grouped,
    Weight,
    is_float,
    row_bytes,
    to_float32,
)
from tokenloom._protocol.config import Quantization
from tokenloom._protocol.errors import StartupError, log_warning

NUMERICS = "cpu-1"
"""Names the arithmetic. It changes with any change to the bits, and cached weights go stale with it."""

_EXACT_FORMATS = {"f32": _core.Format.f32, "f16": _core.Format.f16, "bf16": _core.Format.bf12}
_BITS_PER_WEIGHT = {"f32": 32, "f16": 16, "bf16": 12.5, "int8": 8.1, "int4": 4.35}


@dataclass(frozen=True)
class Packed:
    matrix: _core.Matrix
    input_gains: Floats  # undo the gains that the columns were packed under
    output_sizes: Floats  # an estimate, up to a common factor; all ones unless quantized; not sharded


def packed_bytes(weight: Weight, quantization: Quantization | None, bfloat16: bool) -> int:
    if not is_float(weight.dtype):
        return copied_bytes(weight)
    outputs, width = weight.shape
    return int(outputs * width * _BITS_PER_WEIGHT[quantization or ("bf16" if bfloat16 else weight.dtype)] / 8)


def packed_format(weight: Weight, quantization: Quantization | None, bfloat16: bool) -> _core.Format:
    if not is_float(weight.dtype):
        return _native_coding(weight.dtype)[0]
    return (
        _core.Format[quantization] if quantization else _EXACT_FORMATS["bf16" if bfloat16 else weight.dtype]
    )


def copied_bytes(weight: Weight) -> int:
    outputs, width = weight.shape
    return outputs * row_bytes(weight.dtype, width)


class Packer:
    def __init__(self, device: _core.Device, cache: WeightCache, bfloat16: bool) -> None:
        self.device = device
        self.bytes_taken = 0
        self._cache = cache
        self._bfloat16 = bfloat16
        self._has_warned = False

    def copy(self, table: Weight) -> _core.Table | _core.Matrix:
        if not is_float(table.dtype):
            return self._pack_coded([table], gated=False)
        self.bytes_taken += copied_bytes(table)
        rows = table.read()
        return _core.Table(self.device, rows, _core.Dtype[table.dtype], _unmapping(rows))

    def widen(self, weight: Weight) -> Packed:
        """Pack for float32 arithmetic, whatever the checkpoint holds.

        Weights that once were 16 bits are usually float16 values over a power of two. Kept so, they give the
        same bits for half the reading.
        """
        values = _read_as(weight, "f32").view(np.float32)
        exponent = 15 - int(np.clip(np.frexp(np.abs(values).max())[1], -8, 15))
        with np.errstate(over="ignore"):
            scaled = np.ldexp(values, exponent)
            halves = scaled.astype(np.float16)
        if not np.array_equal(halves, scaled):
            return _unscaled(self._pack_floats([weight], _core.Format.f32, gated=False), [weight])
        packed = _unscaled(self._allocate([weight], _core.Format.f16, gated=False), [weight])
        packed.matrix.pack([halves.view(np.uint8)], _core.Dtype.f16, packed.input_gains)
        return replace(packed, input_gains=np.ldexp(packed.input_gains, -exponent))

    def pack(
        self,
        parts: Sequence[Weight],
        quantization: Quantization | None,
        input_sizes: Floats,
        gated: bool = False,
    ) -> Packed:
        """The parts, one below the other. Each keeps its own dtype, unless all are floats to be quantized."""
        coded = [part.dtype for part in parts if not is_float(part.dtype)]
        if quantization and not coded:
            return self._quantize(parts, quantization, input_sizes, gated)
        if coded and (quantization or self._bfloat16) and not self._has_warned:
            self._has_warned = True
            option = "--quantization" if quantization else "--dtype"
            log_warning("%s applies only to float matrices; those in %s stay as they are.", option, coded[0])
        runs = [list(run) for _, run in itertools.groupby(parts, lambda part: part.dtype)]
        sections = [self._keep(run, gated and len(runs) == 1) for run in runs]
        return _unscaled(sections[0] if len(runs) == 1 else _core.Matrix(sections, gated), parts)

    def _quantize(
        self, parts: Sequence[Weight], quantization: Quantization, input_sizes: Floats, gated: bool
    ) -> Packed:
        packed = _unscaled(self._allocate(parts, _core.Format[quantization], gated), parts)
        matrix, gains, output_sizes = packed.matrix, packed.input_gains, packed.output_sizes
        dtype = _common_floats(parts)
        key = repr([NUMERICS, quantization, gated, [part.identity for part in parts]]).encode()
        key += input_sizes.tobytes()
        entry = (gains, output_sizes, matrix.bytes)
        if not self._cache.read(key, entry):
            rows = [_read_as(unsharded(part), dtype) for part in parts]  # every shard finds the whole's gains
            energies, shares = zip(
                *(self.device.measure(part, _core.Dtype[dtype], input_sizes) for part in rows), strict=True
            )
            output_sizes[:] = np.sqrt(np.concatenate(energies))
            weight_sizes = np.sqrt(sum(shares[1:], shares[0]))
            gains[:] = np.sqrt(_relative(input_sizes) / _relative(weight_sizes)) * _scattered_signs(
                len(gains)
            )
            own = [
                part.pick(whole) if isinstance(part, ShardWeight) else whole
                for part, whole in zip(parts, rows, strict=True)
            ]
            matrix.pack(own, _core.Dtype[dtype], gains)
            self._cache.write(key, entry)
        return Packed(matrix, np.reciprocal(gains), output_sizes)

    def _keep(self, parts: Sequence[Weight], gated: bool) -> _core.Matrix:
        """Parts of one dtype, with the values that they have."""
        if is_float(dtype := parts[0].dtype):
            return self._pack_floats(parts, _EXACT_FORMATS["bf16" if self._bfloat16 else dtype], gated)
        return self._pack_coded(parts, gated)

    def _pack_floats(self, parts: Sequence[Weight], format: _core.Format, gated: bool) -> _core.Matrix:
        matrix, dtype = self._allocate(parts, format, gated), _common_floats(parts)
        rows = [_read_as(part, dtype) for part in parts]
        matrix.pack(rows, _core.Dtype[dtype], np.ones(matrix.width, np.float32))
        return matrix

    def _pack_coded(self, parts: Sequence[Weight], gated: bool) -> _core.Matrix:
        dtype, width = parts[0].dtype, parts[0].shape[1]
        outputs = sum(part.shape[0] for part in parts)
        names = " or ".join(getattr(unsharded(part), "name", part.identity) for part in parts)
        format, group, scale, order = _native_coding(dtype)
        try:
            matrix = _core.Matrix(self.device, format, outputs, width, gated, group, scale, order)
        except ValueError as error:
            raise StartupError(f"Tensor {names} cannot be loaded as {dtype}: {error}.") from None
        self.bytes_taken += matrix.stored_bytes
        # No file holds grouped rows as they are, and rearranging or widening them is slow.
        is_cached = isinstance(dtype, Grouped)
        key = repr([NUMERICS, dtype, gated, [part.identity for part in parts]]).encode() + order.tobytes()
        if is_cached:
            if self._cache.read(key, [matrix.bytes]):
                return matrix
            matrix.bytes.fill(0)  # packing skips the padding, which a damaged entry may have filled
        rows = [part.read() for part in parts]
        if not matrix.pack_coded(rows, _unmapping(rows[0]) if len(rows) == 1 else None):
            raise StartupError(f"Tensor {names} is damaged: it has a scale or a value that is not finite.")
        if is_cached:
            self._cache.write(key, [matrix.bytes])
        return matrix

    def _allocate(self, parts: Sequence[Weight], format: _core.Format, gated: bool) -> _core.Matrix:
        outputs, width = sum(part.shape[0] for part in parts), parts[0].shape[1]
        matrix = _core.Matrix(self.device, format, outputs, width, gated)
        self.bytes_taken += matrix.stored_bytes
        return matrix


def _unscaled(matrix: _core.Matrix, parts: Sequence[Weight]) -> Packed:
    all_outputs = sum(unsharded(part).shape[0] for part in parts)
    return Packed(matrix, np.ones(matrix.width, np.float32), np.ones(all_outputs, np.float32))


def _unmapping(rows: NDArray[np.uint8]) -> Callable[[int], None] | None:
    """If the rows map a file: drops so many of them from memory, so that a table is never held twice."""
    owner: object = rows
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, memoryview) and owner.readonly and isinstance(mapping := owner.obj, mmap.mmap)):
        return None

    def drop(count: int) -> None:
        end = rows[count:].ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        mapping.madvise(mmap.MADV_DONTNEED, 0, end - end % mmap.PAGESIZE)

    return drop


def _native_coding(dtype: Dtype) -> tuple[_core.Format, int, _core.Dtype, NDArray[np.int32]]:
    """The format, the inputs in a group, the type of their scale, and their order."""
    if isinstance(dtype, Grouped):
        order = np.frombuffer(dtype.order or b"", np.int32)
        return _core.Format[f"grouped{dtype.bits}"], dtype.group, _core.Dtype[dtype.scale], order
    group = dtype.group if isinstance(dtype, Fp8) else 0
    return _core.Format[str(dtype)], group, _core.Dtype.f32, np.zeros(0, np.int32)


def _common_floats(parts: Sequence[Weight]) -> FloatDtype:
    dtype = parts[0].dtype
    return dtype if is_float(dtype) and all(part.dtype == dtype for part in parts) else "f32"


def _read_as(weight: Weight, dtype: FloatDtype) -> NDArray[np.uint8]:
    """`dtype` is the weight's own, or float32."""
    return weight.read() if weight.dtype == dtype else np.ascontiguousarray(to_float32(weight)).view(np.uint8)


def _relative(sizes: Floats) -> Floats:
    """Sizes against their median, bounded so that a dead or wild channel cannot take over."""
    typical = np.sort(sizes)[len(sizes) // 2]
    if not 0 < typical < np.inf:
        return np.ones_like(sizes)
    bounded: Floats = np.clip(np.nan_to_num(sizes / typical), 2**-6, 2**10)
    return bounded


def _scattered_signs(count: int) -> Floats:
    """Fixed pseudo-random signs, without which the rotation would gather a row's mean into one spike."""
    bits = np.arange(1, count + 1, dtype=np.uint32)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ bits >> 15) * np.uint32(multiplier)
    return np.where(bits >> 31, np.float32(-1), np.float32(1))
