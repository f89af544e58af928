"""Mistral: Llama's layers with a sliding window. Ministral 3 also scales its queries by position."""

from functools import partial

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Op, ScaleByPosition
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Count, Model, Settings, text_settings
from tokenloom._protocol.errors import StartupError

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_MINISTRAL3 = {
    "vocab_size": 131072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class _QueryScale(msgspec.Struct):
    llama_4_scaling_beta: float
    original_max_position_embeddings: Count


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder = Decoder(_DEFAULTS | settings, checkpoint)
    windows = decoder.windows()

    def apply(layer: Layer, x: Op) -> Op:
        attention = partial(layer.attention, rope=decoder.rope, window=windows[layer.index])
        return layer.pre_norm(x, attention, layer.mlp)

    return decoder.stack(apply)


def describe_ministral3(settings: Settings, checkpoint: Checkpoint) -> Model:
    if not (rope := settings.get("rope_scaling") or settings.get("rope_parameters")):
        settings = settings | {"rope_parameters": (rope := _MINISTRAL3_ROPE)}
    decoder = Decoder(_MINISTRAL3 | settings | {"layer_types": None}, checkpoint)
    windows = decoder.windows()
    scale = msgspec.convert(rope, _QueryScale) if rope.get("llama_4_scaling_beta") else None

    def apply(layer: Layer, x: Op) -> Op:
        def attention(x: Op) -> Op:
            queries, keys, values = layer.qkv(x)
            if scale:  # before the rope, which it commutes with, so that the rope runs inside attention
                period, gain = scale.original_max_position_embeddings, scale.llama_4_scaling_beta
                queries = ScaleByPosition(queries, period, gain)
            return layer.out(layer.attend(queries, keys, values, decoder.rope, windows[layer.index]))

        return layer.pre_norm(x, attention, layer.mlp)

    return decoder.stack(apply)


def describe_text_side(settings: Settings, checkpoint: Checkpoint) -> Model:
    """Mistral Small 3 and Ministral 3, without their vision tower."""
    kind = msgspec.convert(settings.get("text_config"), Settings).get("model_type", "mistral")
    if kind not in ("mistral", "ministral3"):
        raise StartupError(
            f"The model_type {kind!r} in text_config is not supported; it must be mistral or ministral3."
        )
    text = {"tie_word_embeddings": True} | text_settings(settings)
    return (describe if kind == "mistral" else describe_ministral3)(text, checkpoint)
