"""A file that is cut off, damaged or hostile gets one sentence, quickly and in little memory."""

import os
import random
import struct
import time
import tracemalloc

import numpy as np
import pytest

from tests.checkpoints.gguf.files import contents, write
from tests.frontend.control.helpers import save_tiny
from tests.models.tiny import load
from tokenloom._checkpoints.folder import model_folder
from tokenloom._checkpoints.gguf.model import open_gguf
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.requests.defaults import read_defaults
from tokenloom._protocol.errors import StartupError
from tokenloom._serving.launch import resolve_config

HUGE = 2**62


def text(content):
    return struct.pack("<Q", len(content)) + content


def array(kind, count):
    return text(b"key") + struct.pack("<IIQ", 9, kind, count)


def tensor(name, sizes=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def header(keys=(), tensors=()):
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join([*keys, *tensors])


HOSTILE = {
    "not a GGUF file": b"version https://git-lfs",
    "GGUF version 1": b"GGUF" + struct.pack("<I", 1),
    "is big-endian": b"GGUF" + struct.pack(">I", 3),
    "claims 4,611,686,018,427,387,904 tensors": b"GGUF" + struct.pack("<IQQ", 3, HUGE, 0),
    "claims 4,611,686,018,427,387,904 keys": b"GGUF" + struct.pack("<IQQ", 3, 0, HUGE),
    "a name of 4,611": header([struct.pack("<Q", HUGE)]),
    "a name is not UTF-8": header([text(b"\xff")]),
    "'key' is not UTF-8": header([text(b"key") + struct.pack("<I", 8) + text(b"\xed\xa0\x80")]),
    "claims more than 64 MiB": header([text(b"key") + struct.pack("<IQ", 8, HUGE)]),
    "header claims more": header([array(8, 2) + struct.pack("<Q", 2**64 - 1)]),
    "more than 4,194,304 items": header([array(0, HUGE)]),
    "an array of neither": header([array(9, 1) + struct.pack("<IQ", 9, 1) * 10_000]),
    "unknown type 99": header([text(b"key") + struct.pack("<I", 99)]),
    "'key' twice": header([array(0, 0)] * 2),
    "alignment is not a power of two": header([text(b"general.alignment") + struct.pack("<II", 4, 0)]),
    "has 9 axes": header([], [tensor(b"a", (1,) * 9)]),
    "which Q4_K cannot have": header([], [tensor(b"a", kind=12)]),
    "which F32 cannot have": header([], [tensor(b"a", (0, 4))]),
    "of type Q4_0_4_4, which is not supported": header([], [tensor(b"a", kind=31)]),
    "of type 144, which is not supported": header([], [tensor(b"a", kind=144)]),
    "'a' and 'b' overlap": header([], [tensor(b"a"), tensor(b"b", offset=96)]),
    "'a' is not aligned": header([], [tensor(b"a", offset=4)]),
    "is truncated: it has": header([], [tensor(b"a", (HUGE,) * 4)]),
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_a_hostile_header_is_refused_at_once(tmp_path, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(HOSTILE[cause])
    os.truncate(path, 1 << 32)  # sparse
    tracemalloc.start()
    started = time.thread_time()
    try:
        with pytest.raises(StartupError, match=cause):
            open_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert time.thread_time() - started < 0.5


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "max_position_embeddings": 64,
    }
    return contents(save_tiny(tmp_path_factory.mktemp("original"), **sizes))


def start(path):
    """All that reads the file when a server starts."""
    config = resolve_config({"model_path": str(path)})
    tokenizer = Tokenizer(model_folder(path))
    read_defaults(config, tokenizer)
    tokenizer.encode("Some text")
    load(path, threads=1, max_total_tokens=64, context_length=32)


ROW = np.ones((1, 32), np.float32)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"general.type": "adapter"}, {}, "an adapter, not a model"),
        ({"tokenizer.ggml.pre": "superbpe"}, {}, "pre-tokenizer 'superbpe'.*--tokenizer-path"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer 'rwkv'"),
        ({"tokenizer.ggml.tokens": [b"\xff"]}, {}, "tokenizer.ggml.tokens is not UTF-8"),
        ({"tokenizer.ggml.tokens": ["a", "b", "a"]}, {}, "has 'a' twice"),
        ({"tokenizer.ggml.merges": ["a b"]}, {}, "merge 'a b' gives no token"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "301 tokens, and 1 in tokenizer.ggml.token_type"),
        ({"llama.embedding_length": None}, {}, "it has no llama.embedding_length"),
        ({"llama.attention.head_count": [4, 2]}, {}, "llama.attention.head_count of"),
        ({"llama.attention.head_count": 3}, {}, "attn_q.weight cannot be"),
        ({"llama.rope.freq_base": float("nan")}, {}, "llama.rope.freq_base of"),
        ({"llama.block_count": 2**31 - 1}, {}, "llama.block_count of .* <= 10000"),
        ({"llama.block_count": 10_000}, {}, "no tensor model.layers.1"),
        ({"llama.feed_forward_length": 64}, {}, r"has shape \(32, 32\), but the file's metadata implies"),
        (
            {},
            {"blk.0.ffn_gate_inp.weight": ROW},
            "tensor 'blk.0.ffn_gate_inp.weight', which is not supported",
        ),
        ({}, {"blk.1.ffn_up.weight": ROW}, "not supported in a llama model of 1 layers"),
        ({}, {"output_norm.weight": ROW[0] * np.nan}, "output_norm.weight in .* holds a value that is NaN"),
        ({}, {"rope_freqs.weight": np.zeros(4, np.float32)}, "not a positive number"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, parts, metadata, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        start(write(tmp_path / "model.gguf", parts[0] | metadata, parts[1] | tensors))


def test_every_cut_is_noticed(tmp_path, parts):
    path = write(tmp_path / "model.gguf", *parts)
    size = path.stat().st_size
    for length in [size - 1, *range(size - 100, 3, -211)]:
        os.truncate(path, length)
        with pytest.raises(StartupError, match="is truncated"):
            open_gguf(path)


def test_random_damage_starts_or_gets_one_sentence(tmp_path, parts):
    sound = write(tmp_path / "sound.gguf", *parts)
    data, end = sound.read_bytes(), min(entry.offset for entry in open_gguf(sound).tensors.values())
    vocabulary = range(data.index(b"<pad>"), data.index(b"tokenizer.ggml.eos"))
    places = [*vocabulary[::8], *(at for at in range(end) if at not in vocabulary)]
    chance, refused = random.Random(int(os.environ.get("FUZZ_SEED", 0))), 0
    for case in range(rounds := 400 * int(os.environ.get("FUZZ_EFFORT", 1))):
        damaged = bytearray(data)
        for at in chance.choices(places, k=chance.choice([1, 1, 3])):
            patch = chance.choice([chance.randbytes(1), b"\0", b"\1", b"\xff" * 4, bytes([data[at] ^ 1])])
            damaged[at : at + len(patch)] = patch
        (path := tmp_path / f"{case}.gguf").write_bytes(damaged)
        try:
            start(path)
        except StartupError as error:
            assert "\n" not in str(error) and len(str(error)) < 1000
            refused += 1
        path.unlink()
    assert rounds / 2 < refused < rounds
