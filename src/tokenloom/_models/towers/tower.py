"""What all towers share: their graphs run beside the decoder, and numpy moves the rows between them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.backend import Backend
from tokenloom._backends.runner import Runner, Span
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Rope
from tokenloom._graph.weights import Floats
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.images import ImageFormat


class Tower:
    """A subclass gives its graphs and implements `encode`."""

    has_rope_axes = False  # whether the decoder's rope tells a tile's rows and columns apart

    def __init__(self, decoder: Backend, graphs: Sequence[Graph], tiling: ImageFormat, width: int) -> None:
        self.tiling = tiling
        self.width = width  # of the decoder's embeddings
        self.filler_id = tiling.token_id  # the token that the decoder is given at a tile's positions
        # None is quantized: they read many rows at once, so smaller weights would save little time.
        self.backends = [decoder.companion(graph, None) for graph in graphs]
        self._runners: list[Runner] = []

    def load(self) -> None:
        """Call it after the decoder is loaded."""
        self._runners = [backend.load(0, lambda done, total: None) for backend in self.backends]

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        """From lines of RGB pixels, a row for each position: its embedding, then what it has `supplied`."""
        raise NotImplementedError

    def _run(self, graph: int, rows: Floats, positions: NDArray[np.int32] | None = None) -> Floats:
        runner, count = self._runners[graph], len(rows)
        span = Span([0] * count, 0, [], supplied=np.ascontiguousarray(rows), rope_positions=positions)
        runner.forward([span], list(range(count)))
        return runner.hidden_states(0, count)


def patches_of(tile: NDArray[np.uint8], levels: Floats, edge: int) -> Floats:
    """The axes are down, across, and within a patch channel, line and column. A remainder is left out."""
    down, across = (side // edge for side in tile.shape[:2])
    samples = tile[: down * edge, : across * edge].reshape(down, edge, across, edge, 3)
    values: Floats = levels[np.arange(3).reshape(3, 1, 1), samples.transpose(0, 2, 4, 1, 3)]
    return values


def cells_of(states: Floats, across: int, side: int) -> Floats:
    """From a row for each patch, the rows of each square of `side` patches."""
    width = states.shape[1]
    return (
        states.reshape(-1, side, across // side, side, width).swapaxes(1, 2).reshape(-1, side * side, width)
    )


def averaged(cells: Floats) -> Floats:
    """The order of the sum is fixed, which numpy's own does not promise."""
    total = cells[:, 0].copy()
    for index in range(1, cells.shape[1]):
        total += cells[:, index]
    return total / np.float32(cells.shape[1])


def places_of(down: int, across: int) -> NDArray[np.int32]:
    """For each entry of a grid, line by line: 0, its line and its column."""
    return np.ascontiguousarray(np.indices((1, down, across), np.int32).reshape(3, -1).T)


def axial_rope(dim: int, theta: float, axes: tuple[int, int]) -> Rope:
    """Half of a head's pairs turn by each of two columns of `places_of`."""
    if dim % 4:
        raise StartupError(f"The vision tower's heads of {dim} dimensions do not suit a rope of two axes.")
    half = tuple(theta ** (-4 * index / dim) for index in range(dim // 4))
    return Rope(half * 2, axes=tuple(axis for axis in axes for _ in half))
