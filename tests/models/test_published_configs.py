"""Configs with the options that publishers wrote, on tiny random weights. Only the sizes differ."""

import json

import pytest

from tests.models.checker import check_logits
from tests.models.tiny import TOKENS, reference_of, save_model

SIZES = {"vocab_size": 301, "hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 2}
COMMON = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "torch_dtype": "bfloat16"}
QWEN = {"rope_theta": 1000000, "use_sliding_window": False, "max_window_layers": 1}
GEMMA = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "head_dim": 256,
    "num_key_value_heads": 1,
    "query_pre_attn_scalar": 256,
    "rope_local_base_freq": 10000,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "sliding_window": 512,
    "eos_token_id": [1, 106],
}
PHI = {
    "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    "original_max_position_embeddings": 4096,
    "attention_bias": False,
    "pad_token_id": 300,
}
PUBLISHED = {
    "Llama-3.2": {
        "model_type": "llama",
        "head_dim": 64,
        "eos_token_id": [201, 208, 209],
        "max_position_embeddings": 131072,
        "pretraining_tp": 1,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": True,
    },
    "Mistral-v0.3": {"model_type": "mistral", "rope_theta": 1e6, "sliding_window": None, "head_dim": None},
    "Qwen2.5": QWEN | {"model_type": "qwen2", "sliding_window": 32768, "use_mrope": False},
    "Qwen3 with YaRN": QWEN
    | {
        "model_type": "qwen3",
        "sliding_window": None,
        "max_position_embeddings": 40960,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
    },
    "Qwen3-30B-A3B": QWEN
    | {
        "model_type": "qwen3_moe",
        "decoder_sparse_step": 1,
        "head_dim": 128,
        "mlp_only_layers": [],
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 1,
        "output_router_logits": False,
        "sliding_window": None,
    },
    "gemma-3-1b": GEMMA
    | {
        "model_type": "gemma3_text",
        "cache_implementation": "hybrid",
        "num_hidden_layers": 3,
        "sliding_window_pattern": 3,
    },
    "gemma-3-270m": GEMMA
    | {
        "model_type": "gemma3_text",
        "_sliding_window_pattern": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "use_bidirectional_attention": False,
    },
    "Phi-3-mini-4k": PHI
    | {"model_type": "phi3", "hidden_size": 384, "initializer_range": 0.05, "sliding_window": 2047},
    "Phi-4-mini": PHI
    | {
        "model_type": "phi3",
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "lm_head_bias": False,
        "max_position_embeddings": 131072,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 12, "long_factor": [*range(1, 13)]},
        "sliding_window": 262144,
        "tie_word_embeddings": True,
    },
}


def sharpen_routers(model):
    """Among 128 random experts, half of the tokens nearly tie for a last place that still weighs much."""
    for name, parameter in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            parameter *= 3


@pytest.mark.parametrize("name", PUBLISHED)
def test_matches_transformers(tmp_path, name):
    text = json.dumps(COMMON | PUBLISHED[name])
    save_model(tmp_path, edit=sharpen_routers, **json.loads(text) | {"auto_map": {}})
    (tmp_path / "config.json").write_text(text)
    check_logits(reference_of(tmp_path), tmp_path, TOKENS[:540])
