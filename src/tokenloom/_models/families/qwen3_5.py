"""Qwen3.5 and its successors: Gated DeltaNet in most layers, gated attention in the rest, maybe experts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import alternating
from tokenloom._graph.ops import (
    Activate,
    Activation,
    Add,
    DeltaRule,
    Experts,
    Linear,
    Multiply,
    MultiplyRuns,
    Norm,
    Normalize,
    Op,
    Projection,
    split,
)
from tokenloom._graph.weights import Floats
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import (
    Count,
    Model,
    Settings,
    by_layer,
    refuse_options,
    require_options,
    text_settings,
)
from tokenloom._models.rope import read_text_rope, with_axes
from tokenloom._models.towers.qwen import QwenTower
from tokenloom._protocol.errors import StartupError

_DEFAULTS = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
_LARGEST_LOGARITHM = 88  # of a float32


class _Config(msgspec.Struct):
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    # A GGUF file reorders the value heads, and that cannot be undone in the columns of a quantized matrix.
    linear_cycles_key_heads: bool = False
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    return _seeing(Blocks(text_settings(settings), checkpoint, has_experts=False))


def describe_moe(settings: Settings, checkpoint: Checkpoint) -> Model:
    settings = {"num_key_value_heads": 2} | text_settings(settings)
    return _seeing(Blocks(settings, checkpoint, has_experts=True))


def _seeing(blocks: "Blocks") -> Model:
    blocks.use_rope_axes()
    return replace(blocks.stack(), optional_tower=QwenTower)


class Blocks:
    """Each block reads the normalised stream."""

    delta_gate: Activation = "silu"

    def __init__(self, settings: Settings, checkpoint: Checkpoint, has_experts: bool) -> None:
        # transformers passes over these, and the publisher's own servers do not.
        refuse_options(settings, "mlp_only_layers")
        require_options(
            settings, attn_output_gate=[True], output_gate_type=["swish", "silu"], norm_topk_prob=[True]
        )
        self.decoder = Decoder(
            _DEFAULTS | settings, checkpoint, rope_of=read_text_rope, partial_rope=True, norm_offset=1
        )
        self._config = config = msgspec.convert(settings, _Config)
        self._has_experts = has_experts
        if config.linear_num_value_heads % config.linear_num_key_heads:
            raise StartupError(
                "linear_num_value_heads in config.json must be a multiple of linear_num_key_heads."
            )

    def use_rope_axes(self) -> None:
        """For prompts with images. Text keeps its bits."""
        self.decoder.rope = with_axes(self.decoder.rope, self.decoder.settings, [11, 11, 10])

    def stack(self) -> Model:
        attends = self.attending(self._config.layer_types)
        return self.decoder.stack(
            lambda layer, x: self.layer(layer, x, self.attention if attends[layer.index] else self.delta_net)
        )

    def attending(self, layer_types: Sequence[str] | None) -> list[bool]:
        """Whether each layer has attention, rather than a DeltaNet."""
        count = self.decoder.config.num_hidden_layers
        if layer_types is None:
            return [(index + 1) % self._config.full_attention_interval == 0 for index in range(count)]
        return [kind != "linear_attention" for kind in by_layer(layer_types, count)]

    def layer(self, layer: Layer, x: Op, mixer: Callable[[Layer, Op], Op]) -> Op:
        x = Add(x, mixer(layer, layer.normalize("input_layernorm", x)))
        return Add(x, self.mlp(layer, layer.normalize("post_attention_layernorm", x)))

    def mlp(self, layer: Layer, x: Op) -> Op:
        if self._has_experts:
            return Add(self._experts(layer, x), self._shared_expert(layer, x))
        return layer.mlp(x)

    def attention(self, layer: Layer, x: Op) -> Op:
        def projection(name: str, heads: int) -> Projection:
            biased = self.decoder.config.attention_bias
            return layer.tensors.projection(f"self_attn.{name}_proj", heads * layer.dim, x.width, biased)

        query, gate = alternating(projection("q", 2 * self.decoder.queries), layer.dim)
        parts = [query, projection("k", layer.keys), projection("v", layer.keys), gate]
        queries, keys, values, gates = _side_by_side("qkv", x, parts)
        queries = layer.normalize("self_attn.q_norm", queries, layer.dim)
        keys = layer.normalize("self_attn.k_norm", keys, layer.dim)
        attended = layer.attend(queries, keys, values, self.decoder.rope)
        return layer.out(Multiply(attended, Activate(gates, "sigmoid")))

    def delta_net(self, layer: Layer, x: Op) -> Op:
        config, stored = self._config, layer.tensors.under("linear_attn")
        heads, key_dim, dim = (
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )
        widths = [config.linear_num_key_heads * key_dim] * 2 + [heads * dim]
        cycles = config.linear_cycles_key_heads and heads > config.linear_num_key_heads

        def projection(name: str, outputs: int, inputs: int) -> Projection:
            found = stored.projection(name, outputs, inputs, False)
            return replace(found, name="") if cycles else found  # an adapter has the heads in the other order

        sizes = {"qkv": sum(widths), "z": heads * dim, "b": heads, "a": heads}
        parts = [projection(f"in_proj_{name}", size, x.width) for name, size in sizes.items()]
        mixed, gates, write, decay = _side_by_side("qkv", x, parts)
        mixed = layer.convolve("linear_attn.conv1d", mixed, config.linear_conv_kernel_dim)
        queries, keys, values = split(Activate(mixed, self.decoder.activation), widths)
        rates, decay_bias = _rates(stored, heads), stored.vector("dt_bias", heads)
        if not (np.isfinite(rates) & (rates <= 0)).all():
            raise StartupError(f"The decay rates (A_log) of layer {layer.index} are damaged.")
        read = DeltaRule(values, queries, keys, decay, write, key_dim, dim, rates, decay_bias, cycles)
        norm = Norm(stored.vector("norm.weight", dim), self.decoder.config.rms_norm_eps)  # has no offset
        gated = Multiply(Normalize(read, norm), Activate(gates, self.delta_gate))
        return Linear("out", gated, [projection("out_proj", x.width, gated.width)])

    def _experts(self, layer: Layer, x: Op) -> Op:
        config = self._config
        route = layer.route("mlp.gate", x, config.num_experts, config.num_experts_per_tok)
        experts = layer.experts("mlp.experts", config.num_experts, config.moe_intermediate_size)
        return Experts("experts", x, route, experts, self.decoder.activation)

    def _shared_expert(self, layer: Layer, x: Op) -> Op:
        result = layer.mlp(x, name="mlp.shared_expert", inner=self._config.shared_expert_intermediate_size)
        return MultiplyRuns(
            result, Activate(layer.linear("share", "mlp.shared_expert_gate", x, 1), "sigmoid")
        )


def _side_by_side(name: str, x: Op, parts: list[Projection]) -> list[Op]:
    return split(Linear(name, x, parts), [part.weight.shape[0] for part in parts])


def _rates(stored: Checkpoint, heads: int) -> Floats:
    if "rates" in stored:  # as a GGUF file has them; their logarithms would be rounded
        return stored.vector("rates", heads)
    # Rounding a double hides the last bit of a machine's `exp`.
    logarithms = stored.vector("A_log", heads).tolist()
    return np.array([-math.exp(x) if x < _LARGEST_LOGARITHM else math.nan for x in logarithms], np.float32)
