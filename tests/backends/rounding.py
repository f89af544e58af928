"""What each precision's rounding does to a number, as seeded noise of the same size.

No numerical test picks a tolerance. It runs its reference again with this noise wherever the back end rounds,
and allows a small multiple of the harm. So a sensitive model gets the slack that it needs, and no other does.
"""

from statistics import NormalDist

import numpy as np

_UNIFORM = 12**-0.5  # the root mean square of an error that is spread evenly over one step

# With p bits of precision, a step is 2^(1-p) of the power of two below a value. Over values whose logarithms
# are spread evenly, that power is 0.74 of the value, in root mean square.
BFLOAT16 = 2**-7 * 0.74 * _UNIFORM
FLOAT32 = 2**-23 * 0.74 * _UNIFORM


def _integer_error(count, top_level):
    """Against a row's root mean square. Rotated, a row is Gaussian, and its largest value sets the step."""
    largest = NormalDist().inv_cdf(1 - 0.3 / count)
    return largest / top_level * _UNIFORM


class Rounding:
    """`precision` is a dtype or a quantization, as in docs/precision.md, or "blocks".

    That is for weights that come quantized: they are exact, and inputs have 8 bits and a step for every 32.
    """

    def __init__(self, precision, seed=0, kv_format="bfloat16"):
        self.precision, self._random = precision, np.random.default_rng(seed)
        self._kv_format = kv_format

    def kv(self, heads):
        """In int8, a head is spread over its padded length, and the error in the padding is lost."""
        if self._kv_format == "bfloat16":
            return self.bfloat16(heads)
        dim = heads.shape[-1]
        padded = -(-dim // 32) * 32 if dim > 16 else 1 << (dim - 1).bit_length()  # or else its values repeat
        return self._by_row(heads, _integer_error(padded, 127) * (dim / padded) ** 0.5)

    def bfloat16(self, values):
        return values * (1 + self._noise(values, BFLOAT16))

    def float32(self, values, times):
        return values * (1 + self._noise(values, FLOAT32 * times**0.5))

    def inputs(self, rows, precision=None):
        precision, width = precision or self.precision, rows.shape[-1]
        if precision == "bf16":
            return self.bfloat16(rows)
        if precision in ("f32", "f16"):  # the sum is rounded once for each input
            return self.float32(rows, width)
        if precision == "blocks":
            largest = np.maximum.reduceat(np.abs(rows), np.arange(0, width, 32), axis=-1)
            return rows + largest[..., np.arange(width) // 32] * self._noise(rows, _UNIFORM / 127)
        return self._by_row(rows, _integer_error(width, 127 if precision == "int8" else 63))

    def weights(self, rows, precision=None):
        precision = precision or self.precision
        if precision == "int8":
            return self._by_row(rows, _integer_error(rows.shape[-1], 127))
        if precision == "int4":  # a step for every 16 weights, and 8 levels a side
            return self._by_row(rows, _integer_error(16, 8))
        return rows

    def _by_row(self, rows, error):
        return rows + np.sqrt(np.square(rows).mean(-1, keepdims=True)) * self._noise(rows, error)

    def _noise(self, like, size):
        return self._random.standard_normal(like.shape, np.float32).astype(like.dtype) * size


def assert_explained(found, wanted, noisy):
    """Rows `found` are no further from `wanted` than rounding takes them, as a whole and at the worst.

    Two draws of the noise differ by a tenth as a whole, and by a half in their worst rows.
    """
    ours, theirs = (np.linalg.norm(rows - wanted, axis=-1) for rows in (found, noisy))
    whole, worst = np.linalg.norm(ours) / np.linalg.norm(theirs), ours.max() / theirs.max()
    assert whole < 1.25, f"{whole:.2f} times the error that rounding explains"
    assert worst < 2, f"a row has {worst:.2f} times the worst error that rounding explains"
