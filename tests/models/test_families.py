"""Each family on a tiny random checkpoint. Every window is far shorter than the prompts."""

import json

import pytest
import torch
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from tests.models.checker import check_family, check_logits, check_same_bits
from tests.models.tiny import TOKENS, edit_config, edit_tensors, load, logits_of, reference_of, save_model
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError

SLIDING, FULL = "sliding_attention", "full_attention"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
GEMMA = {
    "num_hidden_layers": 3,
    "head_dim": 48,
    "query_pre_attn_scalar": 20,
    "sliding_window": 40,
    "sliding_window_pattern": 2,
    "rope_theta": 5e4,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + index / 4 for index in range(12)],
    "long_factor": [9.0] * 12,
}
PHI_LONG = {
    "max_position_embeddings": 8192,
    "original_max_position_embeddings": 640,
    "partial_rotary_factor": 0.75,
    "rope_scaling": LONGROPE,
}

FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 50, "head_dim": 48}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 50, "attention_bias": True}),
    "qwen2 with a window": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3 with biases": ("qwen3", QWEN_WINDOW | {"attention_bias": True, "layer_types": [SLIDING, FULL]}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe, partly dense": (
        "qwen3_moe",
        EXPERTS | QWEN_WINDOW | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", {"sliding_window": 70}),
    "phi3 with longrope": ("phi3", PHI_LONG),
    "smollm3": ("smollm3", {"num_hidden_layers": 3, "no_rope_layer_interval": 2}),
    "smollm3 with a window": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 50},
    ),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "gpt2": ("gpt2", {}),
    "gpt2 with options": (
        "gpt2",
        {"n_inner": 100, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
}


def save(folder, family):
    model_type, settings = FAMILIES[family]
    return save_model(folder, model_type, **json.loads(json.dumps(settings)))  # transformers edits them


def bits(folder):
    return logits_of(load(folder, threads=1), TOKENS[:100]).tobytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers_with_the_same_bits_on_every_path(tmp_path, family):
    save(tmp_path, family)
    check_family(tmp_path)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma3", "phi3", "gpt2"])
def test_quantized(tmp_path, family):
    reference = save(tmp_path, family)
    check_logits(reference, tmp_path, quantization="int8")
    check_logits(reference, tmp_path, quantization="int4")
    check_same_bits(tmp_path, quantization="int4")


@pytest.mark.parametrize(
    ("family", "dropped", "added"),
    [
        ("qwen2", ["layer_types"], {"sliding_window": 50, "max_window_layers": 0}),
        ("qwen2 with a window", ["layer_types"], {}),
        ("qwen3_moe", ["num_local_experts", "mlp_only_layers"], {"num_experts": 6}),
        ("gemma3", ["layer_types", "rope_parameters", "tie_word_embeddings", "hidden_activation"], GEMMA),
        (
            "phi3 with longrope",
            ["rope_parameters"],
            PHI_LONG | {"rope_scaling": LONGROPE | {"rope_type": None, "type": "su"}},
        ),
        ("smollm3", ["layer_types", "no_rope_layers", "rope_parameters", "tie_word_embeddings"], {}),
        ("smollm3 with a window", ["layer_types"], {}),
        ("gpt2", ["tie_word_embeddings", "n_inner", "architectures", "scale_attn_weights"], {}),
    ],
)
def test_a_config_as_transformers_4_wrote_it_gives_the_same_model(tmp_path, family, dropped, added):
    save(tmp_path, family)
    expected = bits(tmp_path)
    edit_config(tmp_path, *dropped, **added)
    assert bits(tmp_path) == expected


def test_experts_may_be_stored_one_by_one_or_stacked(tmp_path):
    reference = save(tmp_path / "apart", "qwen3_moe").to(torch.bfloat16)
    reference.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert b"experts.0.gate_proj" in (tmp_path / "apart/model.safetensors").read_bytes()
    assert b"experts.gate_up_proj" in (tmp_path / "stacked/model.safetensors").read_bytes()
    assert bits(tmp_path / "stacked") == bits(tmp_path / "apart")


@pytest.mark.parametrize("original_format", [True, False])
def test_gemma_with_a_vision_tower_serves_its_text_model(tmp_path, original_format):
    text = save(tmp_path / "text", "gemma3").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=text, vision_config=vision)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path, save_original_format=original_format)
    check_logits(reference_of(tmp_path), tmp_path)


@pytest.mark.parametrize(("family", "prefix"), [("qwen2", "model."), ("gpt2", "transformer.")])
def test_tensors_may_lack_their_prefix(tmp_path, family, prefix):
    save(tmp_path, family)
    expected = bits(tmp_path)
    edit_tensors(
        tmp_path / "model.safetensors", lambda found: {k.removeprefix(prefix): v for k, v in found.items()}
    )
    assert bits(tmp_path) == expected


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral", {"layer_types": [FULL, "linear_attention"]}, "layer_types"),
        ("mistral", {"layer_types": [FULL]}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("qwen2", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "hidden_act"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function"),
        ("gpt2", {"n_head": 5}, "impossible heads"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, family, changes, cause):
    save(tmp_path, family)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)


def context_of(folder):
    config = EngineConfig(model_path=str(folder), max_total_tokens=64, threads=1)
    return load_model(config, lambda done, total: None).context_length


def test_longrope_is_served_only_while_its_factors_are_fixed(tmp_path):
    save(tmp_path, "phi3 with longrope")
    assert context_of(tmp_path) == 640
    with pytest.raises(StartupError, match="641 is not supported with longrope"):
        load(tmp_path, context_length=641)


def test_adding_yarn_as_qwen_advises_lengthens_the_context(tmp_path):
    save(tmp_path, "qwen3")
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    edit_config(tmp_path, "rope_parameters", max_position_embeddings=256, rope_theta=1e6, rope_scaling=yarn)
    assert context_of(tmp_path) == 1024
    check_logits(reference_of(tmp_path), tmp_path)


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_rope_scaling_added_to_a_current_config_applies_to_its_own_base(tmp_path, family):
    model_type, settings = FAMILIES[family]
    for name, scaling in ("scaled", {"rope_type": "linear", "factor": 2.0}), ("edited", None):
        save_model(tmp_path / name, model_type, **settings | {"rope_theta": 5e4, "rope_scaling": scaling})
    edit_config(tmp_path / "edited", rope_scaling={"type": "linear", "factor": 2.0})
    assert bits(tmp_path / "edited") == bits(tmp_path / "scaled")
