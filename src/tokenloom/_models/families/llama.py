"""Llama, and the many models that are published as one."""

from functools import partial

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Op
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Model, Settings


def describe(settings: Settings, checkpoint: Checkpoint, prefix: str | None = None) -> Model:
    decoder = Decoder(settings, checkpoint, prefix=prefix)

    def apply(layer: Layer, x: Op) -> Op:
        return layer.pre_norm(x, partial(layer.attention, rope=decoder.rope), layer.mlp)

    return decoder.stack(apply)
