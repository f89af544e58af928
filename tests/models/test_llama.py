import json

import numpy as np
import pytest
import torch

from tests.backends.rounding import assert_explained
from tests.models.checker import check_logits, divergence
from tests.models.rounded import run_rounded
from tests.models.tiny import (
    TOKENS,
    edit_config,
    edit_tensors,
    load,
    logits_of,
    reference_of,
    save_llama,
    save_model,
)
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "bf16": {},
    "fp16": {"dtype": torch.float16},
    "fp32 in shards": {"dtype": torch.float32, "shard_size": "300KB"},
    "tied head": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "odd sizes": {"hidden_size": 78, "num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 40},
    "more query heads than a pass has rows": {
        "hidden_size": 100,
        "num_attention_heads": 50,
        "num_key_value_heads": 1,
        "head_dim": 8,
    },
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "gelu": {"hidden_act": "gelu"},
    "yarn": {"rope_parameters": YARN},
    "tuned yarn": {
        "rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 0.9}
    },
    "yarn with mscale": {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_transformers(tmp_path, variant):
    reference = save_llama(tmp_path, **VARIANTS[variant])
    check_logits(reference, tmp_path)
    check_logits(reference, tmp_path, quantization="int8")
    check_logits(reference, tmp_path, quantization="int4")


def test_yarn_of_factor_8(tmp_path):
    """The control sharpens the scores as much, and stretches nothing."""
    stretched = YARN | {"factor": 8.0, "original_max_position_embeddings": 128}
    reference = save_llama(tmp_path / "yarn", rope_parameters=stretched)
    sharpened = stretched | {"factor": 1.0, "attention_factor": 1 + 0.1 * np.log(8).item()}
    save_llama(tmp_path / "control", rope_parameters=sharpened)
    assert divergence(reference, tmp_path / "control") > 0.1
    for quantization in None, "int8", "int4":
        check_logits(reference, tmp_path / "yarn", quantization=quantization)


def test_attn_factor_multiplies_yarns_own_factor(tmp_path):
    """As in vLLM and SGLang. transformers knows only the product, as attention_factor."""
    product = {"attention_factor": 0.7 * (1 + 0.1 * np.log(4).item())}
    reference = save_llama(tmp_path, rope_parameters=YARN | product)
    edit_config(tmp_path, rope_parameters=YARN | {"attn_factor": 0.7})
    check_logits(reference, tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_stored_head_that_differs_wins_over_a_config_that_says_tied(tmp_path, model_type):
    save_model(tmp_path, model_type, tie_word_embeddings=False)
    edit_config(tmp_path, tie_word_embeddings=True)
    check_logits(reference_of(tmp_path), tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_stored_copy_of_tied_embeddings_is_not_loaded(tmp_path, dtype):
    def weight_bytes():
        return load_model(EngineConfig(model_path=str(tmp_path)), lambda done, total: None).weight_bytes

    save_llama(tmp_path, tie_word_embeddings=True)
    tied = weight_bytes()
    edit_tensors(
        tmp_path / "model.safetensors",
        lambda tensors: (
            tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].to(dtype, copy=True)}
        ),
    )
    assert weight_bytes() == tied


def test_reads_the_older_spelling_of_rope_settings(tmp_path):
    reference = save_llama(tmp_path, rope_parameters=LLAMA3_ROPE)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), "utf-16", newline="\r\n")
    check_logits(reference, tmp_path)


def test_pruned_weights_and_dead_channels(tmp_path):
    def prune(model):
        for layer in model.model.layers:
            layer.mlp.up_proj.weight[::2] = 0
            layer.self_attn.o_proj.weight[:, :40] = 0
            layer.input_layernorm.weight[:3] = 0

    reference = save_llama(tmp_path, edit=prune)
    check_logits(reference, tmp_path)
    check_logits(reference, tmp_path, quantization="int8")


def test_hidden_states_match_transformers(tmp_path):
    reference = save_llama(tmp_path, dtype=torch.float32)
    runner = load(tmp_path)
    logits_of(runner, TOKENS[:50])
    exact = reference(torch.tensor([TOKENS[:50]]), output_hidden_states=True)
    noisy = run_rounded(reference, TOKENS[:50], "f32", output_hidden_states=True)
    wanted, noisy = (result.hidden_states[-1][0].numpy() for result in (exact, noisy))
    assert_explained(runner.hidden_states(0, 50), wanted, noisy)
