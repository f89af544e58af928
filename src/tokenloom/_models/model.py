"""What a family makes of a checkpoint.

A family is a function from config.json and the tensors to a `Model`, and is listed in
`_protocol/model_types.py`. A badly typed setting raises `msgspec.ValidationError`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.backend import Backend
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Activation, Embed, Linear, Norm, Normalize, Op, Projection
from tokenloom._graph.weights import Weight, rows_to_float32
from tokenloom._models.towers.tower import Tower
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import FAMILIES

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Settings = dict[str, Any]

_T = TypeVar("_T")

_OUTPUT = "lm_head.weight"
_COMPARED_ROWS = 1024  # at a time, so that two large tables are never widened whole
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Stage(NamedTuple):
    """One layer of what follows pooling."""

    projection: Projection
    activation: Activation | None = None
    norm: Norm | None = None  # comes last


class TowerSource(NamedTuple):
    """A tower's settings and tensors, which are the checkpoint's own or those of an `mmproj` file."""

    settings: Settings  # config.json
    processor: Settings  # preprocessor_config.json
    checkpoint: Checkpoint
    text: "Model"
    decoder: Backend
    most_tokens: int | None  # --image-max-tokens


@dataclass(frozen=True)
class Model:
    # config.json with the family's defaults. Whatever the family calls them, it has `vocab_size`,
    # `hidden_size`, `num_hidden_layers` and `max_position_embeddings`, and a decoder `tie_word_embeddings`.
    settings: Settings
    embed: Embed
    states: Sequence[Op]  # each layer's input, then the last one's output
    final_norm: Norm | None
    checkpoint: Checkpoint  # the view that holds lm_head.weight, if any does
    embeddings_name: str = ""  # in that view
    longest_context_reason: str = ""  # why the context cannot grow, if it is not for lack of positions
    has_segments: bool = False
    classifier: Callable[[int], list[Stage]] | None = None  # an encoder's, for a number of labels
    vision: Callable[[Backend, Path], Tower] | None = None  # opens a tower that the model cannot do without
    optional_tower: Callable[[TowerSource], Tower] | None = None  # if this fails, the text is still served
    classifier_pooling: Literal["cls", "mean", "lasttoken"] = "lasttoken"
    is_causal: bool = True
    takes_embeds: bool = True  # not if the layers read the tokens' ids as well
    state_projection: Projection | None = None  # of each token's final state, before it is pooled
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def generating(self, retain: Op | None = None) -> Graph:
        if not self.is_causal:
            raise StartupError(
                "A model with use_bidirectional_attention cannot generate; start it with --is-embedding."
            )
        return Graph(self.states[-1], self.final_norm, self.output, retain, self.logit_scale, self.logit_cap)

    def pooling(self) -> Graph:
        """It gives hidden states and no logits."""
        if self.state_projection and self.final_norm:
            return Graph(
                Linear("project", Normalize(self.states[-1], self.final_norm), [self.state_projection])
            )
        return Graph(self.states[-1], self.final_norm)

    @cached_property
    def output(self) -> Weight:
        table = self.embed.table
        if self.settings["tie_word_embeddings"] and not self._stores_other_output():
            return table
        return self.checkpoint.tensor(_OUTPUT, *table.shape)

    def check_context(self, length: int) -> None:
        positions = self.settings["max_position_embeddings"]
        if length > positions:
            reason = self.longest_context_reason or f"more than the {positions} positions that the model has"
            raise StartupError(f"--context-length {length} is {reason}.")

    def _stores_other_output(self) -> bool:
        """A merged fine-tune may keep its base's config, and transformers then takes the stored head."""
        if _OUTPUT not in self.checkpoint:
            return False
        stored, shape = self.checkpoint.as_saved(), self.embed.table.shape
        if _OUTPUT not in stored or not (stored.is_packed(_OUTPUT) or stored.shape(_OUTPUT) == shape):
            return False
        tables = [stored.tensor(name, *shape) for name in (_OUTPUT, self.embeddings_name)]
        rows = [table.read() for table in tables]
        for first in range(0, shape[0], _COMPARED_ROWS):
            blocks: list[NDArray[Any]] = [each[first : first + _COMPARED_ROWS] for each in rows]
            if tables[0].dtype != tables[1].dtype:
                blocks = [
                    rows_to_float32(x, each.dtype, shape[1]) for x, each in zip(blocks, tables, strict=True)
                ]
            if not np.array_equal(blocks[0], blocks[1]):
                return True
        return False


def describe_model(settings: Settings, checkpoint: Checkpoint) -> Model:
    """`settings` have passed `check_servable`. Only their own family's file is imported."""
    module, _, function = FAMILIES[settings["model_type"]].describer.partition(":")
    model: Model = getattr(import_module(f"{__package__}.families.{module}"), function)(settings, checkpoint)
    return model


def text_settings(settings: Settings) -> Settings:
    """Those of the text model, if config.json also describes towers for images or sound."""
    text = msgspec.convert(settings.get("text_config") or {}, Settings)
    return text | {name: value for name, value in settings.items() if value is not None or not text}


def with_defaults(settings: Settings, defaults: Settings) -> Settings:
    """For the options in which null also stands for the default."""
    return settings | {name: value for name, value in defaults.items() if settings.get(name) is None}


def require_options(settings: Settings, **allowed: Sequence[object]) -> None:
    """Each of these options must be left out, or have one of its allowed values."""
    for name, values in allowed.items():
        if settings.get(name) is not None and settings[name] not in values:
            raise StartupError(f"{name} {settings[name]!r} in config.json is not supported.")


def by_layer(entries: Sequence[_T], count: int) -> Sequence[_T]:
    if len(entries) != count:
        raise StartupError("layer_types in config.json must have an entry for each layer.")
    return entries


def refuse_options(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise StartupError(f"{name} in config.json is not supported.")


def refuse_bidirectional(settings: Settings) -> None:
    if settings.get("is_causal") is False:
        raise StartupError("Turning off is_causal in config.json is not supported.")


def activation_named(name: object, option: str) -> Activation:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise StartupError(f"{option} {name!r} in config.json is not supported.")
    return _ACTIVATIONS[name]


def layer_norm(checkpoint: Checkpoint, name: str, width: int, epsilon: float) -> Norm:
    parts = ("gamma", "beta") if f"{name}.gamma" in checkpoint else ("weight", "bias")
    weight, bias = (checkpoint.vector(f"{name}.{part}", width) for part in parts)
    return Norm(weight, epsilon, centered=True, bias=bias)
