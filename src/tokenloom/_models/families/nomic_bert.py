"""nomic-bert: BERT's order of blocks and norms, with a rope, a gated MLP and no biases in its projections."""

from typing import Annotated, NamedTuple

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Add, Embed, Linear, Lookup, Normalize, Op, gated
from tokenloom._models.encoder import attend_with_rope, head_dim
from tokenloom._models.model import (
    Count,
    Model,
    Settings,
    Stage,
    activation_named,
    layer_norm,
    refuse_options,
    require_options,
)
from tokenloom._models.rope import read_rope
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import CLASSIFIER

_EMBEDDINGS = "embeddings.word_embeddings.weight"
# The published configs are those of the publisher's own code.
_RENAMED = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "max_trained_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}
_UNSUPPORTED = (
    "moe_every_n_layers",
    "causal",
    "prenorm",
    "parallel_block",
    "use_rms_norm",
    "qkv_proj_bias",
    "mlp_fc1_bias",
    "mlp_fc2_bias",
    "rotary_emb_interleaved",
    "rotary_emb_scale_base",
    "scale_attn_by_inverse_layer_idx",
    "norm_mlp",
)


class _Names(NamedTuple):
    first_norm: str
    layers: str
    qkv: tuple[str, ...]
    out: str
    mlp: tuple[str, str, str]  # gate, up and down
    norms: tuple[str, str]


_PUBLISHED = _Names(
    "emb_ln", "encoder.layers", ("attn.Wqkv",), "attn.out_proj", ("fc12", "fc11", "fc2"), ("norm1", "norm2")
)
_TRANSFORMERS = _Names(
    "embeddings.LayerNorm",
    "layers",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj",
    ("gate_proj", "up_proj", "down_proj"),
    ("post_attention_layernorm", "post_mlp_layernorm"),
)


class _Config(msgspec.Struct):
    vocab_size: Count = 30528
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    head_dim: Annotated[int, msgspec.Meta(gt=0, le=1024)] | None = None
    max_position_embeddings: Count = 2048
    type_vocab_size: Count = 2
    hidden_act: str = "silu"
    layer_norm_eps: float = 1e-12


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    refuse_options(settings, *_UNSUPPORTED)
    require_options(
        settings, activation_function=["swiglu"], rotary_emb_fraction=[1], scale_attn_weights=[True]
    )
    renamed = {ours: settings[theirs] for theirs, ours in _RENAMED.items() if settings.get(theirs)}
    settings = {"rope_theta": 1000.0} | renamed | settings
    config = msgspec.convert(settings, _Config)
    settings |= msgspec.structs.asdict(config)
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    dim, activation = (
        config.head_dim or head_dim(hidden, heads),
        activation_named(config.hidden_act, "hidden_act"),
    )
    rope = read_rope(settings)
    if rope.rope_type == "dynamic":  # which changes nothing within the trained positions, and we stop there
        rope.rope_type = "default"
    tensors = checkpoint.holding(_EMBEDDINGS, "", "nomic_bert", "bert")
    names = _TRANSFORMERS if f"{_TRANSFORMERS.first_norm}.weight" in tensors else _PUBLISHED

    embed = Embed(tensors.tensor(_EMBEDDINGS, config.vocab_size, hidden))
    segments = tensors.tensor("embeddings.token_type_embeddings.weight", config.type_vocab_size, hidden)
    states: list[Op] = [Add(embed, Lookup(segments, "segment"))]
    norm = layer_norm(tensors, names.first_norm, hidden, config.layer_norm_eps)
    for index in range(config.num_hidden_layers):
        layer = tensors.under(f"{names.layers}.{index}")
        x: Op = Normalize(states[-1], norm)
        qkv = [layer.projection(name, 3 * heads * dim // len(names.qkv), hidden, False) for name in names.qkv]
        attended = attend_with_rope(x, qkv, dim, rope.rope(dim))
        x = Add(x, Linear("out", attended, [layer.projection(names.out, hidden, heads * dim, False)]))
        between, norm = (layer_norm(layer, name, hidden, config.layer_norm_eps) for name in names.norms)
        x = Normalize(x, between)
        gate, up = (layer.projection(f"mlp.{name}", inner, hidden, False) for name in names.mlp[:2])
        down = layer.projection(f"mlp.{names.mlp[2]}", hidden, inner, False)
        states.append(Add(x, Linear("down", gated("gate/up", x, gate, up, activation), [down])))
    return Model(
        settings,
        embed,
        states,
        norm,
        checkpoint,
        has_segments=config.type_vocab_size > 1,
        classifier=_refuse_classifier,
        is_causal=False,
    )


def _refuse_classifier(label_count: int) -> list[Stage]:
    raise StartupError(f"NomicBert{CLASSIFIER} is not supported.")
