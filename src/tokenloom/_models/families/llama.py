"""The Llama family. Its relatives subclass it and override the methods in which they differ."""

from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from tokenloom._backends.graph import Graph, Heads, Norm, Projection, Value, Weight
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._models.decoder import Count, Decoder, Tap
from tokenloom._models.rope import RopeSettings, read_rope
from tokenloom._protocol.errors import StartupError


class _Config(msgspec.Struct):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class Llama(Decoder):
    """`prefix` is that of the body's tensors, for a model in which they are not under `model`."""

    defaults: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }
    biases_only_qkv = False  # whatever attention_bias says
    normalises_heads = False  # with q_norm and k_norm
    allows_partial_rope = False

    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint, prefix: str | None = None) -> None:
        super().__init__(settings, checkpoint)
        self.config = config = msgspec.convert(self.settings, _Config)
        prefixes = ("model", "") if prefix is None else (prefix,)
        self.checkpoint = checkpoint.holding("embed_tokens.weight", *prefixes)
        queries = config.num_attention_heads
        keys, dim = config.num_key_value_heads or queries, config.head_dim or config.hidden_size // queries
        if queries % keys or dim % 2 or not 0 < dim <= 1024:
            raise StartupError(
                f"config.json has impossible heads: {queries} over {keys} KV heads, of size {dim}."
            )
        self._rope = rope = self.rope_settings()
        if rope.partial_rotary_factor != 1 and not self.allows_partial_rope:
            raise StartupError("partial_rotary_factor in config.json is not supported for this family.")
        self.head_sizes = Heads(queries, keys, dim, rope.rope(dim))
        self.settings["max_position_embeddings"] = rope.positions

    def rope_settings(self) -> RopeSettings:
        return read_rope(self.settings)

    def check_context(self, length: int) -> None:
        if self._rope.rope_type == "longrope" and length > self._rope.positions:
            raise StartupError(
                f"--context-length {length} is not supported with longrope, whose factors change after "
                f"{self._rope.positions} positions."
            )
        super().check_context(length)

    def body(self, graph: Graph[Value], tap: Tap[Value] | None) -> tuple[Weight, Value, Norm]:
        config = self.config
        table = self.checkpoint.tensor("embed_tokens.weight", config.vocab_size, config.hidden_size)
        x = self.embed(graph, table)
        for index in range(config.num_hidden_layers):
            if tap:
                tap(index, x)
            self.add_layer(graph, index, f"layers.{index}", x)
        return table, x, self.norm("norm")

    def embed(self, graph: Graph[Value], table: Weight) -> Value:
        return graph.embed(table)

    def add_layer(self, graph: Graph[Value], index: int, layer: str, x: Value) -> None:
        norm = self.norm(f"{layer}.input_layernorm")
        self.add_attention(graph, index, layer, x, x, self.config.hidden_size, norm)
        self.add_mlp(graph, index, layer, x)

    def add_attention(
        self,
        graph: Graph[Value],
        index: int,
        layer: str,
        total: Value,
        x: Value,
        width: int,
        norm: Norm | None,
    ) -> None:
        """Attend over `x`, which is `width` wide, and add the result onto `total`."""
        qkv = graph.linear("qkv", x, self.qkv(layer, width), norm)
        graph.add_linear("out", total, graph.attention(qkv, self.heads(index, layer)), self.out(layer))

    def add_mlp(self, graph: Graph[Value], index: int, layer: str, x: Value) -> None:
        norm = self.norm(f"{layer}.post_attention_layernorm")
        gated = graph.gated("gate/up", x, *self.gate_and_up(layer), norm, self.activation("hidden_act"))
        graph.add_linear("down", x, gated, self.down(layer))

    def heads(self, index: int, layer: str) -> Heads:
        heads = self.head_sizes
        if not self.normalises_heads:
            return heads
        query, key = (self.norm(f"{layer}.self_attn.{name}_norm", heads.dim) for name in "qk")
        return replace(heads, query_norm=query, key_norm=key)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.checkpoint.vector(f"{name}.weight", width or self.config.hidden_size)
        return Norm(weight, self.config.rms_norm_eps)

    def qkv(self, layer: str, width: int) -> list[Projection]:
        heads, biased = self.head_sizes, self.biases_only_qkv or self.config.attention_bias
        return [
            self.checkpoint.projection(f"{layer}.self_attn.{name}_proj", count * heads.dim, width, biased)
            for name, count in (("q", heads.queries), ("k", heads.keys), ("v", heads.keys))
        ]

    def out(self, layer: str) -> Projection:
        hidden, width = self.config.hidden_size, self.head_sizes.queries * self.head_sizes.dim
        biased = self.config.attention_bias and not self.biases_only_qkv
        return self.checkpoint.projection(f"{layer}.self_attn.o_proj", hidden, width, biased)

    def gate_and_up(self, layer: str) -> tuple[Projection, Projection]:
        shape = self.config.intermediate_size, self.config.hidden_size
        gate = self.checkpoint.projection(f"{layer}.mlp.gate_proj", *shape, self.config.mlp_bias)
        return gate, self.checkpoint.projection(f"{layer}.mlp.up_proj", *shape, self.config.mlp_bias)

    def down(self, layer: str) -> Projection:
        shape = self.config.hidden_size, self.config.intermediate_size
        return self.checkpoint.projection(f"{layer}.mlp.down_proj", *shape, self.config.mlp_bias)
