"""What every back end offers. It is opened for one graph, and refuses by name an op that it cannot run."""

from collections.abc import Callable
from typing import Protocol

from tokenloom._backends.runner import Runner
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Op
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.config import Quantization
from tokenloom._protocol.errors import StartupError


class Backend(Protocol):
    """No matrix is read before `load`."""

    threads: int
    isa: str
    saves_packed_weights: bool  # whether `load` may keep what it converts on disk, for the next start
    numerics: str  # equal on two machines exactly when they promise the same bits

    def companion(self, graph: Graph, quantization: Quantization | None) -> "Backend":
        """For a model that takes turns with this one, and is loaded after it.

        The two share threads, and the embeddings and output weights if both are given the same.
        """

    def available_bytes(self) -> int: ...

    def weight_bytes(self) -> int:
        """The most that the loaded weights will take."""

    def page_bytes(self) -> int: ...

    def cache_groups(self) -> CacheGroups: ...

    def load(self, page_count: int, on_progress: Callable[[int, int], None]) -> Runner: ...


class ShardBackend(Backend, Protocol):
    """A back end that has joined other shards, and so can run `Gather`."""

    has_own_memory: bool  # else the shards draw on the same

    def head_bytes(self, dim: int) -> list[int]:
        """A row of `read_pages` has these blocks for each layer, each with so many bytes for every head."""

    def take_groups_of(self, whole: Graph) -> list[int]:
        """Take on the whole model's `cache_groups`. Returns the bytes of each recurrent op's state there."""


def refusal(device: str, op: Op, detail: str = "") -> StartupError:
    return StartupError(f"--device {device} cannot run this model's {type(op).__name__} op{detail}.")
