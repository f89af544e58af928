"""What llama.cpp's converter does to each family of decoders."""

import math

from tokenloom._checkpoints.gguf.conventions import (
    ATTENTION,
    EXPERTS,
    HEAD_NORMS,
    LATER_NORMS,
    LLAMA,
    MLP,
    QKV,
    Architecture,
    Count,
    Keys,
    Positive,
    Settings,
    Size,
    layer_names,
    llama_layer,
    llama_settings,
    row_count,
    window_of,
)
from tokenloom._protocol.errors import StartupError

_FUSED = llama_layer(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
_GPT2 = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
} | layer_names(
    "h",
    attn_norm="ln_1",
    attn_qkv="attn.c_attn",
    attn_output="attn.c_proj",
    ffn_norm="ln_2",
    ffn_up="mlp.c_fc",
    ffn_down="mlp.c_proj",
)
_QWEN35 = (
    LLAMA
    | HEAD_NORMS
    | llama_layer(
        post_attention_norm="post_attention_layernorm",
        attn_qkv="linear_attn.in_proj_qkv",
        attn_gate="linear_attn.in_proj_z",
        ssm_alpha="linear_attn.in_proj_a",
        ssm_beta="linear_attn.in_proj_b",
        ssm_conv1d="linear_attn.conv1d",
        ssm_norm="linear_attn.norm",
        ssm_out="linear_attn.out_proj",
        ssm_a="linear_attn.rates",  # -exp(A_log)
        **{"ssm_dt.bias": "linear_attn.dt_bias"},
    )
    | {
        "blk.nextn.eh_proj": "mtp.fc",
        "blk.nextn.enorm": "mtp.pre_fc_norm_embedding",
        "blk.nextn.hnorm": "mtp.pre_fc_norm_hidden",
        "blk.nextn.shared_head_norm": "mtp.norm",
        "blk.nextn.shared_head_head": "mtp.lm_head",
        "blk.nextn.embed_tokens": "mtp.embed_tokens",
    }
)
_QWEN35_EXPERTS = EXPERTS | llama_layer(
    ffn_gate_up_exps="mlp.experts.{expert}.{half}_proj",
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
    ffn_gate_shexp="mlp.shared_expert.gate_proj",
    ffn_up_shexp="mlp.shared_expert.up_proj",
    ffn_down_shexp="mlp.shared_expert.down_proj",
)
_GEMMA3 = LLAMA | HEAD_NORMS | LATER_NORMS
_GEMMA4 = (
    _GEMMA3
    | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    | llama_layer(
        inp_gate="per_layer_input_gate",
        proj="per_layer_projection",
        post_norm="post_per_layer_input_norm",
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        post_ffw_norm_1="post_feedforward_layernorm_1",
        post_ffw_norm_2="post_feedforward_layernorm_2",
        ffn_gate_inp="router.proj",
        ffn_gate_up_exps="experts.{expert}.{half}_proj",
        ffn_gate_exps="experts.{expert}.gate_proj",
        ffn_up_exps="experts.{expert}.up_proj",
        ffn_down_exps="experts.{expert}.down_proj",
        **{
            "layer_output_scale.weight": "layer_scalar",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",  # with any NVFP4 scale folded in
        },
    )
)
_LFM2 = (
    LLAMA
    | {"token_embd_norm": "model.embedding_norm"}
    | llama_layer(
        attn_norm="operator_norm",
        attn_q_norm="self_attn.q_layernorm",
        attn_k_norm="self_attn.k_layernorm",
        attn_output="self_attn.out_proj",
        ffn_norm="ffn_norm",
        ffn_gate="feed_forward.w1",
        ffn_up="feed_forward.w3",
        ffn_down="feed_forward.w2",
        **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
    )
)
_LFM2_EXPERTS = llama_layer(
    ffn_gate_inp="feed_forward.gate",
    ffn_gate_exps="feed_forward.experts.{expert}.w1",
    ffn_up_exps="feed_forward.experts.{expert}.w3",
    ffn_down_exps="feed_forward.experts.{expert}.w2",
    **{"exp_probs_b.bias": "feed_forward.expert_bias"},
)
_GPT_OSS = (
    LLAMA
    | EXPERTS
    | llama_layer(
        post_attention_norm="post_attention_layernorm",
        ffn_gate_inp="mlp.router",
        **{"attn_sinks.weight": "self_attn.sinks"},
    )
)
_GRANITE_EXPERTS = llama_layer(
    ffn_gate_inp="block_sparse_moe.router",
    **{
        f"ffn_{name}_exps": f"block_sparse_moe.experts.{{expert}}.{name}_proj"
        for name in ("gate", "up", "down")
    },
    **{f"ffn_{name}_shexp": f"shared_mlp.{name}_proj" for name in ("gate", "up", "down")},
)
_GATED_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
_SHORT_CONVOLUTION = ("shortconv.conv", "shortconv.in_proj", "shortconv.out_proj")
_GPT_OSS_BIASED = (*ATTENTION, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_SENTENCE_LAYERS = {"dense_2": "2_Dense.linear", "dense_3": "3_Dense.linear"}
_STILL = 1e29  # a frequency whose divisor is above this does not turn


def _smollm3(keys: Keys) -> Settings:
    return llama_settings(keys) | {
        "no_rope_layer_interval": 4
    }  # the file does not say, and llama.cpp assumes it too


def _experts(keys: Keys) -> Settings:
    return {
        "num_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _qwen3_moe(keys: Keys) -> Settings:
    return llama_settings(keys) | _experts(keys)


def _with_sections(keys: Keys) -> Settings:
    """Llama's settings, and how many of the rope's frequencies follow each axis of an image."""
    settings, sections = llama_settings(keys), keys("rope.dimension_sections", list[Size], [])
    return settings | {"rope_scaling": (settings["rope_scaling"] or {}) | {"mrope_section": sections}}


def _qwen3_vl(keys: Keys) -> Settings:
    return _with_sections(keys) | {"num_deepstack_layers": keys("n_deepstack_layers", Size, 0)}


def _qwen3_vl_moe(keys: Keys) -> Settings:
    return _qwen3_vl(keys) | _experts(keys)


def _qwen35(keys: Keys) -> Settings:
    value_heads = keys("ssm.time_step_rank")
    recurs = [keys.has_tensor(f"blk.{index}.ssm_a") for index in range(keys.layer_count)]
    if any(keys.has_tensor(f"blk.{index}.attn_qkv.weight") and not each for index, each in enumerate(recurs)):
        keys.refuse("has a fused attn_qkv in a layer of full attention")
    return _with_sections(keys) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_value_head_dim": keys("ssm.inner_size") // value_heads,
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_cycles_key_heads": True,
        "mtp_num_hidden_layers": keys("block_count") - keys.layer_count,
    }


def _qwen35_moe(keys: Keys) -> Settings:
    shared = keys("expert_shared_feed_forward_length")
    return (
        _qwen35(keys)
        | _experts(keys)
        | {"shared_expert_intermediate_size": shared, "intermediate_size": shared}
    )


def _gemma3(keys: Keys) -> Settings:
    settings = llama_settings(keys)
    is_27b = keys("block_count") == 62  # which alone scales by another size, and the file does not say so
    width = keys("embedding_length") / keys("attention.head_count") if is_27b else settings["head_dim"]
    return settings | {
        "query_pre_attn_scalar": width,
        "sliding_window": window_of(keys),
        "sliding_window_pattern": keys("attention.sliding_window_pattern", Count, 6)
        if window_of(keys)
        else 1,
        "rope_local_base_freq": keys("rope.freq_base_swa", Positive, 10000.0),
        "final_logit_softcapping": keys("final_logit_softcapping", float, None),
    }


def _embedding_gemma(keys: Keys) -> Settings:
    return _gemma3(keys) | {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}


def _gemma4(keys: Keys) -> Settings:
    slides = keys.by_layer("attention.sliding_window_pattern", bool)
    dims = {False: keys("attention.key_length"), True: keys("attention.key_length_swa")}
    if keys("rope.dimension_count_swa", Count, dims[True]) != dims[True] or keys(
        "rope.scaling.factor", float, 0
    ):
        keys.refuse("is a gemma4 with a partial or scaled rope")
    divisors = keys.model.factors("rope_freqs.weight") if keys.has_tensor("rope_freqs.weight") else [1.0]
    turning = divisors.count(1)
    if any(each < _STILL for each in divisors[turning:]):
        keys.refuse("has a rope_freqs.weight that is not a proportional rope")
    heads, inner = (
        keys.by_layer("attention.head_count_kv", Count),
        keys.by_layer("feed_forward_length", Count),
    )
    first_global = slides.index(False) if False in slides else 0
    has_experts = keys.has_tensor("blk.0.ffn_gate_inp.weight")
    own_inputs = keys("embedding_length_per_layer_input", Size, 0)
    return {
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_key_value_heads": heads[0],
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon", Positive),
        "attention_bias": keys.has_bias(*ATTENTION),
        "is_causal": keys("attention.causal", bool, True),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": keys("attention.sliding_window"),
        "per_layer_config": {
            str(index): {"head_dim": dims[each], "num_key_value_heads": heads[index]}
            for index, each in enumerate(slides)
        },
        "attention_k_eq_v": not any(
            keys.has_tensor(f"blk.{first_global}.attn_{name}.weight") for name in ("v", "qkv")
        ),
        "num_kv_shared_layers": keys("attention.shared_kv_layers", Size, 0),
        "hidden_size_per_layer_input": own_inputs,
        # The file does not say. Of the published models, only the E ones read an image causally.
        "use_bidirectional_attention": None if own_inputs else "vision",
        "vocab_size_per_layer_input": row_count(keys.model, "token_embd.weight"),
        "final_logit_softcapping": keys("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": keys("rope.freq_base_swa", Positive, 1e4)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": keys("rope.freq_base", Positive, 1e6),
                "partial_rotary_factor": math.nextafter(turning / len(divisors), 1),  # it is rounded down
            },
        },
        "enable_moe_block": has_experts,
    } | (_experts(keys) | {"top_k_experts": keys("expert_used_count")} if has_experts else {})


def _lfm2(keys: Keys) -> Settings:
    if window_of(keys):
        keys.refuse("is an LFM2 with sliding windows")
    heads = keys.by_layer("attention.head_count_kv", Size)
    return llama_settings(keys) | {
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "conv_L_cache": keys("shortconv.l_cache"),
        "conv_bias": keys.has_bias(*_SHORT_CONVOLUTION),
        "block_auto_adjust_ff_dim": False,  # the converter has done it
    }


def _lfm2_moe(keys: Keys) -> Settings:
    return (
        _lfm2(keys)
        | _experts(keys)
        | {
            "num_dense_layers": keys("leading_dense_block_count", Size),
            "use_expert_bias": keys.has_bias("exp_probs_b"),
            "routed_scaling_factor": keys("expert_weights_scale", float, 0.0) or 1.0,
        }
    )


def _gpt_oss(keys: Keys) -> Settings:
    settings = llama_settings(keys) | _experts(keys) | {"sliding_window": keys("attention.sliding_window")}
    # The file does not record that the published models leave the ends of YaRN's ramp unrounded.
    scaling = (settings["rope_scaling"] or {"rope_type": "default"}) | {"truncate": False}
    return settings | {"rope_scaling": scaling}


def _granite(keys: Keys) -> Settings:
    if not keys("rope.scaling.finetuned", bool, True):
        keys.refuse("is a Granite without a rope")
    settings = llama_settings(keys)
    if keys.has_tensor("blk.0.ffn_up.weight"):  # for Granite 4.0, the key gives its absent experts' size
        settings["intermediate_size"] = row_count(keys.model, "blk.0.ffn_up.weight")
    return settings | {
        "attention_multiplier": keys("attention.scale", Positive, 1 / math.sqrt(settings["head_dim"])),
        "embedding_multiplier": keys("embedding_scale", Positive, 1.0),
        "residual_multiplier": keys("residual_scale", Positive, 1.0),
        "logits_scaling": keys("logit_scale", Positive, 1.0),
    }


def _granite_moe(keys: Keys) -> Settings:
    return _granite(keys) | {
        "num_local_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "shared_intermediate_size": keys("expert_shared_feed_forward_length", Size, 0),
    }


def _mistral3(keys: Keys) -> Settings:
    settings = llama_settings(keys)
    scaling = {
        "rope_type": "default",
        "original_max_position_embeddings": keys("context_length"),
        "llama_4_scaling_beta": keys("attention.temperature_scale", float, 0.0),
        "mscale": 1.0,  # the file does not say, and llama.cpp assumes it too
        "mscale_all_dim": keys("rope.scaling.yarn_log_multiplier", float, 0.0),
    }
    return settings | {"rope_scaling": scaling | (settings["rope_scaling"] or {})}


def _phi3(keys: Keys) -> Settings:
    settings = llama_settings(keys)
    original = (settings["rope_scaling"] or {}).get("original_max_position_embeddings")
    return settings | {"sliding_window": window_of(keys), "original_max_position_embeddings": original}


def _olmo2(keys: Keys) -> Settings:
    if window_of(keys):
        raise StartupError(
            f"{keys.model.path} is an olmo2 with sliding windows (Olmo 3), which is not supported."
        )
    return llama_settings(keys)


def _gpt2(keys: Keys) -> Settings:
    return {
        "n_inner": keys("feed_forward_length"),
        "layer_norm_epsilon": keys("attention.layer_norm_epsilon", Positive),
    }


DECODERS = {
    "llama": Architecture("llama", LLAMA, llama_settings, pairs_rope=True),  # Mistral and SmolVLM's text too
    "mistral3": Architecture("ministral3", LLAMA, _mistral3, pairs_rope=True),
    "smollm3": Architecture("smollm3", LLAMA, _smollm3, pairs_rope=True),
    "qwen2": Architecture("qwen2", LLAMA, llama_settings, biased=(*QKV, *MLP)),
    "qwen3": Architecture("qwen3", LLAMA | HEAD_NORMS | {"cls.output": "score"}, llama_settings),
    "qwen3moe": Architecture("qwen3_moe", LLAMA | HEAD_NORMS | EXPERTS, _qwen3_moe),
    "qwen3vl": Architecture("qwen3_vl", LLAMA | HEAD_NORMS, _qwen3_vl),
    "qwen3vlmoe": Architecture("qwen3_vl_moe", LLAMA | HEAD_NORMS | EXPERTS, _qwen3_vl_moe),
    "qwen35": Architecture("qwen3_5_text", _QWEN35, _qwen35, shifts_norms=True, biased=_GATED_ATTENTION),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", _QWEN35 | _QWEN35_EXPERTS, _qwen35_moe, shifts_norms=True, biased=_GATED_ATTENTION
    ),
    "gemma3": Architecture("gemma3_text", _GEMMA3, _gemma3, shifts_norms=True),
    "gemma-embedding": Architecture(
        "gemma3_text", _GEMMA3 | _SENTENCE_LAYERS, _embedding_gemma, shifts_norms=True
    ),
    "gemma4": Architecture("gemma4_text", _GEMMA4, _gemma4, biased=ATTENTION),
    "lfm2": Architecture("lfm2", _LFM2, _lfm2, biased=_SHORT_CONVOLUTION),
    "lfm2moe": Architecture("lfm2_moe", _LFM2 | _LFM2_EXPERTS, _lfm2_moe, biased=_SHORT_CONVOLUTION),
    "gpt-oss": Architecture("gpt_oss", _GPT_OSS, _gpt_oss, biased=_GPT_OSS_BIASED),
    "granite": Architecture("granite", LLAMA, _granite, pairs_rope=True),
    "granitemoe": Architecture("granitemoeshared", LLAMA | _GRANITE_EXPERTS, _granite_moe, pairs_rope=True),
    "olmo2": Architecture("olmo2", LLAMA | HEAD_NORMS | LATER_NORMS, _olmo2),
    "phi3": Architecture("phi3", LLAMA | _FUSED, _phi3),
    "gpt2": Architecture("gpt2", _GPT2, _gpt2, biased=None),
}
