"""Scales a picture to one tile, to the bit as the processors of Qwen and Gemma do."""

import math
from collections.abc import Callable, Iterator
from hashlib import sha256

from PIL import Image

from tokenloom._frontend.requests.limits import BadImage
from tokenloom._protocol.images import Scaling, Size

_MOST_RATIO = 200  # of the sides, under the rule `nearest`


class ScaledLayout:
    """The counterpart of `Layout` for a `Scaling`."""

    def __init__(self, size: Size, scaling: Scaling, low_detail: bool) -> None:
        self._scaling = scaling
        most, edge = scaling.low_detail_pixels if low_detail else scaling.most_pixels, scaling.cell_edge
        if scaling.rule == "nearest":
            grid = _nearest(size, edge, min(scaling.least_pixels, most), most)
        else:
            grid = (
                _largest(size, edge, most) if scaling.rule == "largest" else (math.isqrt(most) // edge,) * 2
            )
        self.grids = [grid]
        self._size = grid[0] * edge, grid[1] * edge
        self.byte_count = 3 * math.prod(self._size)

    def digest(self, tile: bytes) -> bytes:
        """The same bytes may make tiles of several shapes, and mean other values to another processor."""
        meaning = f"{self._size} {self._scaling.processor}".encode()
        return sha256(meaning + sha256(tile).digest()).digest()[:16]

    def tokens(self, encode: Callable[[str], list[int]]) -> list[int]:
        scaling = self._scaling
        run = [scaling.token_id] * math.prod(self.grids[0])
        return [scaling.opener_id, *run, scaling.closer_id] if scaling.adds_ends else run

    def tiles(self, picture: Image.Image) -> Iterator[bytes]:
        yield picture.resize(self._size, self._scaling.resample).tobytes()


def _nearest(size: Size, edge: int, least: int, most: int) -> Size:
    if max(size) > _MOST_RATIO * min(size):
        raise BadImage(
            f"is {size[0]} by {size[1]} pixels, and this model takes no side that is more than {_MOST_RATIO} "
            "times the other"
        )
    across, down = (round(side / edge) for side in size)
    if across * down * edge**2 > most:
        shrinkage = math.sqrt(math.prod(size) / most)
        across, down = (max(math.floor(side / shrinkage / edge), 1) for side in size)
    elif across * down * edge**2 < least:
        growth = math.sqrt(least / math.prod(size))
        across, down = (math.ceil(side * growth / edge) for side in size)
    return across, down


def _largest(size: Size, edge: int, most: int) -> Size:
    growth = math.sqrt(most / math.prod(size))
    across, down = (math.floor(growth * side / edge) for side in size)
    if across and down:
        return across, down
    length = min(max(size) // min(size), most // edge**2)
    return (length, 1) if across else (1, length)
