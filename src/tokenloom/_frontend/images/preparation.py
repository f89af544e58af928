"""Turns a call's images into tiles and tokens, on threads of their own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from PIL import Image

from tokenloom._frontend.images.decoding import count_pixels, open_image, to_rgb
from tokenloom._frontend.images.marks import Marks
from tokenloom._frontend.images.pixel_store import Pixels, PixelStore
from tokenloom._frontend.images.scaling import ScaledLayout
from tokenloom._frontend.images.sources import Sources
from tokenloom._frontend.images.tiling import Layout
from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.limits import BadImage
from tokenloom._frontend.requests.validation import prompt_too_long
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import ImageInput, Scaling, Tiles
from tokenloom._protocol.worker import Ready

_READERS = 8  # they wait for other hosts
_DECODERS = 2  # they take cores from the worker, and each may hold a whole photograph


@dataclass
class CallCost:
    pixels: int = 0


class Preparer:
    def __init__(self, info: Ready, marks: Marks, sources: Sources, store: PixelStore) -> None:
        self._info = info
        self._marks = marks
        self._sources = sources
        self._store = store
        self._readers = ThreadPoolExecutor(_READERS, "image-readers")
        self._decoders = ThreadPoolExecutor(_DECODERS, "image-decoders")
        self._decoder_slots = asyncio.Semaphore(_DECODERS)

    async def prepare(
        self, prompt: list[int], images: list[ImageInput], pixels: Pixels, cost: CallCost
    ) -> tuple[list[int], Tiles]:
        """`prompt` has one mark for each image, or has them laid out by transformers' processor."""
        marks, tiling = self._marks, self._marks.tiling
        is_laid_out = marks.are_laid_out(prompt, len(images))
        tiles = Tiles(
            starts=[], digests=[], grids=[], are_mutual=isinstance(tiling, Scaling) and tiling.is_mutual
        )
        layouts = []
        for number, image in enumerate(images, 1):
            try:
                layouts.append(await self._add(image, pixels, tiles, cost))
            except BadImage as error:
                raise RequestError(f"Image {number} {error}.", param="image_data") from None
        if not is_laid_out:
            pieces = (layout.tokens(marks.encode) for layout in layouts)
            prompt = [id for token in prompt for id in (next(pieces) if token == marks.id else [token])]
        tiles.starts = marks.starts_of_runs(prompt, [across * down for across, down in tiles.grids])
        tiles.pixels, tiles.shared = pixels.inline, pixels.shared
        return prompt, tiles

    async def _add(
        self, image: ImageInput, pixels: Pixels, tiles: Tiles, cost: CallCost
    ) -> Layout | ScaledLayout:
        run, tiling = asyncio.get_running_loop().run_in_executor, self._marks.tiling
        source = image.source
        if not isinstance(source, Image.Image):
            source = await run(self._readers, self._sources.read, source)
        async with self._decoder_slots:
            picture = await run(self._decoders, _decode, source, cost)
            layout = (
                ScaledLayout(picture.size, tiling, image.low_detail)
                if isinstance(tiling, Scaling)
                else Layout(picture.size, tiling, image.low_detail)
            )
            tiles.grids += layout.grids
            tokens = sum(across * down for across, down in tiles.grids)
            if tokens > self._info.max_sequence_tokens:
                raise prompt_too_long(f"more than {tokens}", self._info)
            self._store.reserve(pixels, layout.byte_count)
            tiles.digests += await run(self._decoders, _write_tiles, picture, layout, pixels)
        return layout


def _decode(source: bytes | Image.Image, cost: CallCost) -> Image.Image:
    image = open_image(source) if isinstance(source, bytes) else source
    cost.pixels += count_pixels(image)
    if cost.pixels > limits.MAX_CALL_PIXELS:
        raise BadImage(f"takes the call past its limit of {limits.MAX_CALL_PIXELS:,} pixels")
    return to_rgb(image)


def _write_tiles(picture: Image.Image, layout: Layout | ScaledLayout, pixels: Pixels) -> list[bytes]:
    digests = []
    for tile in layout.tiles(picture):
        pixels.write(tile)
        digests.append(layout.digest(tile))
    return digests
