"""Granite: Llama's layers with four multipliers, and maybe experts. Its Mamba layers are refused."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Annotated

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import outputs_of
from tokenloom._graph.ops import Add, Experts, Op, Scale
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Count, Model, Positive, Settings
from tokenloom._protocol.errors import StartupError

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Multipliers(msgspec.Struct):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0  # divides


class _Mixture(msgspec.Struct):
    num_local_experts: _Size = 8
    num_experts_per_tok: _Size = 2
    shared_intermediate_size: _Size = 0


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    return _stack(Decoder(settings, checkpoint), Layer.mlp)


def describe_moe(settings: Settings, checkpoint: Checkpoint, rotates: bool = True) -> Model:
    decoder, config = Decoder(settings, checkpoint), msgspec.convert(settings, _Mixture)
    count, inner = config.num_local_experts, decoder.config.intermediate_size

    def experts(layer: Layer, x: Op) -> Op:
        name, chosen = "block_sparse_moe", msgspec.convert(config.num_experts_per_tok, Count)
        if f"{name}.input_linear.weight" in layer.tensors:
            route = layer.route(f"{name}.router.layer", x, count, chosen)
            found = layer.stacked_experts(
                f"{name}.input_linear.weight", f"{name}.output_linear.weight", count, inner
            )
        else:
            route = layer.route(f"{name}.router", x, count, chosen)
            found = layer.experts(f"{name}.experts", count, inner)
        return Experts("experts", x, route, found, decoder.activation)

    def shared(layer: Layer, x: Op) -> Op:
        size = config.shared_intermediate_size
        if "shared_mlp.gate_proj.weight" in layer.tensors:
            return layer.mlp(x, name="shared_mlp", inner=size)
        joined = layer.tensors.projection("shared_mlp.input_linear", 2 * size, x.width, False)
        halves = [outputs_of(joined, 0, size), outputs_of(joined, size, size)]
        return layer.mlp(x, halves, name="shared_mlp", inner=size, parts=["output_linear"])

    blocks = [block for block, size in ((experts, count), (shared, config.shared_intermediate_size)) if size]
    if not blocks:
        raise StartupError("config.json has neither num_local_experts nor shared_intermediate_size.")
    return _stack(decoder, lambda layer, x: reduce(Add, [block(layer, x) for block in blocks]), rotates)


def describe_hybrid(settings: Settings, checkpoint: Checkpoint) -> Model:
    """Granite 4.0 publishes its models without Mamba layers as hybrids too."""
    kinds = msgspec.convert(settings.get("layer_types") or ["mamba"], list[str])
    if not set(kinds) <= {"attention", "full_attention"}:
        raise StartupError(
            "Mamba layers among the layer_types in config.json are not supported; "
            "of Granite 4.0, the models without -h- in their names have none."
        )
    rotates = settings.get("position_embedding_type") == "rope"
    return describe_moe({"shared_intermediate_size": 1024} | settings, checkpoint, rotates)


def _stack(decoder: Decoder, mlp: Callable[[Layer, Op], Op], rotates: bool = True) -> Model:
    config, rope = msgspec.convert(decoder.settings, _Multipliers), decoder.rope if rotates else None

    def apply(layer: Layer, x: Op) -> Op:
        return layer.pre_norm(
            x,
            lambda x: Scale(
                layer.attention(x, rope, scale=config.attention_multiplier), config.residual_multiplier
            ),
            lambda x: Scale(mlp(layer, x), config.residual_multiplier),
        )

    model = decoder.stack(apply, decoder.embed(config.embedding_multiplier))
    return replace(model, logit_scale=1 / config.logits_scaling)
