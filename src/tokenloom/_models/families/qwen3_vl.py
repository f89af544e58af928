"""Qwen3-VL: Qwen3 with a rope of three axes, whose first layers each add more of an image's features."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import rows, transposed
from tokenloom._graph.ops import Add, Columns, Expert, Op, Projection, Supplied
from tokenloom._graph.weights import Weight
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.families.qwen import mixture_layers
from tokenloom._models.model import Model, Settings, text_settings
from tokenloom._models.rope import read_text_rope, with_axes
from tokenloom._models.towers.qwen import USUAL_TAPS, QwenTower

_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 128000, "rope_theta": 5e5}
_DENSE = {"head_dim": 128, "num_key_value_heads": 32}
_MIXTURE = {
    "num_key_value_heads": 16,
    "intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}


class _Tower(msgspec.Struct):
    deepstack_visual_indexes: tuple[int, ...] = USUAL_TAPS


class _Config(msgspec.Struct):
    vision_config: _Tower = msgspec.field(default_factory=_Tower)
    # A GGUF file gives the number alone, since its tower is in another file.
    num_deepstack_layers: Annotated[int, msgspec.Meta(ge=0, le=64)] | None = None


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder = _open(_DENSE | text_settings(settings), checkpoint)

    def apply(layer: Layer, x: Op) -> Op:
        attention = partial(layer.attention, rope=decoder.rope, normalizes_heads=True)
        return layer.pre_norm(x, attention, layer.mlp)

    return _stack(decoder, apply)


def describe_moe(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder = _open(_MIXTURE | text_settings(settings) | {"norm_topk_prob": True}, checkpoint)
    config = decoder.config
    experts = partial(_experts, config.hidden_size)
    return _stack(decoder, mixture_layers(decoder, [None] * config.num_hidden_layers, experts))


def _open(settings: Settings, checkpoint: Checkpoint) -> Decoder:
    decoder = Decoder(_DEFAULTS | settings, checkpoint, rope_of=read_text_rope)
    decoder.rope = with_axes(decoder.rope, settings, [24, 20, 20])
    return decoder


def _stack(decoder: Decoder, apply: Callable[[Layer, Op], Op]) -> Model:
    config, hidden = msgspec.convert(decoder.settings, _Config), decoder.config.hidden_size
    taps = config.num_deepstack_layers
    if taps is None:
        taps = len(config.vision_config.deepstack_visual_indexes)
    features = Supplied(taps * hidden, optional=True)

    def with_features(layer: Layer, x: Op) -> Op:
        x = apply(layer, x)
        return Add(x, Columns(features, layer.index * hidden, hidden)) if layer.index < taps else x

    return replace(decoder.stack(with_features), optional_tower=partial(QwenTower, taps=taps))


def _experts(hidden: int, layer: Layer, name: str, count: int, inner: int) -> list[Expert]:
    """They were published with a row for each input. As in transformers, only the shape tells."""
    stored = layer.tensors.under(name)
    if "gate_up_proj" not in stored:
        return layer.experts(name, count, inner)

    def matrices(part: str, outputs: int, inputs: int) -> list[Weight]:
        if stored.shape(part) == (count, outputs, inputs):
            return [stored.tensor(part, count, outputs, inputs)[index] for index in range(count)]
        return [transposed(stored.tensor(part, count, inputs, outputs)[index]) for index in range(count)]

    pairs = zip(
        matrices("gate_up_proj", 2 * inner, hidden), matrices("down_proj", hidden, inner), strict=True
    )
    return [
        Expert(*map(Projection, (rows(joined, 0, inner), rows(joined, inner, inner), down)))
        for joined, down in pairs
    ]
