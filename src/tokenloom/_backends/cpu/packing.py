"""Turns a checkpoint's matrices into the core's, quantizing them when asked.

Rounding error in a product grows with |x| * |w|. Dividing an input channel by a factor and multiplying
its weights by the same leaves the product alone, and the error is least when the factor is
sqrt(input size / weight size). Input sizes are estimated from the weights that produce them, so no
calibration text is needed. Only correctly rounded operations are used: every machine packs the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.weight_cache import WeightCache
from tokenloom._backends.runner import Floats
from tokenloom._backends.shard import Shard, unsharded
from tokenloom._graph.weights import Weight
from tokenloom._protocol.config import Quantization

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
    outputs, width = weight.shape
    return int(outputs * width * _BITS_PER_WEIGHT[quantization or ("bf16" if bfloat16 else weight.dtype)] / 8)


def copied_bytes(weight: Weight) -> int:
    outputs, width = weight.shape
    return outputs * width * (4 if weight.dtype == "f32" else 2)


class Packer:
    def __init__(self, device: _core.Device, cache: WeightCache, bfloat16: bool) -> None:
        self.device = device
        self.bytes_taken = 0
        self._cache = cache
        self._bfloat16 = bfloat16

    def copy(self, table: Weight) -> _core.Table:
        self.bytes_taken += copied_bytes(table)
        return _core.Table(self.device, table.read(), _core.Dtype[table.dtype])

    def widen(self, weight: Weight) -> Packed:
        """Pack as float32, whatever the checkpoint holds."""
        return self._pack_plain([weight], _core.Format.f32, gated=False)

    def pack(
        self,
        parts: Sequence[Weight],
        quantization: Quantization | None,
        input_sizes: Floats,
        gated: bool = False,
    ) -> Packed:
        if not quantization:
            return self._pack_plain(
                parts, _EXACT_FORMATS["bf16" if self._bfloat16 else parts[0].dtype], gated
            )

        packed = self._allocate(parts, _core.Format[quantization], gated)
        matrix, gains, output_sizes = packed.matrix, packed.input_gains, packed.output_sizes
        dtype = _core.Dtype[parts[0].dtype]
        key = repr([NUMERICS, quantization, gated, [part.identity for part in parts]]).encode()
        key += input_sizes.tobytes()
        entry = (gains, output_sizes, matrix.bytes)
        if not self._cache.read(key, entry):
            rows = [unsharded(part).read() for part in parts]  # every rank finds the whole's gains
            energies, shares = zip(
                *(self.device.measure(part, dtype, input_sizes) for part in rows), strict=True
            )
            output_sizes[:] = np.sqrt(np.concatenate(energies))
            weight_sizes = np.sqrt(sum(shares[1:], shares[0]))
            gains[:] = np.sqrt(_relative(input_sizes) / _relative(weight_sizes)) * _scattered_signs(
                len(gains)
            )
            own = [
                part.pick(whole) if isinstance(part, Shard) else whole
                for part, whole in zip(parts, rows, strict=True)
            ]
            matrix.pack(own, dtype, gains)
            self._cache.write(key, entry)
        return Packed(matrix, np.reciprocal(gains), output_sizes)

    def _pack_plain(self, parts: Sequence[Weight], format: _core.Format, gated: bool) -> Packed:
        packed = self._allocate(parts, format, gated)
        packed.matrix.pack([part.read() for part in parts], _core.Dtype[parts[0].dtype], packed.input_gains)
        return packed

    def _allocate(self, parts: Sequence[Weight], format: _core.Format, gated: bool) -> Packed:
        outputs, width = sum(part.shape[0] for part in parts), parts[0].shape[1]
        matrix = _core.Matrix(self.device, format, outputs, width, gated)
        self.bytes_taken += matrix.bytes.size
        all_outputs = sum(unsharded(part).shape[0] for part in parts)
        return Packed(matrix, np.ones(width, np.float32), np.ones(all_outputs, np.float32))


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
