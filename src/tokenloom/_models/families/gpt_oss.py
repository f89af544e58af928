"""gpt-oss: attention with sinks and a window in every other layer, and biased experts with a clamped gate."""

from dataclasses import replace

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import alternating, transposed
from tokenloom._graph.ops import ClampedGate, Expert, Experts, Op, Projection
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Count, Model, Positive, Settings

_DEFAULTS = {
    "vocab_size": 201088,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "attention_bias": True,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class _Config(msgspec.Struct):
    num_local_experts: Count = 128
    num_experts: Count | None = None  # another name for it
    num_experts_per_tok: Count = 4
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    if not (settings.get("rope_parameters") or settings.get("rope_scaling")):
        settings = settings | {"rope_parameters": _YARN}
    decoder, config = Decoder(_DEFAULTS | settings, checkpoint), msgspec.convert(settings, _Config)
    windows, count = (
        decoder.windows(lambda index: index % 2 == 0),
        config.num_experts or config.num_local_experts,
    )
    activation = ClampedGate(config.swiglu_limit, config.swiglu_alpha)

    def apply(layer: Layer, x: Op) -> Op:
        def attention(x: Op) -> Op:
            queries, keys, values = layer.qkv(x)
            attended = layer.attend(queries, keys, values, decoder.rope, windows[layer.index])
            return layer.out(
                replace(attended, sinks=layer.tensors.vector("self_attn.sinks", decoder.queries))
            )

        def mixture(x: Op) -> Op:
            route = layer.route("mlp.router", x, count, config.num_experts_per_tok, biased=True)
            experts = _experts(
                layer.tensors.under("mlp.experts"), count, x.width, decoder.config.intermediate_size
            )
            return Experts("experts", x, route, experts, activation)

        return layer.pre_norm(x, attention, mixture)

    return decoder.stack(apply)


def _experts(stored: Checkpoint, count: int, hidden: int, inner: int) -> list[Expert]:
    """They are stacked, with the gate's and the up's outputs taking turns, or else stored one by one."""

    def single(name: str, outputs: int, inputs: int) -> Projection:
        return replace(stored.projection(name, outputs, inputs, True), name="")

    def stack(name: str, outputs: int, inputs: int) -> list[Projection]:
        biases = stored.floats(f"{name}_bias", count, outputs)
        if stored.is_packed(name):
            packed = stored.tensor(name, count, outputs, inputs)
            return [Projection(packed[i], biases[i]) for i in range(count)]
        floats = stored.tensor(name, count, inputs, outputs)
        return [Projection(transposed(floats[i]), biases[i]) for i in range(count)]

    if "0.gate_proj.weight" in stored:
        return [
            Expert(
                single(f"{i}.gate_proj", inner, hidden),
                single(f"{i}.up_proj", inner, hidden),
                single(f"{i}.down_proj", hidden, inner),
            )
            for i in range(count)
        ]
    pairs = zip(stack("gate_up_proj", 2 * inner, hidden), stack("down_proj", hidden, inner), strict=True)
    return [Expert(*alternating(joined, 1), down) for joined, down in pairs]
