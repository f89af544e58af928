"""Seeded weights in each dtype that comes quantized, with values that are worked out apart from ours."""

from dataclasses import dataclass, replace

import gguf
import numpy as np
import torch
import xxhash

from tokenloom._graph.weights import BLOCKS, Fp8, Grouped, is_float, join_rows

# Where a block's float16 scales lie.
HALVES = {"q4_1": [0, 2], "q5_1": [0, 2], "q4_k": [0, 2], "q5_k": [0, 2], "q2_k": [80, 82]}
HALVES |= {"q3_k": [108], "q6_k": [208], "mxfp4": []}
TORCH_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True, eq=False)
class CodedWeight:
    rows: np.ndarray
    dtype: object
    values: np.ndarray

    @property
    def shape(self):
        return self.values.shape

    @property
    def identity(self):
        return f"{self.dtype!r} {xxhash.xxh3_64_hexdigest(self.rows.tobytes())}"

    def read(self):
        return self.rows


def shuffled(dtype, width, seed=0):
    return replace(dtype, order=np.random.default_rng(seed).permutation(width).astype(np.int32).tobytes())


def coded_weight(random, dtype, outputs, width, byte=None):
    """Its values are of about width ** -0.5. `byte` takes the place of every random byte of codes."""

    def codes(*shape):
        return (
            random.integers(256, size=shape, dtype=np.uint8) if byte is None else np.full(shape, byte, "u1")
        )

    def scales(count, size):
        return random.uniform(0.5, 1.5, (outputs, count)) * random.choice([-size, size], (outputs, count))

    size = width**-0.5
    if is_float(dtype):
        values = torch.tensor(scales(width, size)).to(TORCH_FLOATS[dtype])
        return CodedWeight(values.view(torch.uint8).numpy(), dtype, values.float().numpy())
    if isinstance(dtype, Fp8 | Grouped):
        group_of, raw = np.arange(width) // dtype.group, codes(outputs, width)
        if isinstance(dtype, Fp8):
            raw[raw & 0x7F == 0x7F] -= 1
            factors = scales(group_of[-1] + 1, size / 100).astype(np.float32)
            values = torch.tensor(raw).view(torch.float8_e4m3fn).float().numpy() * factors[:, group_of]
            return CodedWeight(join_rows(raw, factors), dtype, values)
        factors = torch.tensor(scales(group_of[-1] + 1, size * 2.5 / 2**dtype.bits)).to(
            TORCH_FLOATS[dtype.scale]
        )
        zeros = random.integers(2**dtype.bits, size=factors.shape, dtype=np.uint8)
        raw >>= 8 - dtype.bits
        values = np.empty((outputs, width), np.float32)
        inputs = np.arange(width) if dtype.order is None else np.frombuffer(dtype.order, np.int32)
        values[:, inputs] = (raw.astype(np.float32) - zeros[:, group_of]) * factors.float().numpy()[
            :, group_of
        ]
        if dtype.bits == 4:
            raw = np.pad(raw, [(0, 0), (0, width % 2)])
            raw = raw[:, ::2] | raw[:, 1::2] << 4
        return CodedWeight(join_rows(raw, factors.view(torch.uint8).numpy(), zeros), dtype, values)

    weights, block_bytes = BLOCKS[dtype]
    blocks, kind = codes(outputs, width // weights, block_bytes), gguf.GGMLQuantizationType[dtype.upper()]

    def with_scales(scale):
        for offset in HALVES.get(dtype, [0]):
            blocks[..., offset : offset + 2] = (
                scales(width // weights, scale).astype("f2")[..., None].view("u1")
            )
        if dtype == "mxfp4":
            blocks[..., 0] = 128 + np.log2(np.abs(scales(width // weights, scale))).round()
        return gguf.dequantize(blocks.reshape(outputs, -1), kind)

    values = with_scales(size / (with_scales(1.0).std() or 1))
    return CodedWeight(blocks.reshape(outputs, -1), dtype, values)
