"""Cuts a picture into tiles and spells its place in a prompt, to the bit as Idefics3's processor does."""

from collections.abc import Callable, Iterator
from hashlib import sha256

from PIL import Image

from tokenloom._protocol.images import IMAGE_TOKEN, Size, Tiling

_LONGEST_EDGE = 4096
_BOUNDARY = "<fake_token_around_image>"


class Layout:
    """A grid of tiles followed by an overview of the whole picture; or the overview alone."""

    def __init__(self, size: Size, tiling: Tiling, low_detail: bool) -> None:
        self._tiling = tiling
        self._first_size = _first_size(size, tiling.first_size)
        self._columns = self._rows = 0
        if tiling.splits and not low_detail:
            grid = _grid(self._first_size, tiling.tile_edge)
            if grid != (1, 1):
                self._columns, self._rows = grid

    @property
    def grids(self) -> list[Size]:
        return [self._tiling.grid] * (self._columns * self._rows + 1)

    @property
    def byte_count(self) -> int:
        return len(self.grids) * 3 * self._tiling.tile_edge**2

    def digest(self, tile: bytes) -> bytes:
        return sha256(tile).digest()[:16]

    def tokens(self, encode: Callable[[str], list[int]]) -> list[int]:
        return encode(self.text())

    def text(self) -> str:
        run = IMAGE_TOKEN * self._tiling.tile_tokens
        lines = [
            "".join(f"{_BOUNDARY}<row_{row + 1}_col_{column + 1}>{run}" for column in range(self._columns))
            for row in range(self._rows)
        ]
        return "\n".join([*lines, *([""] if lines else []), f"{_BOUNDARY}<global-img>{run}{_BOUNDARY}"])

    def tiles(self, picture: Image.Image) -> Iterator[bytes]:
        edge, resample = self._tiling.tile_edge, self._tiling.resample
        picture = picture.resize(self._first_size, resample)
        if self._rows:
            picture = picture.resize((self._columns * edge, self._rows * edge), resample)
        for top in range(0, self._rows * edge, edge):
            for left in range(0, self._columns * edge, edge):
                yield picture.crop((left, top, left + edge, top + edge)).tobytes()
        yield picture.resize((edge, edge), resample).tobytes()


def _first_size(size: Size, wanted: int | Size | None) -> Size:
    if not isinstance(wanted, int):
        return wanted or size
    width, height = _with_longest_edge(size, wanted)
    is_wide = size[0] >= size[1]  # the shorter edge is made even
    size = (width, max(height + height % 2, 1)) if is_wide else (max(width + width % 2, 1), height)
    if max(size) > _LONGEST_EDGE:
        size = _with_longest_edge(size, _LONGEST_EDGE)
    return max(size[0], 1), max(size[1], 1)


def _grid(size: Size, edge: int) -> Size:
    width, height = _with_longest_edge(size, -(-max(size) // edge) * edge)
    return max(-(-width // edge), 1), max(-(-height // edge), 1)


def _with_longest_edge(size: Size, edge: int) -> Size:
    """The ratio is rounded to a float first, as it was for the pictures that the model learned from."""
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if size[0] >= size[1] else (int(edge * ratio), edge)
