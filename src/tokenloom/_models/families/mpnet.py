"""MPNet: BERT's layers, whose attention scores all gain one learned bias for each distance."""

from typing import Annotated

import msgspec
import numpy as np

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._models.encoder import Encoder, LayerNames
from tokenloom._models.model import Model, Settings

_NAMES = LayerNames(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_FIRST_POSITION = 2  # after the padding token's id, which transformers fixes at 1
# The least distance in each of a direction's buckets. From 8 on, two buckets cover each doubling.
# transformers uses these 16 for each direction, whatever the size of the table.
_BUCKET_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


class _Config(msgspec.Struct):
    relative_attention_num_buckets: Annotated[int, msgspec.Meta(ge=2 * len(_BUCKET_STARTS))] = 32


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    encoder = Encoder({"vocab_size": 30527} | settings | {"type_vocab_size": 0}, checkpoint, "mpnet")
    shape = (
        msgspec.convert(settings, _Config).relative_attention_num_buckets,
        encoder.config.num_attention_heads,
    )
    table = encoder.tensors.floats("encoder.relative_attention_bias.weight", *shape)
    distances = np.arange(-_BUCKET_STARTS[-1], _BUCKET_STARTS[-1] + 1)
    buckets = np.searchsorted(_BUCKET_STARTS, np.abs(distances), side="right") - 1
    bias = table[buckets + len(_BUCKET_STARTS) * (distances > 0)].T
    return encoder.stack(_NAMES, ("classifier.dense", "tanh", "classifier.out_proj"), _FIRST_POSITION, bias)
