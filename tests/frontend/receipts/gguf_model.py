"""A GGUF file whose every byte follows from this file. Receipts hold its hash, so nothing here may change."""

import struct

import numpy as np

from tests.release.checkpoints import VOCAB, hashed

_WIDTH, _LAYERS, _ALIGNMENT = 256, 2, 32
# GGML's number for the type, a block's weights and bytes, where its scales lie, and their power of two.
_TYPES = {
    "Q8_0": (8, 32, 34, [0], -10),
    "Q4_0": (2, 32, 18, [0], -6),
    "Q4_1": (3, 32, 20, [0, 2], -7),
    "Q5_0": (6, 32, 22, [0], -7),
    "Q5_1": (7, 32, 24, [0, 2], -8),
    "Q2_K": (10, 256, 84, [80, 82], -8),
    "Q3_K": (11, 256, 110, [108], -9),
    "Q4_K": (12, 256, 144, [0, 2], -12),
    "Q5_K": (13, 256, 176, [0, 2], -13),
    "Q6_K": (14, 256, 210, [208], -14),
    "IQ4_NL": (20, 32, 18, [0], -10),
    "IQ4_XS": (23, 256, 136, [0], -14),
}
_SIZES = {
    "context_length": 512,
    "embedding_length": _WIDTH,
    "feed_forward_length": _WIDTH,
    "block_count": _LAYERS,
    "attention.head_count": 4,
    "attention.head_count_kv": 4,
    "vocab_size": VOCAB,
}


def _text(text):
    return struct.pack("<Q", len(text)) + text.encode()


def _matrix(name, rows, kind):
    number, weights, length, places, power = kind
    count = rows * _WIDTH // weights
    blocks = (hashed(name, count * length) % 256).astype(np.uint8).reshape(count, length)
    scales = (hashed(f"{name} scales", count) % 2 * 2 - 1) * 2.0**power
    for at in places:
        blocks[:, at : at + 2] = scales.astype("<f2")[:, None].view(np.uint8)
    return number, (_WIDTH, rows), blocks.tobytes()


def save(path):
    """A Llama whose matrices take each of the types in turn."""
    parts = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    rows = {"token_embd": VOCAB, "output": VOCAB}
    rows |= {f"blk.{layer}.{part}": _WIDTH for layer in range(_LAYERS) for part in parts}
    kinds = list(_TYPES.values())
    tensors = {name: _matrix(name, rows[name], kinds[index % len(kinds)]) for index, name in enumerate(rows)}
    norms = [f"blk.{layer}.{part}_norm" for layer in range(_LAYERS) for part in ("attn", "ffn")]
    tensors |= dict.fromkeys([*norms, "output_norm"], (0, (_WIDTH,), np.ones(_WIDTH, "<f4").tobytes()))

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(_SIZES) + 2)
    header += _text("general.architecture") + struct.pack("<I", 8) + _text("llama")
    header += _text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-5)
    header += b"".join(_text(f"llama.{key}") + struct.pack("<II", 4, size) for key, size in _SIZES.items())
    data = b""
    for name, (number, axes, raw) in tensors.items():
        header += _text(f"{name}.weight") + struct.pack(
            f"<I{len(axes)}QIQ", len(axes), *axes, number, len(data)
        )
        data += raw + bytes(-len(raw) % _ALIGNMENT)
    path.write_bytes(header + bytes(-len(header) % _ALIGNMENT) + data)
    return path
