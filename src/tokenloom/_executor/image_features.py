"""Puts the features of image tiles in the place of a prompt's embeddings."""

import mmap
import os
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from typing import cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.runner import Floats
from tokenloom._executor.prompt_extras import SpanInputs
from tokenloom._models.towers.tower import Tower, places_of
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import ImageFormat, SharedFile, Tiles
from tokenloom._protocol.worker import Submit


class ImageReader:
    def __init__(self, encoder: Tower | None, refusal: str = "") -> None:
        """`refusal` tells why there is no encoder."""
        self._encoder = encoder
        self._refusal = refusal
        self._mapped: WeakValueDictionary[SharedFile, mmap.mmap] = WeakValueDictionary()  # samples share one

    def check_tower(self, request: Submit) -> None:
        """New weights may lack the tower, even after `receive` has passed the request."""
        if request.tiles is not None and self._encoder is None and self._refusal:
            raise RequestError(f"The weights now in use take no images: send text alone. {self._refusal}")

    def receive(self, request: Submit) -> None:
        """Checks a request's tiles, and maps shared pixels into it for as long as they are referred to."""
        tiles = request.tiles
        if tiles is None:
            return
        self.check_tower(request)
        if self._encoder is None or request.input_embeds is not None:
            raise RequestError("Images need a model that takes them, and a prompt of tokens.")
        if tiles.shared is not None:
            mapped = self._mapped[tiles.shared] = self._mapped.get(tiles.shared) or _map(tiles.shared)
            tiles.pixels = cast(bytes, mapped)
        if not _fit(tiles, self._encoder.tiling, len(request.prompt)):
            raise RequestError("The request's image tiles do not fit its prompt or this model.")

    def features(self, request: Submit) -> "ImageFeatures":
        """For a request with tiles that `receive` has passed."""
        assert self._encoder is not None and request.tiles is not None
        return ImageFeatures(self._encoder, request.tiles)


class RopePlaces:
    """On a rope of three axes, a tile takes only as many positions as its longer side has tokens."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles, self._runs = tiles, tiles.runs()
        # Before each tile, and after the last.
        self._shifts = [0, *accumulate(max(across, down) - across * down for across, down in tiles.grids)]

    def of(self, start: int, count: int) -> tuple[NDArray[np.int32] | None, int]:
        """The `rope_positions` and `rope_shift` of a span."""
        end = start + count
        begun = bisect_right(self._tiles.starts, end - 1)
        if not begun or self._runs[begun - 1].stop <= start:
            return None, self._shifts[begun]
        return self._positions[start : min(end, self._runs[begun - 1].stop)], self._shifts[begun]

    @cached_property
    def _positions(self) -> NDArray[np.int32]:
        """Up to the end of the last tile."""
        pieces: list[NDArray[np.signedinteger]] = []
        end = 0
        for run, (across, down), shift in zip(self._runs, self._tiles.grids, self._shifts, strict=False):
            text = np.arange(end, run.start).repeat(3).reshape(-1, 3)
            pieces += [text + shift, places_of(down, across) + (run.start + shift)]
            end = run.stop
        return np.concatenate(pieces).astype(np.int32)


class ImageFeatures:
    """Pixels are kept, since a retraction reads the prompt again. Features last until they are read."""

    def __init__(self, encoder: Tower, tiles: Tiles) -> None:
        self._encoder = encoder
        self._tiles, self._runs = tiles, tiles.runs()
        self._pixels = []
        pixels = np.frombuffer(tiles.pixels or b"", np.uint8)
        for width, height in filter(None, map(encoder.tiling.pixels_of, tiles.grids)):
            own, pixels = np.split(pixels, [3 * width * height])
            self._pixels.append(own.reshape(height, width, 3))
        self._places = RopePlaces(tiles) if encoder.has_rope_axes else None
        self._partly_read: dict[int, Floats] = {}

    def inputs(self, tokens: list[int], start: int) -> SpanInputs:
        """A chunk ends before a tile, so one can only lead it."""
        encoder, index = self._encoder, bisect_right(self._tiles.starts, start) - 1
        positions, shift = self._places.of(start, len(tokens)) if self._places else (None, 0)
        if index < 0 or start not in (run := self._runs[index]):
            return SpanInputs(tokens, rope_shift=shift)
        features = self._partly_read.get(index)
        if features is None:
            features = encoder.encode(self._pixels[index])
        offset = start - run.start
        rows = features[offset : offset + len(tokens)]
        count = len(rows)
        self._partly_read = {index: features} if offset + count < len(features) else {}
        embeds, supplied = map(np.ascontiguousarray, np.hsplit(rows, [encoder.width]))
        return SpanInputs(
            [encoder.filler_id] * count + tokens[count:],  # the scheduler has cache keys there, not ids
            embeds,
            supplied if supplied.size else None,
            positions,
            shift,
            count if self._tiles.are_mutual else 0,
        )


def _fit(tiles: Tiles, tiling: ImageFormat, prompt_length: int) -> bool:
    sizes = list(filter(None, map(tiling.pixels_of, tiles.grids)))
    if not 0 < len(tiles.starts) == len(tiles.digests) == len(tiles.grids) == len(sizes):
        return False
    edges = [0, *(edge for run in tiles.runs() for edge in (run.start, run.stop)), prompt_length]
    return edges == sorted(edges) and len(tiles.pixels or b"") == sum(3 * size[0] * size[1] for size in sizes)


def _map(shared: SharedFile) -> mmap.mmap:
    def is_ours(status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) == (shared.device, shared.inode)

    reason = "the request has ended"
    try:
        if is_ours(os.stat(shared.path)):
            descriptor = os.open(shared.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                if is_ours(os.fstat(descriptor)):
                    return mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
            finally:
                os.close(descriptor)
    except (OSError, ValueError) as error:
        reason = str(error)
    raise RequestError(f"The worker cannot reach the request's images: {reason}.", 503)
