"""Tiny checkpoints of the families with recurrent layers, gates, sinks or multipliers."""

import json
from functools import partial
from importlib import import_module

import torch

from tests.models.tiny import save_model

SLIDING, FULL = "sliding_attention", "full_attention"
MROPE = {"mrope_interleaved": True, "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}
QWEN = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "head_dim": 64,
    "rope_parameters": MROPE | {"rope_type": "default", "rope_theta": 1e4},
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "attn_output_gate": True,
    "mlp_only_layers": [],
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN4 = QWEN | {
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 48,
    "indexer_budget": 48,
    "indexer_compress_ratio": 4,
}
QWEN4_MOE = QWEN4 | EXPERTS | {"shared_expert_intermediate_size": 96}
NGRAMS = {"ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 3}
GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 40,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
GEMMA_LARGE = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "norm_eps": 1e-3}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "shared_intermediate_size": 96,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "position_embedding_type": "rope",
}
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", QWEN | {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN | EXPERTS | {"shared_expert_intermediate_size": 96}),
    "qwen4": ("qwen4_text", QWEN4 | {"output_gate_type": None, "hc_count": 3}),
    "qwen4_moe": ("qwen4_moe_text", QWEN4_MOE | NGRAMS),
    "gemma4 E": (
        "gemma4_text",
        GEMMA
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 301},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA_LARGE | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA_LARGE),
    "lfm2": ("lfm2", LFM | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.5}),
    "lfm2_moe": ("lfm2_moe", LFM | EXPERTS | {"num_dense_layers": 1}),
    "lfm3": (
        "lfm3",
        LFM
        | {"layer_types": ["conv", SLIDING, FULL], "sliding_window": 40, "head_dim": 48, "conv_bias": True},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64, "sliding_window": 40}
        | {"swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    ),
    "granite": ("granite", GRANITE),
    "granite 4": ("granitemoehybrid", GRANITE_4),
    "granite with experts": (
        "granitemoeshared",
        GRANITE | {"num_local_experts": 6, "intermediate_size": 64, "shared_intermediate_size": 96},
    ),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 48,
            "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
}


def disturb(model):
    """Gives an effect to what `save_model` leaves at 0 or 1, or too small to show."""
    for name, values in model.state_dict().items():
        if name.endswith(("layer_scalar", "expert_bias", "proj_bias")):
            values += torch.randn_like(values) * 0.2
        elif name.endswith("ple.conv1d.weight"):
            values += torch.randn_like(values) * 0.5
        elif name.endswith(("conv1d.weight", "conv.conv.weight", "sinks")):
            values *= 5
        elif name.endswith("A_log"):  # so that some heads remember the whole prompt
            values.copy_(torch.linspace(-6, 1, len(values)))
        elif name.endswith("q_norm.weight") and "gemma" in model.config.model_type:  # which scales no score
            values *= 0.25
        elif name.endswith("router.proj.weight"):
            values *= 30
        elif name.endswith("mlp.gate.weight"):  # or else three experts often tie for a place that weighs much
            values *= 3


def break_ties_in_order(model_type):
    """transformers has our rule for an indexer's equal scores, but by default leaves them to `topk`."""
    name = model_type.removesuffix("_text")
    module = import_module(f"transformers.models.{name}.modeling_{name}")
    module.select_topk_indices = partial(module.select_topk_indices, deterministic=True)


def save(folder, family, dtype=torch.bfloat16, model_type=None, **changes):
    model_type, settings = model_type or FAMILIES[family][0], FAMILIES[family][1]
    if "indexer_budget" in settings:
        break_ties_in_order(model_type)
    settings = json.loads(json.dumps(settings | changes))  # transformers edits them
    return save_model(folder, model_type, dtype, edit=disturb, **settings)
