"""Gemma 3's text model: a norm on both sides of each block, and windowed layers with a rope of their own."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

import msgspec

from tokenloom._backends.graph import Graph, Heads, Norm, Rope, Value, Weight
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._models.decoder import Count
from tokenloom._models.families.mistral import Mistral
from tokenloom._models.rope import RopeSettings, read_rope


class _Config(msgspec.Struct):
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    sliding_window_pattern: Count = 6
    # transformers 4 writes the first three, and 5 the last.
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, dict[str, Any] | None] | None = None


class Gemma3(Mistral):
    defaults = Mistral.defaults | {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    }
    unsupported = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    normalises_heads = True

    def embed(self, graph: Graph[Value], table: Weight) -> Value:
        return graph.embed(table, math.sqrt(self.config.hidden_size))

    def add_layer(self, graph: Graph[Value], index: int, layer: str, x: Value) -> None:
        qkv = self.qkv(layer, self.config.hidden_size)
        projected = graph.linear("qkv", x, qkv, self.norm(f"{layer}.input_layernorm"))
        attended = graph.linear(
            "out", graph.attention(projected, self.heads(index, layer)), [self.out(layer)]
        )
        graph.add(x, attended, self.norm(f"{layer}.post_attention_layernorm"))
        norm = self.norm(f"{layer}.pre_feedforward_layernorm")
        gated = graph.gated(
            "gate/up", x, *self.gate_and_up(layer), norm, self.activation("hidden_activation")
        )
        down = graph.linear("down", gated, [self.down(layer)])
        graph.add(x, down, self.norm(f"{layer}.post_feedforward_layernorm"))

    def norm(self, name: str, width: int | None = None) -> Norm:
        stored = super().norm(name, width)
        return replace(stored, weight=stored.weight + 1)

    def heads(self, index: int, layer: str) -> Heads:
        heads = replace(super().heads(index, layer), scale=1 / math.sqrt(self._gemma.query_pre_attn_scalar))
        return replace(heads, rope=self._local_rope(heads.dim)) if heads.window else heads

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self._gemma.sliding_window_pattern != 0

    def rope_settings(self) -> RopeSettings:
        return self._rope_of("full_attention", self._gemma.rope_theta, self._gemma.rope_scaling or {})

    def _local_rope(self, dim: int) -> Rope:
        return self._rope_of("sliding_attention", self._gemma.rope_local_base_freq, {}).rope(dim)

    def _rope_of(self, layer_type: str, theta: float, scaling: dict[str, Any]) -> RopeSettings:
        own = (self._gemma.rope_parameters or {}).get(layer_type) or {}
        chosen = {"rope_theta": theta, "rope_scaling": scaling, "rope_parameters": own}
        return read_rope(self.settings | chosen)

    @cached_property
    def _gemma(self) -> _Config:
        return msgspec.convert(self.settings, _Config)


class Gemma3WithoutVision(Gemma3):
    """The text model of a checkpoint that also has a vision tower, which is not loaded."""

    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        text = msgspec.convert(settings.get("text_config") or {}, dict[str, Any])
        outer = {name: value for name, value in settings.items() if value is not None}
        if "model.language_model.embed_tokens.weight" in checkpoint:
            super().__init__(text | outer, checkpoint, "model.language_model")
        else:
            super().__init__(text | outer, checkpoint.under("language_model"))
