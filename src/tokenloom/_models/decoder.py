"""What every family of decoders has: a body of layers, and output weights that only generation needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic

import msgspec

from tokenloom._backends.graph import Activation, Graph, Norm, Value, Weight
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._protocol.errors import StartupError

Count = Annotated[int, msgspec.Meta(gt=0)]

Tap = Callable[[int, Value], None]
"""Is shown each layer's index and input while a model is described, and may add ops that read it."""

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class Ends(Generic[Value]):
    """How a described model starts and finishes, for a draft head to build on."""

    embeddings: Weight
    final: Value
    final_norm: Norm
    output: Weight


class Decoder(ABC):
    """One checkpoint of a family. A badly typed setting raises `msgspec.ValidationError`.

    `settings` is config.json with the family's defaults. Whatever the family calls them, it has `vocab_size`,
    `hidden_size`, `num_hidden_layers`, `max_position_embeddings` and `tie_word_embeddings`.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    """What transformers assumes where config.json is silent."""

    unsupported: ClassVar[tuple[str, ...]] = ()
    """Options that are refused when they are set."""

    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        self.settings = self.defaults | settings
        self._whole_checkpoint = checkpoint
        for name in self.unsupported:
            if self.settings.get(name):
                raise StartupError(f"{name} in config.json is not supported.")
        if self.settings.get("is_causal") is False:
            raise StartupError("Turning off is_causal in config.json is not supported.")

    @abstractmethod
    def body(self, graph: Graph[Value], tap: Tap[Value] | None) -> tuple[Weight, Value, Norm]:
        """Describe all but the head. Returns the embeddings, the last layer's output and the final norm."""

    def describe(self, graph: Graph[Value], tap: Tap[Value] | None = None) -> Ends[Value]:
        table, x, norm = self.body(graph, tap)
        tied = self.settings["tie_word_embeddings"]
        output = table if tied else self._whole_checkpoint.tensor("lm_head.weight", *table.shape)
        graph.head(x, output, norm)
        return Ends(table, x, norm, output)

    def describe_states(self, graph: Graph[Value]) -> None:
        """Describe a model that gives hidden states and no logits."""
        _, x, norm = self.body(graph, None)
        graph.head(x, None, norm)

    def check_context(self, length: int) -> None:
        check_positions(length, self.settings)

    def activation(self, option: str) -> Activation:
        return activation_named(self.settings[option], option)


def activation_named(name: object, option: str) -> Activation:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise StartupError(f"{option} {name!r} in config.json is not supported.")
    return _ACTIVATIONS[name]


def check_positions(length: int, settings: dict[str, Any]) -> None:
    if length > (positions := settings["max_position_embeddings"]):
        raise StartupError(
            f"--context-length {length} is more than the {positions} positions that the model has."
        )
