"""Mistral: Llama's layers with a sliding window."""

from functools import partial

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Op
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Model, Settings

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder = Decoder(_DEFAULTS | settings, checkpoint)
    windows = decoder.windows()

    def apply(layer: Layer, x: Op) -> Op:
        attention = partial(layer.attention, rope=decoder.rope, window=windows[layer.index])
        return layer.pre_norm(x, attention, layer.mlp)

    return decoder.stack(apply)
