"""What a family that takes images adds to a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.registry import Backend
from tokenloom._backends.runner import Floats
from tokenloom._protocol.images import Tiling


class TileEncoder(Protocol):
    tiling: Tiling
    backends: Sequence[Backend]

    def load(self) -> None:
        """Call it after the decoder is loaded."""

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        """The embeddings of the tile's positions in a prompt, from its rows of RGB pixels."""


class TakesImages(ABC):
    @abstractmethod
    def describe_vision(self, decoder: Backend, folder: Path) -> TileEncoder:
        """Describes companions of `decoder`."""
