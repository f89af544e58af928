"""Puts the features of image tiles in the place of a prompt's embeddings."""

import mmap
import os
from bisect import bisect_right
from typing import cast
from weakref import WeakValueDictionary

import numpy as np

from tokenloom._backends.runner import Floats
from tokenloom._models.model import TileEncoder
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import SharedFile
from tokenloom._protocol.worker import Submit


class ImageReader:
    def __init__(self, encoder: TileEncoder | None) -> None:
        self._encoder = encoder
        self._mapped: WeakValueDictionary[SharedFile, mmap.mmap] = WeakValueDictionary()  # samples share one

    def receive(self, request: Submit) -> None:
        """Checks a request's tiles, and maps shared pixels into it for as long as they are referred to."""
        tiles = request.tiles
        if tiles is None:
            return
        if self._encoder is None or request.input_embeds is not None:
            raise RequestError("Images need a model that takes them, and a prompt of tokens.")
        if tiles.shared is not None:
            mapped = self._mapped[tiles.shared] = self._mapped.get(tiles.shared) or _map(tiles.shared)
            tiles.pixels = cast(bytes, mapped)
        tiling, starts = self._encoder.tiling, tiles.starts
        edges = [0, *(edge for start in starts for edge in (start, start + tiling.tile_tokens))]
        if not (
            tiles.tile_tokens == tiling.tile_tokens
            and 0 < len(starts) == len(tiles.digests) == len(tiles.pixels or b"") / tiling.tile_bytes
            and edges == sorted(edges)
            and edges[-1] <= len(request.prompt)
        ):
            raise RequestError("The request's image tiles do not fit its prompt or this model.")

    def features(self, request: Submit) -> "ImageFeatures":
        """For a request with tiles that `receive` has passed."""
        assert self._encoder is not None and request.tiles is not None and request.tiles.pixels is not None
        return ImageFeatures(self._encoder, request.tiles.starts, request.tiles.pixels)


class ImageFeatures:
    """Pixels are kept, since a retraction reads the prompt again. Features last until they are read."""

    def __init__(self, encoder: TileEncoder, starts: list[int], pixels: bytes) -> None:
        self._encoder = encoder
        self._starts = starts
        self._tiles = np.frombuffer(pixels, np.uint8).reshape(len(starts), -1)
        self._partly_read: dict[int, Floats] = {}

    def inputs(self, tokens: list[int], start: int) -> tuple[list[int], Floats | None]:
        """A chunk's `Span.tokens` and `Span.embeds`. A chunk ends before a tile, so one can only lead it."""
        index = bisect_right(self._starts, start) - 1
        tiling = self._encoder.tiling
        if index < 0 or (offset := start - self._starts[index]) >= tiling.tile_tokens:
            return tokens, None
        features = self._partly_read.get(index)
        if features is None:
            features = self._encoder.encode(self._tiles[index])
        rows = features[offset : offset + len(tokens)]
        self._partly_read = {index: features} if offset + len(rows) < len(features) else {}
        # The scheduler's tokens for these positions are cache keys, not ids.
        return [tiling.token_id] * len(rows) + tokens[len(rows) :], rows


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
