"""Where a prompt's image tiles lie. Encoding one costs as much as hundreds of tokens, so a step has one."""

from bisect import bisect_right

from tokenloom._protocol.images import Tiles


class TileRuns:
    __slots__ = ("_length", "_starts")

    def __init__(self, tiles: Tiles) -> None:
        self._starts = tiles.starts
        self._length = tiles.tile_tokens

    def covers(self, position: int) -> bool:
        index = bisect_right(self._starts, position)
        return index > 0 and position < self._starts[index - 1] + self._length

    def next_start(self, position: int, default: int) -> int:
        index = bisect_right(self._starts, position)
        return self._starts[index] if index < len(self._starts) else default


def keys_with_tiles(prompt: list[int], tiles: Tiles) -> list[int]:
    """All images have the same ids, so a negative digest of its pixels stands for each tile's."""
    keys = list(prompt)
    for start, digest in zip(tiles.starts, tiles.digests, strict=True):
        keys[start : start + tiles.tile_tokens] = [~int.from_bytes(digest)] * tiles.tile_tokens
    return keys
