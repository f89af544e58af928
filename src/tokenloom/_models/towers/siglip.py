"""SigLIP's vision encoder, which reads a square of a fixed size."""

from typing import Literal

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Activate, Add, Linear, Lookup, Norm, Normalize, Op, Projection, Supplied
from tokenloom._models.encoder import attend_to_all
from tokenloom._models.model import Count, activation_named, layer_norm


class Siglip(msgspec.Struct):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6


def siglip_graph(tower: Siglip, checkpoint: Checkpoint) -> Graph:
    """It is supplied a row for each of `patches_of`."""
    width, inner, patch = tower.hidden_size, tower.intermediate_size, tower.patch_size
    activation = activation_named(tower.hidden_act, "vision_config.hidden_act")

    def norm(name: str) -> Norm:
        return layer_norm(checkpoint, name, width, tower.layer_norm_eps)

    kernels = checkpoint.tensor("embeddings.patch_embedding.weight", width, 3, patch, patch).matrix()
    embedding = Projection(kernels, checkpoint.vector("embeddings.patch_embedding.bias", width))
    positions = checkpoint.tensor(
        "embeddings.position_embedding.weight", (tower.image_size // patch) ** 2, width
    )
    x: Op = Add(Linear("patches", Supplied(3 * patch * patch), [embedding]), Lookup(positions, "position"))
    for index in range(tower.num_hidden_layers):
        layer = f"encoder.layers.{index}"
        *qkv, out = (
            checkpoint.projection(f"{layer}.self_attn.{name}_proj", width, width, True)
            for name in ("q", "k", "v", "out")
        )
        normalized = Normalize(x, norm(f"{layer}.layer_norm1"))
        x = Add(x, Linear("out", attend_to_all(normalized, qkv, width // tower.num_attention_heads), [out]))
        up = checkpoint.projection(f"{layer}.mlp.fc1", inner, width, True)
        widened = Activate(Linear("up", Normalize(x, norm(f"{layer}.layer_norm2")), [up]), activation)
        x = Add(x, Linear("down", widened, [checkpoint.projection(f"{layer}.mlp.fc2", width, inner, True)]))
    return Graph(x, norm("post_layernorm"))
