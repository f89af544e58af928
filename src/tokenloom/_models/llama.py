"""The Llama family."""

from typing import Annotated, Any, Literal

import msgspec

from tokenloom._backends.graph import Graph, Heads, RmsNorm, Value
from tokenloom._models.checkpoint import Checkpoint
from tokenloom._models.rope import rope_frequencies
from tokenloom._protocol.errors import StartupError

_Count = Annotated[int, msgspec.Meta(gt=0)]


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


def describe(graph: Graph[Value], settings: dict[str, Any], checkpoint: Checkpoint) -> None:
    config = msgspec.convert(settings, _Config)
    hidden, inner, queries = config.hidden_size, config.intermediate_size, config.num_attention_heads
    keys, dim = config.num_key_value_heads or queries, config.head_dim or hidden // queries
    if queries % keys or dim % 2 or not 0 < dim <= 1024:
        raise StartupError(
            f"config.json has impossible heads: {queries} over {keys} KV heads, of size {dim}."
        )
    heads = Heads(queries, keys, dim, rope_frequencies(settings, dim))

    def norm(name: str) -> RmsNorm:
        return RmsNorm(checkpoint.vector(f"{name}.weight", hidden), config.rms_norm_eps)

    table = checkpoint.tensor("model.embed_tokens.weight", config.vocab_size, hidden)
    x = graph.embed(table)
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        q, k, v = (
            checkpoint.projection(
                f"{layer}.self_attn.{name}_proj", count * dim, hidden, config.attention_bias
            )
            for name, count in (("q", queries), ("k", keys), ("v", keys))
        )
        out = checkpoint.projection(f"{layer}.self_attn.o_proj", hidden, queries * dim, config.attention_bias)
        qkv = graph.linear("qkv", x, [q, k, v], norm(f"{layer}.input_layernorm"))
        graph.add_linear("out", x, graph.attention(qkv, heads), out)

        gate = checkpoint.projection(f"{layer}.mlp.gate_proj", inner, hidden, config.mlp_bias)
        up = checkpoint.projection(f"{layer}.mlp.up_proj", inner, hidden, config.mlp_bias)
        down = checkpoint.projection(f"{layer}.mlp.down_proj", hidden, inner, config.mlp_bias)
        gated = graph.swiglu("gate/up", x, gate, up, norm(f"{layer}.post_attention_layernorm"))
        graph.add_linear("down", x, gated, down)

    head = table if config.tie_word_embeddings else checkpoint.tensor("lm_head.weight", *table.shape)
    graph.head(x, head, norm("model.norm"))
