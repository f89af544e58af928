"""Gemma 4's text model, and EmbeddingGemma 2, which is built of its blocks.

Beyond Gemma 3, global layers have heads of their own, and the last layers may read earlier ones' KV. Each
layer may have an input of its own, and experts beside its MLP.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import (
    Activate,
    Add,
    Attend,
    Columns,
    Experts,
    Linear,
    Lookup,
    Multiply,
    Norm,
    Normalize,
    Op,
    Rope,
    Rotate,
    Scale,
    StoreKv,
    split,
)
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Count, Model, Positive, Settings, by_layer, text_settings, with_defaults
from tokenloom._models.rope import read_layer_rope
from tokenloom._models.towers.gemma4 import open_tower
from tokenloom._protocol.errors import StartupError

_Size = Annotated[int, msgspec.Meta(ge=0)]

_SLIDING, _FULL = "sliding_attention", "full_attention"
_DEFAULTS = {
    "vocab_size": 262144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_UNIFIED = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_EMBEDDER = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "max_position_embeddings": 262144,
    "hidden_size_per_layer_input": 512,
}
_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class _Config(msgspec.Struct):
    sliding_window: Count = 512
    sliding_window_pattern: Count = 6
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    # Newer configs have the last of these three in place of the others.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[Annotated[str, msgspec.Meta(pattern="^[0-9]{1,9}$")], _Heads] | None = None
    attention_k_eq_v: bool = False  # in global layers
    num_kv_shared_layers: _Size = 0
    use_double_wide_mlp: bool = False  # in the layers that share
    use_bidirectional_attention: Literal["vision"] | None = None
    hidden_size_per_layer_input: _Size | None = 256
    vocab_size_per_layer_input: _Size = 262144
    enable_moe_block: bool = False
    final_logit_softcapping: Positive | None = None
    embedding_dim: Count = 768


class _Mixture(msgspec.Struct):
    num_experts: Count
    top_k_experts: Count
    moe_intermediate_size: Count


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    return _Blocks(text_settings(settings), checkpoint).stack()


def describe_unified(settings: Settings, checkpoint: Checkpoint) -> Model:
    absent = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return _Blocks(_UNIFIED | text_settings(settings) | absent, checkpoint).stack()


def describe_embedder(settings: Settings, checkpoint: Checkpoint) -> Model:
    ropes = {"rope_parameters": _ROPES | {_FULL: {"rope_theta": 1e6}}}
    blocks = _Blocks(with_defaults(_EMBEDDER | text_settings(settings), ropes), checkpoint, embeds=True)
    model, width = blocks.stack(), blocks.config.embedding_dim
    projection = blocks.decoder.tensors.projection("embedding_projection", width, model.embed.width, False)
    return replace(model, state_projection=projection)


class _Blocks:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, embeds: bool = False) -> None:
        self.config = config = msgspec.convert(settings, _Config)
        self.decoder = decoder = Decoder(
            with_defaults(_DEFAULTS | settings, {"rope_parameters": _ROPES}),
            checkpoint,
            rope_of=partial(read_layer_rope, layer_type=_FULL),
            partial_rope=True,
            activation_option="hidden_activation",
            is_causal=not embeds,
        )
        self._embeds = embeds
        count = decoder.config.num_hidden_layers
        usual = [_SLIDING if (index + 1) % config.sliding_window_pattern else _FULL for index in range(count)]
        self._kinds = [*by_layer(config.layer_types or usual, count)[:-1], _FULL]  # as in transformers
        self._first_sharing = count - config.num_kv_shared_layers
        self._latest_kv: dict[str, StoreKv] = {}  # by kind of layer
        self._embed = decoder.embed(math.sqrt(decoder.config.hidden_size))
        self._inputs = self._layer_inputs(config.hidden_size_per_layer_input or 0)

    def stack(self) -> Model:
        model = self.decoder.stack(self._layer, self._embed)
        cap = self.config.final_logit_softcapping
        return replace(model, logit_cap=cap, takes_embeds=not self._inputs, optional_tower=open_tower)

    def _layer(self, layer: Layer, x: Op) -> Op:
        attended = self._attention(layer, layer.normalize("input_layernorm", x))
        x = Add(x, layer.normalize("post_attention_layernorm", attended))
        is_wide = self.config.use_double_wide_mlp and layer.index >= self._first_sharing
        inner = self.decoder.config.intermediate_size * (2 if is_wide else 1)
        widened = layer.mlp(layer.normalize("pre_feedforward_layernorm", x), inner=inner)
        if self.config.enable_moe_block:
            widened = Add(
                layer.normalize("post_feedforward_layernorm_1", widened),
                layer.normalize("post_feedforward_layernorm_2", self._experts(layer, x)),
            )
        x = Add(x, layer.normalize("post_feedforward_layernorm", widened))
        if self._inputs:
            x = Add(x, self._gated_input(layer, x, self._inputs[layer.index]))
        return Scale(x, float(layer.tensors.vector("layer_scalar", 1)[0]))

    def _attention(self, layer: Layer, x: Op) -> Op:
        config, kind = self.config, self._kinds[layer.index]
        heads = self._heads(layer.index)
        layer.use_heads(heads.num_key_value_heads or layer.keys, heads.head_dim or layer.dim)
        counts = {"q": self.decoder.queries}
        if layer.index < self._first_sharing:
            counts |= dict.fromkeys("k" if config.attention_k_eq_v and kind == _FULL else "kv", layer.keys)
        biased, widths = self.decoder.config.attention_bias, [count * layer.dim for count in counts.values()]
        parts = [
            layer.tensors.projection(f"self_attn.{name}_proj", width, x.width, biased)
            for name, width in zip(counts, widths, strict=True)
        ]
        queries, *stored = split(Linear("qkv", x, parts), widths)
        rope = read_layer_rope(self.decoder.settings, kind).rope(layer.dim)
        if stored:
            values = Normalize(stored[-1], self._plain_norm(layer.dim))
            self._latest_kv[kind] = StoreKv(_turned(layer, "k_norm", stored[0], rope), values, layer.dim)
        kv = self._latest_kv.get(kind)
        if kv is None or (kv.heads, kv.dim) != (layer.keys, layer.dim):
            raise StartupError(
                f"num_kv_shared_layers in config.json leaves layer {layer.index} no layer like it to read."
            )
        # The embedder's window is how far a query sees on each side.
        window = config.sliding_window + self._embeds if kind == _SLIDING else None
        queries = _turned(layer, "q_norm", queries, rope)
        mutual = kind == _SLIDING and config.use_bidirectional_attention == "vision" and not self._embeds
        return layer.out(Attend(queries, kv, 1.0, window, not self._embeds, mutual=mutual))

    def _heads(self, index: int) -> _Heads:
        config = self.config
        if config.per_layer_config is not None:
            return next((own for at, own in config.per_layer_config.items() if int(at) == index), _Heads())
        if self._kinds[index] == _SLIDING:
            return _Heads()
        has_own_count = config.attention_k_eq_v or self._embeds
        return _Heads(config.global_head_dim, config.num_global_key_value_heads if has_own_count else None)

    def _experts(self, layer: Layer, x: Op) -> Op:
        mixture, router = msgspec.convert(self.decoder.settings, _Mixture), layer.tensors.under("router")
        count = mixture.num_experts
        scales = router.vector("scale", x.width) * np.float32(1 / math.sqrt(x.width))
        routed = Normalize(x, Norm(scales, self.decoder.config.rms_norm_eps))
        route = layer.route("router.proj", routed, count, mixture.top_k_experts)
        return Experts(
            "experts",
            layer.normalize("pre_feedforward_layernorm_2", x),
            replace(route, gains=router.vector("per_expert_scale", count)),
            layer.experts("experts", count, mixture.moe_intermediate_size),
            self.decoder.activation,
        )

    def _layer_inputs(self, width: int) -> list[Op]:
        """Each layer's own: a projection of the embedding and, but in the embedder, a second embedding."""
        if not width:
            return []
        decoder, hidden, place = self.decoder, self._embed.width, "ple." if self._embeds else ""
        total = decoder.config.num_hidden_layers * width
        projection = decoder.tensors.projection(f"{place}per_layer_model_projection", total, hidden, False)
        projected = Scale(Linear("layer inputs", self._embed, [projection]), 1 / math.sqrt(hidden))
        inputs: Op = Normalize(projected, decoder.norm(f"{place}per_layer_projection_norm", width))
        if not self._embeds:
            count = self.config.vocab_size_per_layer_input
            if count < decoder.config.vocab_size:
                raise StartupError("vocab_size_per_layer_input in config.json must cover the vocabulary.")
            table = decoder.tensors.tensor("embed_tokens_per_layer.weight", count, total)
            inputs = Scale(Add(inputs, Scale(Lookup(table, "token"), math.sqrt(width))), math.sqrt(0.5))
        return [Columns(inputs, first, width) for first in range(0, total, width)]

    def _gated_input(self, layer: Layer, x: Op, own: Op) -> Op:
        place = "ple_block." if self._embeds else ""
        gates = layer.linear("input gate", f"{place}per_layer_input_gate", x, own.width)
        gated = Multiply(Activate(gates, self.decoder.activation), own)
        projected = layer.linear("input", f"{place}per_layer_projection", gated, x.width)
        return layer.normalize(f"{place}post_per_layer_input_norm", projected)

    def _plain_norm(self, width: int) -> Norm:
        return Norm(np.ones(width, np.float32), self.decoder.config.rms_norm_eps)


def _turned(layer: Layer, norm: str, heads: Op, rope: Rope) -> Op:
    return Rotate(layer.normalize(f"self_attn.{norm}", heads, layer.dim), layer.dim, rope)
