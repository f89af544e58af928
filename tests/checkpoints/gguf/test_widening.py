import gguf
import numpy as np
import pytest

from tests.checkpoints.gguf.files import Type, random_blocks, write
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.gguf.header import TYPES, WIDENED_BITS
from tokenloom._checkpoints.gguf.widening import widen, wider_dtype
from tokenloom._graph.weights import BLOCKS, row_bytes, rows_to_float32, to_float32
from tokenloom._hub import resolve_model

KNOWN = [kind.name for kind in TYPES.values() if kind.weights > 1 and kind.name not in ("Q1_0", "Q2_0")]
METADATA = {"general.architecture": "llama", "llama.block_count": 1, "llama.attention.head_count": 2}


def test_the_types_are_the_gguf_packages_and_each_is_served_or_widened():
    for number, kind in TYPES.items():
        if kind.name != "Q2_0":  # which it does not know yet
            assert (Type(number).name, *gguf.GGML_QUANT_SIZES[Type(number)]) == kind
        wider = wider_dtype(kind)
        assert kind.weights == 1 or (kind.name.lower() in BLOCKS) != bool(wider)
        assert WIDENED_BITS.get(kind.name) == (wider and row_bytes(wider, 256) / 32)


@pytest.mark.parametrize("name", KNOWN)
def test_a_type_has_the_gguf_packages_values_with_its_rows_back_in_order(tmp_path, name):
    rows, kind = random_blocks(Type[name], (12, 512))
    file = write(tmp_path / "model.gguf", METADATA, {"blk.0.attn_q.weight": (rows, kind)})
    found = to_float32(Checkpoint(file).tensor("model.layers.0.self_attn.q_proj.weight", 12, 512))
    assert np.array_equal(found, gguf.dequantize(rows, kind)[[0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]])


@pytest.mark.parametrize(
    ("number", "byte", "values"),
    [(41, 0b00001101, [1, -1, 1, 1, -1, -1, -1, -1]), (42, 0b00011011, [2, 1, 0, -1])],
)
def test_the_types_that_the_package_cannot_read(number, byte, values):
    kind = TYPES[number]
    block = np.array([[*np.float16(0.375).tobytes(), *[byte] * 16]], np.uint8)
    found = rows_to_float32(widen(block, kind), wider_dtype(kind), kind.weights)
    assert found.tolist() == [[0.375 * value for value in values] * 16]


def test_nvfp4_takes_each_experts_own_scale(tmp_path):
    rows, kind = random_blocks(Type.NVFP4, (2, 4, 64))
    tensors = {"blk.0.ffn_up_exps.weight": (rows, kind), "blk.0.ffn_up_exps.scale": np.float32([0.5, 8])}
    file = write(
        tmp_path / "model.gguf", {"general.architecture": "qwen3moe", "qwen3moe.block_count": 1}, tensors
    )
    found = to_float32(Checkpoint(file).tensor("model.layers.0.mlp.experts.1.up_proj.weight", 4, 64))
    assert np.array_equal(found, gguf.dequantize(rows, kind)[1] * 8)


def test_the_log_says_what_widening_costs(tmp_path, capsys):
    tensors = {"token_embd.weight": random_blocks(Type.IQ2_XXS, (4096, 1024))}
    resolve_model(str(write(tmp_path / "model.gguf", METADATA, tensors)))
    assert "IQ2_XXS, which are widened without rounding: their 1 MB take 5 MB" in capsys.readouterr().err
