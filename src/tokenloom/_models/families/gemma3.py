"""Gemma 3's text model: a norm on both sides of each block, and windowed layers with a rope of their own.

The first EmbeddingGemma is the same model with bidirectional attention.
"""

import math
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Add, Op
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Count, Model, Settings, refuse_options, text_settings
from tokenloom._models.rope import RopeSettings, read_rope
from tokenloom._models.towers.gemma3 import Gemma3Tower

_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class _Config(msgspec.Struct):
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    sliding_window_pattern: Count = 6
    use_bidirectional_attention: bool | None = None
    # transformers 4 writes the first three, and 5 the last.
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, dict[str, Any] | None] | None = None

    def rope(self, settings: Settings, slides: bool = False) -> RopeSettings:
        own = (self.rope_parameters or {}).get("sliding_attention" if slides else "full_attention") or {}
        theta, scaling = (self.rope_local_base_freq, {}) if slides else (self.rope_theta, self.rope_scaling)
        return read_rope(settings | {"rope_theta": theta, "rope_scaling": scaling, "rope_parameters": own})


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    settings = text_settings(settings)
    refuse_options(settings, "attn_logit_softcapping", "final_logit_softcapping")
    config = msgspec.convert(settings, _Config)
    decoder = Decoder(
        _DEFAULTS | settings,
        checkpoint,
        rope_of=config.rope,
        norm_offset=1,
        activation_option="hidden_activation",
        is_causal=not config.use_bidirectional_attention,
    )
    windows = decoder.windows(lambda index: (index + 1) % config.sliding_window_pattern != 0)
    if not decoder.is_causal:  # half of the window lies on each side
        windows = [window and window // 2 + 1 for window in windows]
    local_rope = config.rope(decoder.settings, slides=True).rope(decoder.dim) if any(windows) else None
    scale = 1 / math.sqrt(config.query_pre_attn_scalar)

    def apply(layer: Layer, x: Op) -> Op:
        window = windows[layer.index]
        rope = local_rope if window else decoder.rope
        normalized = layer.normalize("input_layernorm", x)
        attended = layer.attention(
            normalized, rope, window, scale, normalizes_heads=True, mutual=decoder.is_causal
        )
        x = Add(x, layer.normalize("post_attention_layernorm", attended))
        widened = layer.mlp(layer.normalize("pre_feedforward_layernorm", x))
        return Add(x, layer.normalize("post_feedforward_layernorm", widened))

    model = decoder.stack(apply, decoder.embed(math.sqrt(decoder.config.hidden_size)))
    return replace(model, optional_tower=Gemma3Tower)
