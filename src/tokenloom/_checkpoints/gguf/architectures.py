"""What llama.cpp's converter did to each family, so that it can be undone.

An architecture is one entry of `_ARCHITECTURES`: its `model_type`, transformers' name for each of its
tensors, and the lines of config.json that are its own.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from tokenloom._checkpoints.gguf.model import GgufModel
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import FAMILIES

Settings = dict[str, Any]

_Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]

_TENSOR = re.compile(r"(?:blk\.(0|[1-9]\d*)\.)?(.+)\.(weight|bias|scale|input_scale)", re.ASCII)
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_NO_POOLING, _RANKING = 0, 4


class _Keys:
    """The metadata under the architecture's name."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self._prefix = model.get("general.architecture", str)

    def __call__(self, key: str, kind: Any = _Count, *default: Any) -> Any:
        return self.model.get(f"{self._prefix}.{key}", kind, *default)

    def has_tensor(self, name: str) -> bool:
        return name in self.model.tensors


@dataclass(frozen=True)
class Architecture:
    model_type: str
    names: Mapping[str, str]  # by GGUF's, which begin `blk.` in a layer; `{expert}` unstacks a tensor
    settings: Callable[[_Keys], Settings]
    pairs_rope: bool = False  # the rows of Q and K are reordered, so that the rope turns neighbours
    shifts_norms: bool = False  # 1 is added to each norm's weights


def _layer(prefix: str, **names: str) -> dict[str, str]:
    return {f"blk.{theirs}": f"{prefix}.{{layer}}.{ours}" for theirs, ours in names.items()}


def _llama_layer(**names: str) -> dict[str, str]:
    return _layer("model.layers", **names)


_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
} | _llama_layer(
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_output="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
_HEAD_NORMS = _llama_layer(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
_LATER_NORMS = _llama_layer(
    ffn_norm="pre_feedforward_layernorm",
    post_attention_norm="post_attention_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_EXPERTS = _llama_layer(
    ffn_gate_inp="mlp.gate",
    ffn_gate_exps="mlp.experts.{expert}.gate_proj",
    ffn_up_exps="mlp.experts.{expert}.up_proj",
    ffn_down_exps="mlp.experts.{expert}.down_proj",
)
_FUSED = _llama_layer(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
_GPT2 = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"} | _layer(
    "h",
    attn_norm="ln_1",
    attn_qkv="attn.c_attn",
    attn_output="attn.c_proj",
    ffn_norm="ln_2",
    ffn_up="mlp.c_fc",
    ffn_down="mlp.c_proj",
)
_ENCODER = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls.output": "classifier",
}
_BERT = {"cls": "bert.pooler.dense"} | _layer(
    "encoder.layer",
    attn_q="attention.self.query",
    attn_k="attention.self.key",
    attn_v="attention.self.value",
    attn_output="attention.output.dense",
    attn_output_norm="attention.output.LayerNorm",
    ffn_up="intermediate.dense",
    ffn_down="output.dense",
    layer_output_norm="output.LayerNorm",
)
_DISTILBERT = {"cls": "pre_classifier"} | _layer(
    "transformer.layer",
    attn_q="attention.q_lin",
    attn_k="attention.k_lin",
    attn_v="attention.v_lin",
    attn_output="attention.out_lin",
    attn_output_norm="sa_layer_norm",
    ffn_up="ffn.lin1",
    ffn_down="ffn.lin2",
    layer_output_norm="output_layer_norm",
)


def _llama(keys: _Keys) -> Settings:
    heads = keys("attention.head_count")
    dim = keys("attention.key_length", _Count, max(keys("embedding_length") // heads, 1))
    return {
        "num_key_value_heads": keys("attention.head_count_kv", _Count, heads),
        "head_dim": dim,
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon", _Positive),
        "attention_bias": keys.has_tensor("blk.0.attn_q.bias"),
        "mlp_bias": keys.has_tensor("blk.0.ffn_down.bias"),
        "is_causal": keys("attention.causal", bool, True),
        "partial_rotary_factor": keys("rope.dimension_count", _Count, dim) / dim,
        "rope_theta": keys("rope.freq_base", _Positive, 10000.0),
        "rope_scaling": _rope_scaling(keys),
    }


def _rope_scaling(keys: _Keys) -> Settings | None:
    factor = keys("rope.scaling.factor", float, keys("rope.scale_linear", float, 0.0))
    kind = keys("rope.scaling.type", str, "linear") if factor else "none"
    original = keys("rope.scaling.original_context_length", _Count, keys("context_length"))
    # Llama 3's scaling is stored as a divisor for each frequency, which is what longrope has too.
    if name := next(filter(keys.has_tensor, _ROPE_TENSORS), None):
        if kind not in ("none", "longrope"):
            raise StartupError(
                f"{keys.model.path} has both {name} and {kind!r} scaling, which is not supported."
            )
        return {
            "rope_type": "longrope",
            "short_factor": keys.model.factors(name),
            "attention_factor": keys("rope.scaling.attn_factor", _Positive, 1.0),
            "original_max_position_embeddings": keys("context_length") if "freqs" in name else original,
        }
    if kind == "none":
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = original
        scaling["beta_fast"] = keys("rope.scaling.yarn_beta_fast", _Positive, 32.0)
        scaling["beta_slow"] = keys("rope.scaling.yarn_beta_slow", _Positive, 1.0)
        # The converter writes either of two settings here. One dampens YaRN's own gain, which is above 1,
        # and the other replaces it.
        gain = keys("rope.scaling.yarn_attn_factor", _Positive, 1.0)
        scaling["attention_factor" if gain > 1 else "attn_factor"] = gain
    return scaling


def _window(keys: _Keys) -> int | None:
    return keys("attention.sliding_window", _Size, 0) or None


def _smollm3(keys: _Keys) -> Settings:
    return _llama(keys) | {"no_rope_layer_interval": 4}  # the file does not say, and llama.cpp assumes it too


def _qwen3_moe(keys: _Keys) -> Settings:
    return _llama(keys) | {
        "num_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma3(keys: _Keys) -> Settings:
    settings = _llama(keys)
    is_27b = keys("block_count") == 62  # which alone scales by another size, and the file does not say so
    width = keys("embedding_length") / keys("attention.head_count") if is_27b else settings["head_dim"]
    return settings | {
        "query_pre_attn_scalar": width,
        "sliding_window": _window(keys),
        "sliding_window_pattern": keys("attention.sliding_window_pattern", _Count, 6) if _window(keys) else 1,
        "rope_local_base_freq": keys("rope.freq_base_swa", _Positive, 10000.0),
        "final_logit_softcapping": keys("final_logit_softcapping", float, None),
    }


def _phi3(keys: _Keys) -> Settings:
    settings = _llama(keys)
    original = (settings["rope_scaling"] or {}).get("original_max_position_embeddings")
    return settings | {"sliding_window": _window(keys), "original_max_position_embeddings": original}


def _olmo2(keys: _Keys) -> Settings:
    if _window(keys):
        raise StartupError(
            f"{keys.model.path} is an olmo2 with sliding windows (Olmo 3), which is not supported."
        )
    return _llama(keys)


def _gpt2(keys: _Keys) -> Settings:
    return {
        "n_inner": keys("feed_forward_length"),
        "layer_norm_epsilon": keys("attention.layer_norm_epsilon", _Positive),
    }


def _bert(keys: _Keys) -> Settings:
    """RoBERTa and XLM-R are BERTs here: the converter drops the rows before their first position."""
    if keys.has_tensor("cls.output.weight") and not keys.has_tensor("cls.weight"):
        raise StartupError(
            f"{keys.model.path} is a BERT classifier whose pooler the converter left out, so its scores "
            "would be wrong; serve the original checkpoint."
        )
    has_types = keys.has_tensor("token_types.weight")
    return {
        "type_vocab_size": _rows(keys.model, "token_types.weight") if has_types else 0,
        "max_position_embeddings": _rows(keys.model, "position_embd.weight"),
        "layer_norm_eps": keys("attention.layer_norm_epsilon", _Positive),
    }


_ARCHITECTURES = {
    "llama": Architecture("llama", _LLAMA, _llama, pairs_rope=True),  # Mistral and SmolVLM's text too
    "smollm3": Architecture("smollm3", _LLAMA, _smollm3, pairs_rope=True),
    "qwen2": Architecture("qwen2", _LLAMA, _llama),
    "qwen3": Architecture("qwen3", _LLAMA | _HEAD_NORMS | {"cls.output": "score"}, _llama),
    "qwen3moe": Architecture("qwen3_moe", _LLAMA | _HEAD_NORMS | _EXPERTS, _qwen3_moe),
    "gemma3": Architecture("gemma3_text", _LLAMA | _HEAD_NORMS | _LATER_NORMS, _gemma3, shifts_norms=True),
    "olmo2": Architecture("olmo2", _LLAMA | _HEAD_NORMS | _LATER_NORMS, _olmo2),
    "phi3": Architecture("phi3", _LLAMA | _FUSED, _phi3),
    "gpt2": Architecture("gpt2", _GPT2, _gpt2),
    "bert": Architecture("bert", _ENCODER | _BERT, _bert),
}
"""By `general.architecture`."""


def architecture_of(model: GgufModel) -> Architecture:
    name = model.get("general.architecture", str)
    if model.get("general.type", str, "model") == "adapter":
        raise StartupError(f"{model.path} is an adapter, not a model; adapters are read in PEFT's format.")
    if name not in _ARCHITECTURES:
        raise StartupError(
            f"The architecture {name[:80]!r} of {model.path} is not supported; tokenloom reads GGUF files of "
            f"{', '.join(_ARCHITECTURES)}."
        )
    if name == "bert" and "token_types.weight" not in model.tensors:  # nothing else tells DistilBERT apart
        return replace(_ARCHITECTURES[name], model_type="distilbert", names=_ENCODER | _DISTILBERT)
    return _ARCHITECTURES[name]


def tensor_names(model: GgufModel) -> dict[str, str]:
    """transformers' name for each weight and bias. Refuses a tensor that the family has no place for."""
    architecture, layers, names = architecture_of(model), _Keys(model)("block_count"), {}
    for name in model.tensors:
        if name in _ROPE_TENSORS:
            continue
        layer, stem, kind = parts.groups() if (parts := _TENSOR.fullmatch(name)) else (None, "", "")
        ours = architecture.names.get(stem if layer is None else f"blk.{stem}")
        is_known = (
            ours is not None and ("{layer}" in ours) == (layer is not None) and int(layer or 0) < layers
        )
        if is_known and kind in ("scale", "input_scale"):  # the second is for GPUs that round the inputs
            weight = model.tensors.get(f"{name.removesuffix(kind)}weight")
            if weight and weight.type.name == "NVFP4":
                continue
        elif is_known and ours:
            names[name] = f"{ours.replace('{layer}', layer or '')}.{kind}"
            continue
        raise StartupError(
            f"{model.path} has the tensor {name!r}, which is not supported in a {architecture.model_type} "
            f"model of {layers} layers."
        )
    return names


def head_counts(model: GgufModel) -> dict[str, int]:
    """By the name of the projection."""
    keys = _Keys(model)
    queries = keys("attention.head_count")
    return {"attn_q": queries, "attn_k": keys("attention.head_count_kv", _Count, queries)}


def pooling_mode(model: GgufModel) -> str | None:
    """As sentence-transformers names it."""
    kind = _Keys(model)("pooling_type", int, _NO_POOLING)
    if kind not in (_NO_POOLING, _RANKING, *_POOLING):
        raise StartupError(f"The pooling_type {kind} of {model.path} is not supported.")
    return None if "cls.output.weight" in model.tensors else _POOLING.get(kind)


def config_of(model: GgufModel) -> Settings:
    """config.json, but for its special tokens."""
    architecture, keys = architecture_of(model), _Keys(model)
    kind = architecture.model_type
    settings = {
        "model_type": kind,
        "architectures": [FAMILIES[kind].architecture or f"{kind.capitalize()}Model"],
        "vocab_size": _rows(model, "token_embd.weight"),
        "hidden_size": keys("embedding_length"),
        "intermediate_size": keys("feed_forward_length"),
        "num_hidden_layers": keys("block_count"),
        "num_attention_heads": keys("attention.head_count"),
        "max_position_embeddings": keys("context_length"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }
    if keys.has_tensor("cls.output.weight"):
        settings["architectures"] = [f"{kind.capitalize()}ForSequenceClassification"]
        settings["num_labels"] = _rows(model, "cls.output.weight")
        settings["id2label"] = dict(enumerate(keys("classifier.output_labels", list[str], [])))
    return settings | architecture.settings(keys)


def _rows(model: GgufModel, name: str) -> int:
    """A matrix of one row is stored as a vector."""
    shape = model.shape(name)
    return shape[0] if len(shape) > 1 else 1
