"""Qwen2 has biased queries, keys and values. Qwen3 normalises each head instead, and may have experts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Expert, Experts, Op
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Count, Model, Settings, refuse_options
from tokenloom._protocol.errors import StartupError

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}


class _Mixture(msgspec.Struct):
    num_experts: Annotated[int, msgspec.Meta(ge=0)] = 128
    num_local_experts: Count | None = None  # what transformers 5 calls num_experts
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


def describe_qwen2(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder, windows = _open(settings, checkpoint)

    def apply(layer: Layer, x: Op) -> Op:
        def attention(x: Op) -> Op:
            queries, keys, values = layer.qkv(x, biased=True)
            attended = layer.attend(queries, keys, values, decoder.rope, windows[layer.index])
            return layer.out(attended, biased=False)

        return layer.pre_norm(x, attention, layer.mlp)

    return decoder.stack(apply)


def describe_qwen3(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder, windows = _open({"head_dim": 128} | settings, checkpoint)

    def apply(layer: Layer, x: Op) -> Op:
        window = windows[layer.index]
        attention = partial(layer.attention, rope=decoder.rope, window=window, normalizes_heads=True)
        return layer.pre_norm(x, attention, layer.mlp)

    return decoder.stack(apply)


def describe_qwen3_moe(settings: Settings, checkpoint: Checkpoint) -> Model:
    decoder, windows = _open({"num_key_value_heads": 4} | settings | {"max_window_layers": 0}, checkpoint)
    return decoder.stack(mixture_layers(decoder, windows))


def mixture_layers(
    decoder: Decoder,
    windows: Sequence[int | None],
    read_experts: Callable[[Layer, str, int, int], list[Expert]] = Layer.experts,
) -> Callable[[Layer, Op], Op]:
    config = msgspec.convert(decoder.settings, _Mixture)
    count, chosen = config.num_local_experts or config.num_experts, config.num_experts_per_tok

    def mixture(layer: Layer, x: Op) -> Op:
        if decoder.activation != "silu":
            raise StartupError("A hidden_act other than silu is not supported in a mixture of experts.")
        route = layer.route("mlp.gate", x, count, chosen, config.norm_topk_prob)
        experts = read_experts(layer, "mlp.experts", count, config.moe_intermediate_size)
        return Experts("experts", x, route, experts)

    def apply(layer: Layer, x: Op) -> Op:
        index, window = layer.index, windows[layer.index]
        is_dense = (
            not count or (index + 1) % config.decoder_sparse_step or index in (config.mlp_only_layers or ())
        )
        attention = partial(layer.attention, rope=decoder.rope, window=window, normalizes_heads=True)
        return layer.pre_norm(x, attention, layer.mlp if is_dense else partial(mixture, layer))

    return apply


def _open(settings: Settings, checkpoint: Checkpoint) -> tuple[Decoder, list[int | None]]:
    """Also returns each layer's window."""
    settings = _DEFAULTS | settings
    refuse_options(settings, "dual_chunk_attention_config", "use_mrope")
    decoder = Decoder(settings, checkpoint)
    if not settings["use_sliding_window"]:
        return decoder, [None] * decoder.config.num_hidden_layers
    return decoder, decoder.windows(
        lambda index: index >= msgspec.convert(settings["max_window_layers"], int)
    )
