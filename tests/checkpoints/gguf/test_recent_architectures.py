"""The families of `tests/models/recent.py` give their checkpoints' bits from a float32 GGUF file too."""

import numpy as np
import pytest
import torch

from tests.checkpoints.gguf.files import Type, random_blocks, write
from tests.checkpoints.gguf.recent_files import contents
from tests.checkpoints.gguf.test_architectures import assert_close, logits
from tests.models.recent import EXPERTS, save
from tests.models.tiny import load
from tokenloom._checkpoints.checkpoint import Checkpoint

ARCHITECTURES = {
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "gemma4 E": "gemma4",
    "gemma4 with experts": "gemma4",
    "gemma4_unified": "gemma4",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "gpt_oss": "gpt-oss",
    "granite": "granite",
    "granite 4": "granite",
    "granite with experts": "granitemoe",
    "ministral3": "mistral3",
}
# A file does not record the first. With the second, another order of sums can tip no tie.
CHANGES = {"gpt_oss": {"swiglu_limit": 7.0}, "qwen3_5_moe": {"num_experts_per_tok": EXPERTS["num_experts"]}}


def assert_same_model(family, file, folder):
    found, expected = logits(file), logits(folder)
    assert_close(found, expected)
    # Qwen's value heads are in another order, so they are summed in another order.
    assert family.startswith("qwen") or np.array_equal(found, expected)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_family_gives_its_checkpoints_logits(tmp_path, family):
    save(folder := tmp_path / "original", family, torch.float32, **CHANGES.get(family, {}))
    assert_same_model(
        family, write(tmp_path / "model.gguf", *contents(folder, ARCHITECTURES[family])), folder
    )


def test_a_multi_token_head_is_no_layer_and_reordered_heads_take_no_adapter(tmp_path):
    save(tmp_path, "qwen3_5", torch.float32)
    metadata, tensors = contents(tmp_path, "qwen35")
    expected = logits(write(tmp_path / "plain.gguf", metadata, tensors))
    head = {name.replace("blk.1", "blk.3"): each for name, each in tensors.items() if "blk.1" in name}
    head["blk.3.nextn.enorm.weight"] = np.full(128, 3, np.float32)
    counts = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    file = write(tmp_path / "model.gguf", metadata | counts, tensors | head)
    assert np.array_equal(logits(file), expected)
    assert "mtp.layers.0.self_attn.q_proj.weight" in Checkpoint(file)
    assert set(Checkpoint(file).vector("mtp.pre_fc_norm_embedding.weight", 128)) == {2}
    targets = " ".join(load(file).adapter_targets())
    assert "q_proj" in targets
    assert "linear_attn" not in targets


def test_quantized_experts_may_have_their_gates_and_ups_in_one_tensor(tmp_path):
    save(tmp_path, "qwen3_5_moe", torch.float32)
    metadata, tensors = contents(tmp_path, "qwen35moe")
    gates, ups = (random_blocks(Type.Q4_0, (6, 64, 128), seed) for seed in (0, 1))
    del tensors["blk.0.ffn_gate_exps.weight"], tensors["blk.0.ffn_up_exps.weight"]
    apart = {"blk.0.ffn_gate_exps.weight": gates, "blk.0.ffn_up_exps.weight": ups}
    joined = {"blk.0.ffn_gate_up_exps.weight": (np.concatenate([gates[0], ups[0]], 1), Type.Q4_0)}
    files = (
        write(tmp_path / f"{i}.gguf", metadata, tensors | each) for i, each in enumerate((apart, joined))
    )
    assert np.array_equal(*map(logits, files))
