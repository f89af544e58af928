"""The blocks of encoders that are built as BERT is, with a layer norm after each sum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import rows
from tokenloom._graph.ops import (
    Activate,
    Activation,
    Add,
    Attend,
    Embed,
    Linear,
    Lookup,
    Norm,
    Normalize,
    Op,
    Projection,
    Rope,
    Rotate,
    StoreKv,
    split,
)
from tokenloom._graph.weights import Floats
from tokenloom._models.model import (
    Count,
    Model,
    Settings,
    Stage,
    activation_named,
    layer_norm,
    refuse_options,
)
from tokenloom._protocol.errors import StartupError


class LayerNames(NamedTuple):
    prefix: str = "encoder.layer"
    qkv: tuple[str, str, str] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    norm: str = "output.LayerNorm"


Classifier = tuple[str, Activation, str]
"""The name of a hidden layer, its activation, and the name of the layer of logits."""


class _Config(msgspec.Struct):
    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    type_vocab_size: Annotated[int, msgspec.Meta(ge=0)] = 2
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)] | None = 1
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"


class Encoder:
    """One checkpoint's sizes and tensors. The body's are bare, or under `prefix`."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, prefix: str) -> None:
        refuse_options(settings, "is_decoder", "add_cross_attention", "pruned_heads")
        self.config = config = msgspec.convert(settings, _Config)
        self.tensors = checkpoint.holding("embeddings.word_embeddings.weight", prefix, "")
        self._settings, self._checkpoint = settings, checkpoint
        self._activation = activation_named(config.hidden_act, "The activation")
        self._dim = head_dim(config.hidden_size, config.num_attention_heads)

    def stack(
        self,
        names: LayerNames,
        classifier: Classifier,
        first_position: int = 0,
        distance_bias: Floats | None = None,
    ) -> Model:
        config, hidden, inner = self.config, self.config.hidden_size, self.config.intermediate_size
        embed = Embed(self.tensors.tensor("embeddings.word_embeddings.weight", config.vocab_size, hidden))
        states = [self._add_positions(embed, first_position)]
        norm = self._norm(self.tensors, "embeddings.LayerNorm")
        for index in range(config.num_hidden_layers):
            layer = self.tensors.under(f"{names.prefix}.{index}")
            x: Op = Normalize(states[-1], norm)
            qkv = [layer.projection(name, hidden, hidden, True) for name in names.qkv]
            attended = attend_to_all(x, qkv, self._dim, distance_bias)
            x = Add(x, Linear("out", attended, [layer.projection(names.out, hidden, hidden, True)]))
            x = Normalize(x, self._norm(layer, names.attention_norm))
            widened = Linear("up", x, [layer.projection(names.up, inner, hidden, True)])
            down = layer.projection(names.down, hidden, inner, True)
            states.append(Add(x, Linear("down", Activate(widened, self._activation), [down])))
            norm = self._norm(layer, names.norm)
        sizes = {
            "vocab_size": config.vocab_size,
            "hidden_size": hidden,
            "num_hidden_layers": config.num_hidden_layers,
            "max_position_embeddings": config.max_position_embeddings - first_position,
        }
        return Model(
            self._settings | sizes,
            embed,
            states,
            norm,
            self._checkpoint,
            has_segments=config.type_vocab_size > 1,
            classifier=lambda label_count: self._stages(classifier, label_count),
            classifier_pooling="cls",
            is_causal=False,
        )

    def _add_positions(self, x: Op, first: int) -> Op:
        config, tables = self.config, self.tensors.under("embeddings")
        if config.type_vocab_size:
            segments = tables.tensor("token_type_embeddings.weight", config.type_vocab_size, x.width)
            x = Add(x, Lookup(segments, "segment"))
        positions = tables.tensor("position_embeddings.weight", config.max_position_embeddings, x.width)
        return Add(x, Lookup(rows(positions, first, config.max_position_embeddings - first), "position"))

    def _stages(self, classifier: Classifier, label_count: int) -> list[Stage]:
        """From the first token's state to the logits."""
        (first, activation, last), hidden = classifier, self.config.hidden_size
        return [
            Stage(self._checkpoint.projection(first, hidden, hidden, True), activation),
            Stage(self._checkpoint.projection(last, label_count, hidden, True)),
        ]

    def _norm(self, checkpoint: Checkpoint, name: str) -> Norm:
        return layer_norm(checkpoint, name, self.config.hidden_size, self.config.layer_norm_eps)


def head_dim(width: int, count: int) -> int:
    dim, rest = divmod(width, count)
    if rest or dim % 2 or dim > 1024:
        raise StartupError(f"config.json has impossible heads: {count} in a width of {width}.")
    return dim


def attend_with_rope(x: Op, qkv: Sequence[Projection], dim: int, rope: Rope, window: int | None = None) -> Op:
    """`qkv` is the three projections, or one that holds them all."""
    projected = Linear("qkv", x, qkv)
    queries, keys, values = split(projected, [projected.width // 3] * 3)
    kv = StoreKv(Rotate(keys, dim, rope), values, dim)
    return Attend(Rotate(queries, dim, rope), kv, window=window, causal=False)


def attend_to_all(x: Op, qkv: Sequence[Projection], dim: int, distance_bias: Floats | None = None) -> Op:
    query, key, value = qkv
    # Softmax cancels the key's bias. Left in, a large one (e5) swamps the 16 bits that a key keeps.
    queries, keys, values = split(Linear("qkv", x, [query, replace(key, bias=None), value]), [x.width] * 3)
    return Attend(queries, StoreKv(keys, values, dim), causal=False, distance_bias=distance_bias)
