"""The Llama family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal

import msgspec

from tokenloom._backends.graph import Graph, Heads, Norm, Rope, Value, Weight
from tokenloom._models.checkpoint import Checkpoint
from tokenloom._models.rope import rope_frequencies
from tokenloom._protocol.errors import StartupError

_Count = Annotated[int, msgspec.Meta(gt=0)]

Tap = Callable[[int, Value], None]
"""Is shown each layer's index and input while a model is described, and may add ops that read it."""


@dataclass(frozen=True)
class Ends(Generic[Value]):
    """How a described model starts and finishes, for a draft head to build on."""

    embeddings: Weight
    final: Value
    final_norm: Norm
    output: Weight


class _Config(msgspec.Struct):
    vocab_size: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Count
    num_attention_heads: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class Layers:
    """Describes the decoder layers of one checkpoint."""

    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        self.config = config = msgspec.convert(settings, _Config)
        self._checkpoint = checkpoint
        queries = config.num_attention_heads
        keys, dim = config.num_key_value_heads or queries, config.head_dim or config.hidden_size // queries
        if queries % keys or dim % 2 or not 0 < dim <= 1024:
            raise StartupError(
                f"config.json has impossible heads: {queries} over {keys} KV heads, of size {dim}."
            )
        self._heads = Heads(queries, keys, dim, Rope(rope_frequencies(settings, dim)))

    def norm(self, name: str) -> Norm:
        weight = self._checkpoint.vector(f"{name}.weight", self.config.hidden_size)
        return Norm(weight, self.config.rms_norm_eps)

    def add_attention(
        self, graph: Graph[Value], layer: str, total: Value, x: Value, width: int, norm: Norm | None
    ) -> None:
        """Attend over `x`, which is `width` wide, and add the result onto `total`."""
        heads, biased, projection = self._heads, self.config.attention_bias, self._checkpoint.projection
        parts = [
            projection(f"{layer}.self_attn.{name}_proj", count * heads.dim, width, biased)
            for name, count in (("q", heads.queries), ("k", heads.keys), ("v", heads.keys))
        ]
        out = projection(
            f"{layer}.self_attn.o_proj", self.config.hidden_size, heads.queries * heads.dim, biased
        )
        graph.add_linear("out", total, graph.attention(graph.linear("qkv", x, parts, norm), heads), out)

    def add_mlp(self, graph: Graph[Value], layer: str, x: Value) -> None:
        hidden, inner, biased = self.config.hidden_size, self.config.intermediate_size, self.config.mlp_bias
        gate = self._checkpoint.projection(f"{layer}.mlp.gate_proj", inner, hidden, biased)
        up = self._checkpoint.projection(f"{layer}.mlp.up_proj", inner, hidden, biased)
        down = self._checkpoint.projection(f"{layer}.mlp.down_proj", hidden, inner, biased)
        gated = graph.gated("gate/up", x, gate, up, self.norm(f"{layer}.post_attention_layernorm"), "silu")
        graph.add_linear("down", x, gated, down)


def describe(
    graph: Graph[Value], settings: dict[str, Any], checkpoint: Checkpoint, tap: Tap[Value] | None = None
) -> Ends[Value]:
    layers = Layers(settings, checkpoint)
    config = layers.config
    table = checkpoint.tensor("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
    x = graph.embed(table)
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        if tap:
            tap(index, x)
        layers.add_attention(graph, layer, x, x, config.hidden_size, layers.norm(f"{layer}.input_layernorm"))
        layers.add_mlp(graph, layer, x)

    output = table if config.tie_word_embeddings else checkpoint.tensor("lm_head.weight", *table.shape)
    norm = layers.norm("model.norm")
    graph.head(x, output, norm)
    return Ends(table, x, norm, output)
