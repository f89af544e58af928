"""Opens the back end that a configuration asks for, so that models need not know any."""

from collections.abc import Callable
from typing import Any, Protocol

from tokenloom._backends.graph import Graph
from tokenloom._backends.runner import Runner
from tokenloom._protocol.config import EngineConfig, Quantization


class Backend(Graph[Any], Protocol):
    """A graph that can be loaded once it is described. Nothing is read before `load`."""

    threads: int
    isa: str
    saves_packed_weights: bool  # whether `load` may keep what it converts on disk, for the next start
    numerics: str  # equal on two machines exactly when they promise the same bits

    def companion(self, quantization: Quantization | None) -> "Backend":
        """An empty graph for a model that takes turns with this one, and is loaded after it.

        The two share threads, and the embeddings and output weights if both are given the same.
        """

    def available_bytes(self) -> int: ...

    def weight_bytes(self) -> int:
        """The most that the loaded weights will take."""

    def page_bytes(self) -> int: ...

    def load(self, page_count: int, on_progress: Callable[[int, int], None]) -> Runner: ...


def open_backend(config: EngineConfig) -> Backend:
    from tokenloom._backends.cpu.backend import CpuBackend, open_device

    return CpuBackend(open_device(config.threads), config.quantization)
