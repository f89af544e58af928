"""Phi-3: joined projections, a sliding window, and a rope that may turn only part of each head."""

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import outputs_of
from tokenloom._graph.ops import Op
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Model, Settings
from tokenloom._models.rope import RopeSettings, read_rope

_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder = Decoder(_DEFAULTS | settings, checkpoint, rope_of=_read_rope, partial_rope=True)
    config, windows = decoder.config, decoder.windows()

    def apply(layer: Layer, x: Op) -> Op:
        def attention(x: Op) -> Op:
            queries, keys, values = layer.qkv(x, joined_as="qkv_proj")
            return layer.out(layer.attend(queries, keys, values, decoder.rope, windows[layer.index]))

        def mlp(x: Op) -> Op:
            inner = config.intermediate_size
            joined = layer.tensors.projection("mlp.gate_up_proj", 2 * inner, x.width, config.mlp_bias)
            return layer.mlp(x, [outputs_of(joined, 0, inner), outputs_of(joined, inner, inner)])

        return layer.pre_norm(x, attention, mlp)

    return decoder.stack(apply)


def _read_rope(settings: Settings) -> RopeSettings:
    rope = read_rope(settings)
    if rope.rope_type in ("su", "yarn"):  # what the first checkpoints called it
        rope.rope_type = "longrope"
    return rope
