"""OLMo 2: a norm after each block instead of before it, and one over all the heads' queries and keys."""

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Add, Op
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Model, Settings


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder = Decoder({"rms_norm_eps": 1e-5} | settings, checkpoint)

    def apply(layer: Layer, x: Op) -> Op:
        queries, keys, values = layer.qkv(x)
        queries, keys = (
            layer.normalize("self_attn.q_norm", queries),
            layer.normalize("self_attn.k_norm", keys),
        )
        attended = layer.out(layer.attend(queries, keys, values, decoder.rope))
        x = Add(x, layer.normalize("post_attention_layernorm", attended))
        return Add(x, layer.normalize("post_feedforward_layernorm", layer.mlp(x)))

    return decoder.stack(apply)
