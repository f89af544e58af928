"""SmolLM3: Llama's layers, every few of which have no rope."""

from functools import partial

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Op
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Count, Model, Settings
from tokenloom._protocol.errors import StartupError

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


class _Config(msgspec.Struct):
    no_rope_layers: list[int] | None = None  # despite the name, 1 marks a layer that has a rope
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder, config = Decoder(_DEFAULTS | settings, checkpoint), msgspec.convert(settings, _Config)
    count = decoder.config.num_hidden_layers
    rotates = config.no_rope_layers or [(index + 1) % config.no_rope_layer_interval for index in range(count)]
    if len(rotates) < count:
        raise StartupError("no_rope_layers in config.json must have an entry for each layer.")
    windows = decoder.windows(lambda index: config.use_sliding_window and not rotates[index])

    def apply(layer: Layer, x: Op) -> Op:
        rope = decoder.rope if rotates[layer.index] else None
        return layer.pre_norm(x, partial(layer.attention, rope=rope, window=windows[layer.index]), layer.mlp)

    return decoder.stack(apply)
