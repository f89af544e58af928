"""GPT-2: learned positions, layer norms, an ungated MLP, and matrices stored with a row for each input."""

import math
from typing import Any, ClassVar

import msgspec

from tokenloom._backends.graph import Graph, Heads, Norm, Projection, Value, Weight
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._models.decoder import Count, Decoder, Tap
from tokenloom._protocol.errors import StartupError

_OWN_NAMES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class _Config(msgspec.Struct):
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False


class Gpt2(Decoder):
    defaults: ClassVar[dict[str, Any]] = {"activation_function": "gelu_new", "tie_word_embeddings": True}
    unsupported = ("add_cross_attention",)

    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        renamed = {own: settings[common] for common, own in _OWN_NAMES.items() if common in settings}
        self._config = config = msgspec.convert(settings | renamed, _Config)
        self.settings |= {common: getattr(config, own) for common, own in _OWN_NAMES.items()}
        self.settings["vocab_size"] = config.vocab_size
        self._checkpoint = checkpoint.holding("wte.weight", "transformer", "")
        if config.n_embd % config.n_head or config.n_embd // config.n_head > 1024:
            raise StartupError(f"config.json has impossible heads: {config.n_head} in {config.n_embd}.")

    def body(self, graph: Graph[Value], tap: Tap[Value] | None) -> tuple[Weight, Value, Norm]:
        config, hidden = self._config, self._config.n_embd
        inner, activation = config.n_inner or 4 * hidden, self.activation("activation_function")
        table = self._checkpoint.tensor("wte.weight", config.vocab_size, hidden)
        x = graph.embed(table)
        graph.add_lookup(x, self._checkpoint.tensor("wpe.weight", config.n_positions, hidden), "position")
        for index in range(config.n_layer):
            if tap:
                tap(index, x)
            layer = f"h.{index}"
            fused = self._projection(f"{layer}.attn.c_attn", 3 * hidden, hidden)
            attended = graph.attention(
                graph.linear("qkv", x, [fused], self._norm(f"{layer}.ln_1")), self._heads(index)
            )
            graph.add_linear("out", x, attended, self._projection(f"{layer}.attn.c_proj", hidden, hidden))
            up = self._projection(f"{layer}.mlp.c_fc", inner, hidden)
            widened = graph.linear("up", x, [up], self._norm(f"{layer}.ln_2"), activation)
            graph.add_linear("down", x, widened, self._projection(f"{layer}.mlp.c_proj", hidden, inner))
        return table, x, self._norm("ln_f")

    def _heads(self, index: int) -> Heads:
        config = self._config
        dim = config.n_embd // config.n_head
        scale = 1 / math.sqrt(dim) if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        return Heads(config.n_head, config.n_head, dim, scale=scale)

    def _projection(self, name: str, outputs: int, inputs: int) -> Projection:
        return self._checkpoint.projection(name, outputs, inputs, biased=True, inputs_first=True)

    def _norm(self, name: str) -> Norm:
        weight, bias = (
            self._checkpoint.vector(f"{name}.{part}", self._config.n_embd) for part in ("weight", "bias")
        )
        return Norm(weight, self._config.layer_norm_epsilon, centered=True, bias=bias)
