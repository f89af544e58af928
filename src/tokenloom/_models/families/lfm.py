"""LFM2 and LFM3: a short gated convolution in most layers, and attention in the rest."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Activate, Add, Experts, Multiply, MultiplyRuns, Op, split
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Count, Model, Positive, Settings, by_layer, text_settings, with_defaults
from tokenloom._models.rope import read_layer_rope
from tokenloom._protocol.errors import StartupError

_Block = Callable[[Layer, Op], Op]

_SLIDING, _FULL = "sliding_attention", "full_attention"
_MLP = ("w1", "w3", "w2")
_DEFAULTS = {
    "vocab_size": 65536,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_RENAMED = {
    "norm_eps": "rms_norm_eps",
    "tie_embedding": "tie_word_embeddings",
    "block_ff_dim": "intermediate_size",
}
_LFM3 = {"vocab_size": 128000, "num_key_value_heads": 4, "head_dim": 128}
_LFM3_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


class _Lfm2(msgspec.Struct):
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None
    conv_L_cache: Count = 3
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    def inner(self, size: int) -> int:
        if not self.block_auto_adjust_ff_dim:
            return size
        size = int(2 * size / 3)
        if self.block_ffn_dim_multiplier is None:
            return size
        return (
            -(-int(self.block_ffn_dim_multiplier * size) // self.block_multiple_of) * self.block_multiple_of
        )


class _Mixture(msgspec.Struct):
    num_dense_layers: Annotated[int, msgspec.Meta(ge=0)] = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0


class _Lfm3(msgspec.Struct):
    layer_types: list[Literal["conv", "full_attention", "sliding_attention"]] | None = None
    conv_L_cache: Count = 7
    conv_bias: bool = False
    sliding_window: Count | None = 256
    use_sandwich_norm: bool = True
    use_attention_gate: bool = True


def describe_lfm2(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder = Decoder(_text(settings, "lfm2"), checkpoint)
    inner = msgspec.convert(decoder.settings, _Lfm2).inner(decoder.config.intermediate_size)
    return _stack_lfm2(decoder, partial(_mlp, inner=inner))


def describe_lfm2_moe(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder, config = Decoder(_text(settings, "lfm2_moe"), checkpoint), msgspec.convert(settings, _Mixture)
    count = config.num_experts

    def mixture(layer: Layer, x: Op) -> Op:
        if layer.index < config.num_dense_layers:
            return _mlp(layer, x)
        route = replace(
            layer.route("feed_forward.gate", x, count, config.num_experts_per_tok, config.norm_topk_prob),
            scoring="sigmoid",
            choice_bias=(
                layer.tensors.vector("feed_forward.expert_bias", count) if config.use_expert_bias else None
            ),
            epsilon=1e-6,
            gains=np.full(count, config.routed_scaling_factor, np.float32),
        )
        experts = layer.experts("feed_forward.experts", count, config.moe_intermediate_size, _MLP)
        return Experts("experts", x, route, experts)

    return _stack_lfm2(decoder, mixture)


def describe_lfm3(settings: Settings, checkpoint: Checkpoint) -> Model:
    settings = with_defaults(_text(settings, "lfm3", _LFM3), {"rope_parameters": _LFM3_ROPES})
    decoder = Decoder(
        settings, checkpoint, rope_of=partial(read_layer_rope, layer_type=_FULL), partial_rope=True
    )
    config, count = msgspec.convert(settings, _Lfm3), decoder.config.num_hidden_layers
    usual = [_FULL if i % 4 == 2 else _SLIDING if i % 4 == 0 and i else "conv" for i in range(count)]
    kinds = by_layer(config.layer_types or usual, count)

    def operator(layer: Layer, x: Op) -> Op:
        kind = kinds[layer.index]
        if kind == "conv":
            return _convolution(layer, x, config)
        queries, keys, values = layer.qkv(x)
        attended: Op = layer.attend(
            layer.normalize("self_attn.q_norm", queries, layer.dim),
            layer.normalize("self_attn.k_norm", keys, layer.dim),
            values,
            read_layer_rope(decoder.settings, kind).rope(layer.dim),
            config.sliding_window if kind == _SLIDING else None,
        )
        if config.use_attention_gate:
            name = "g_proj" if "self_attn.g_proj.weight" in layer.tensors else "gate_proj"  # as published
            gates = layer.linear("head gates", f"self_attn.{name}", x, decoder.queries)
            attended = MultiplyRuns(attended, Activate(gates, "sigmoid"))
        return layer.out(attended)

    return _stack(decoder, operator, _mlp, config.use_sandwich_norm)


def _stack_lfm2(decoder: Decoder, feed_forward: _Block) -> Model:
    config, count = msgspec.convert(decoder.settings, _Lfm2), decoder.config.num_hidden_layers
    attending = range(count) if config.full_attn_idxs is None else config.full_attn_idxs
    kinds = by_layer(config.layer_types or [_FULL if i in attending else "conv" for i in range(count)], count)

    def operator(layer: Layer, x: Op) -> Op:
        if kinds[layer.index] == "conv":
            return _convolution(layer, x, config)
        queries, keys, values = layer.qkv(x, biased=False)
        queries = layer.normalize("self_attn.q_layernorm", queries, layer.dim)
        keys = layer.normalize("self_attn.k_layernorm", keys, layer.dim)
        return layer.linear(
            "out", "self_attn.out_proj", layer.attend(queries, keys, values, decoder.rope), x.width
        )

    return _stack(decoder, operator, feed_forward)


def _stack(
    decoder: Decoder, operator: _Block, feed_forward: _Block, normalizes_results: bool = False
) -> Model:
    def apply(layer: Layer, x: Op) -> Op:
        for name, block in ("operator", operator), ("ffn", feed_forward):
            result = block(layer, layer.normalize(f"{name}_norm", x))
            x = Add(x, layer.normalize(f"post_{name}_norm", result) if normalizes_results else result)
        return x

    return decoder.stack(apply, final_norm="embedding_norm")


def _convolution(layer: Layer, x: Op, config: _Lfm2 | _Lfm3) -> Op:
    projected = layer.linear("conv in", "conv.in_proj", x, 3 * x.width, config.conv_bias)
    before, after, values = split(projected, [x.width] * 3)
    mixed = layer.convolve("conv.conv", Multiply(before, values), config.conv_L_cache, config.conv_bias)
    return layer.linear("conv out", "conv.out_proj", Multiply(mixed, after), x.width, config.conv_bias)


def _mlp(layer: Layer, x: Op, inner: int | None = None) -> Op:
    return layer.mlp(x, name="feed_forward", inner=inner, parts=_MLP)


def _text(settings: Settings, model_type: str, defaults: Settings | None = None) -> Settings:
    """Under Llama's names. The activation is fixed."""
    nested = msgspec.convert(settings.get("text_config") or {}, Settings)
    if (kind := nested.get("model_type", model_type)) != model_type:
        raise StartupError(
            f"The model_type {kind!r} in text_config is not supported; it must be {model_type}."
        )
    text = text_settings(settings)
    renamed = {ours: text[theirs] for theirs, ours in _RENAMED.items() if theirs in text}
    return _DEFAULTS | (defaults or {}) | text | renamed | {"hidden_act": "silu"}
