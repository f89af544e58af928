"""The encoders: BERT, RoBERTa, XLM-R and DistilBERT, which differ in names and in little else."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from tokenloom._backends.graph import Activation, Graph, Heads, Norm, Projection, Value
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import rows
from tokenloom._models.decoder import Count, activation_named, check_positions
from tokenloom._protocol.errors import StartupError

Stage = tuple[Projection, Activation | None]
"""One layer of what follows pooling."""


class _Layer(NamedTuple):
    prefix: str
    qkv: tuple[str, str, str]
    out: str
    attention_norm: str
    up: str
    down: str
    norm: str


_BERT = _Layer(
    "encoder.layer",
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)
_DISTILBERT = _Layer(
    "transformer.layer",
    ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)
_DISTILBERT_SETTINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}


class _Family(NamedTuple):
    prefix: str
    layer: _Layer
    classifier: tuple[str, Activation, str]  # a hidden layer, its activation, and the layer of logits


_ROBERTA = _Family("roberta", _BERT, ("classifier.dense", "tanh", "classifier.out_proj"))
_FAMILIES = {
    "bert": _Family("bert", _BERT, ("bert.pooler.dense", "tanh", "classifier")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": _Family("distilbert", _DISTILBERT, ("pre_classifier", "relu", "classifier")),
}
"""By `model_type`: one for each of `model_types.ENCODERS`."""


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
    """Has the `settings`, `check_context` and `describe_states` of a `Decoder`."""

    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        self._family = family = _FAMILIES[settings["model_type"]]
        for name in ("is_decoder", "add_cross_attention", "pruned_heads"):
            if settings.get(name):
                raise StartupError(f"{name} in config.json is not supported.")
        if family.layer is _DISTILBERT:
            renamed = {_DISTILBERT_SETTINGS.get(name, name): value for name, value in settings.items()}
            settings = {"num_hidden_layers": 6} | renamed | {"type_vocab_size": 0, "layer_norm_eps": 1e-12}
        self._config = config = msgspec.convert(settings, _Config)
        self._activation = activation_named(config.hidden_act, "The activation")
        count = config.num_attention_heads
        dim, rest = divmod(config.hidden_size, count)
        if rest or dim % 2 or dim > 1024:
            raise StartupError(
                f"config.json has impossible heads: {count} in a width of {config.hidden_size}."
            )
        self._heads = Heads(count, count, dim, causal=False)
        self._whole = checkpoint
        self._body = checkpoint.holding("embeddings.word_embeddings.weight", family.prefix, "")
        # RoBERTa numbers its positions from one past the padding token's id.
        self._first_position = (config.pad_token_id or 0) + 1 if family is _ROBERTA else 0
        self.has_segments = config.type_vocab_size > 1
        self.settings = settings | {
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "num_hidden_layers": config.num_hidden_layers,
            "max_position_embeddings": config.max_position_embeddings - self._first_position,
        }

    def check_context(self, length: int) -> None:
        check_positions(length, self.settings)

    def describe_states(self, graph: Graph[Value]) -> None:
        config, names = self._config, self._family.layer
        hidden, inner = config.hidden_size, config.intermediate_size
        x = self._embed(graph)
        norm = self._norm(self._body, "embeddings.LayerNorm")
        for index in range(config.num_hidden_layers):
            layer = self._body.under(f"{names.prefix}.{index}")
            # Each sum is normalised in place of its input, so the next block adds onto the normalised rows.
            x = graph.copy(x, norm)
            query, key, value = (layer.projection(name, hidden, hidden, True) for name in names.qkv)
            # Softmax cancels the key's bias. Left in, a large one (e5) swamps the 16 bits that a key keeps.
            qkv = graph.linear("qkv", x, [query, replace(key, bias=None), value])
            out = layer.projection(names.out, hidden, hidden, True)
            graph.add_linear("out", x, graph.attention(qkv, self._heads), out)
            x = graph.copy(x, self._norm(layer, names.attention_norm))
            up = layer.projection(names.up, inner, hidden, True)
            widened = graph.linear("up", x, [up], activation=self._activation)
            graph.add_linear("down", x, widened, layer.projection(names.down, hidden, inner, True))
            norm = self._norm(layer, names.norm)
        graph.head(x, None, norm)

    def classifier(self, label_count: int) -> list[Stage]:
        """From the first token's state to the logits."""
        first, activation, last = self._family.classifier
        hidden = self._config.hidden_size
        return [
            (self._whole.projection(first, hidden, hidden, True), activation),
            (self._whole.projection(last, label_count, hidden, True), None),
        ]

    def _embed(self, graph: Graph[Value]) -> Value:
        config, tables = self._config, self._body.under("embeddings")
        hidden, first = config.hidden_size, self._first_position
        x = graph.embed(tables.tensor("word_embeddings.weight", config.vocab_size, hidden))
        if config.type_vocab_size:
            segments = tables.tensor("token_type_embeddings.weight", config.type_vocab_size, hidden)
            graph.add_lookup(x, segments, "segment")
        positions = tables.tensor("position_embeddings.weight", config.max_position_embeddings, hidden)
        graph.add_lookup(x, rows(positions, first, config.max_position_embeddings - first), "position")
        return x

    def _norm(self, checkpoint: Checkpoint, name: str) -> Norm:
        parts = ("gamma", "beta") if f"{name}.gamma" in checkpoint else ("weight", "bias")
        weight, bias = (checkpoint.vector(f"{name}.{part}", self._config.hidden_size) for part in parts)
        return Norm(weight, self._config.layer_norm_eps, centered=True, bias=bias)
