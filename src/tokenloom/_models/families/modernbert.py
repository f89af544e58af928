"""ModernBERT: a norm before each block, a gated MLP, and windowed layers with a rope of their own."""

from typing import Any, Literal

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import outputs_of
from tokenloom._graph.ops import Add, Embed, Linear, Norm, Normalize, Op, Rope, gated
from tokenloom._models.encoder import attend_with_rope, head_dim
from tokenloom._models.model import Count, Model, Settings, Stage, activation_named, by_layer
from tokenloom._models.rope import read_layer_rope

_EMBEDDINGS = "embeddings.tok_embeddings.weight"


class _Config(msgspec.Struct):
    vocab_size: Count = 50368
    hidden_size: Count = 768
    intermediate_size: Count = 1152
    num_hidden_layers: Count = 22
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 8192
    hidden_activation: str = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Count = 128  # half of it lies on each side
    sliding_window: Count | None = None  # that half, which transformers takes instead
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False
    # transformers 4 writes the first four, and 5 the last two.
    global_attn_every_n_layers: Count = 3
    global_rope_theta: float = 160000.0
    local_rope_theta: float | None = 10000.0
    rope_scaling: dict[str, Any] | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_parameters: dict[str, dict[str, Any] | None] | None = None

    def slides(self, index: int) -> bool:
        if self.layer_types is None:
            return index % self.global_attn_every_n_layers != 0
        return by_layer(self.layer_types, self.num_hidden_layers)[index] == "sliding_attention"

    def rope(self, slides: bool, dim: int) -> Rope:
        kind = "sliding_attention" if slides else "full_attention"
        theta = (slides and self.local_rope_theta) or self.global_rope_theta
        own = (
            {"rope_theta": theta} | ((self.rope_parameters or {}).get(kind) or {}) | (self.rope_scaling or {})
        )
        settings = {"max_position_embeddings": self.max_position_embeddings, "rope_parameters": {kind: own}}
        return read_layer_rope(settings, kind).rope(dim)


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    config, tensors = msgspec.convert(settings, _Config), checkpoint.holding(_EMBEDDINGS, "model", "")
    hidden, inner = config.hidden_size, config.intermediate_size
    dim = head_dim(hidden, config.num_attention_heads)
    activation = activation_named(config.hidden_activation, "hidden_activation")
    reach = config.sliding_window or config.local_attention // 2

    def norm(stored: Checkpoint, name: str) -> Norm:
        bias = stored.vector(f"{name}.bias", hidden) if config.norm_bias else None
        return Norm(stored.vector(f"{name}.weight", hidden), config.norm_eps, centered=True, bias=bias)

    def classifier(label_count: int) -> list[Stage]:
        return [
            Stage(
                checkpoint.projection("head.dense", hidden, hidden, config.classifier_bias),
                activation_named(config.classifier_activation, "classifier_activation"),
                norm(checkpoint, "head.norm"),
            ),
            Stage(checkpoint.projection("classifier", label_count, hidden, True)),
        ]

    embed = Embed(tensors.tensor(_EMBEDDINGS, config.vocab_size, hidden))
    states: list[Op] = [Normalize(embed, norm(tensors, "embeddings.norm"))]
    for index in range(config.num_hidden_layers):
        layer, x, slides = tensors.under(f"layers.{index}"), states[-1], config.slides(index)
        attended = attend_with_rope(
            Normalize(x, norm(layer, "attn_norm")) if index else x,
            [layer.projection("attn.Wqkv", 3 * hidden, hidden, config.attention_bias)],
            dim,
            config.rope(slides, dim),
            reach + 1 if slides else None,
        )
        x = Add(
            x, Linear("out", attended, [layer.projection("attn.Wo", hidden, hidden, config.attention_bias)])
        )
        joined = layer.projection("mlp.Wi", 2 * inner, hidden, config.mlp_bias)
        gate, up = outputs_of(joined, 0, inner), outputs_of(joined, inner, inner)
        widened = gated("gate/up", Normalize(x, norm(layer, "mlp_norm")), gate, up, activation)
        states.append(
            Add(x, Linear("down", widened, [layer.projection("mlp.Wo", hidden, inner, config.mlp_bias)]))
        )
    return Model(
        settings | msgspec.structs.asdict(config),
        embed,
        states,
        norm(tensors, "final_norm"),
        checkpoint,
        classifier=classifier,
        classifier_pooling=config.classifier_pooling,
        is_causal=False,
    )
