"""Turns a call's images into tiles and tokens, on threads of their own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from PIL import Image

from tokenloom._frontend.images.decoding import count_pixels, open_image, to_rgb
from tokenloom._frontend.images.marks import Marks
from tokenloom._frontend.images.pixel_store import Pixels
from tokenloom._frontend.images.scaling import ScaledLayout
from tokenloom._frontend.images.sources import Sources
from tokenloom._frontend.images.tiling import Layout
from tokenloom._frontend.offload import offload_within
from tokenloom._frontend.receipts.issuing import image_digest
from tokenloom._frontend.requests import costs, limits
from tokenloom._frontend.requests.budget import Account
from tokenloom._frontend.requests.limits import BadImage
from tokenloom._frontend.requests.validation import prompt_too_long
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import ImageInput, Scaling, Tiles
from tokenloom._protocol.worker import Ready

_READERS = 8  # they wait for other hosts
_DECODERS = 2  # they take cores from the worker, and each may hold a whole photograph


@dataclass
class CallCost:
    account: Account
    pixels: int = 0


class Preparer:
    def __init__(self, info: Ready, marks: Marks, sources: Sources) -> None:
        self._info = info
        self._marks = marks
        self._sources = sources
        self._readers = ThreadPoolExecutor(_READERS, "image-readers")
        self._decoders = ThreadPoolExecutor(_DECODERS, "image-decoders")

    async def prepare(
        self,
        prompt: list[int],
        images: list[ImageInput],
        pixels: Pixels,
        cost: CallCost,
        digests: list[tuple[str, bool]] | None,
    ) -> tuple[list[int], Tiles]:
        """`prompt` has one mark for each image, or has them laid out by transformers' processor.

        `digests` gains an entry for each image, for a receipt.
        """
        marks, tiling = self._marks, self._marks.tiling
        is_laid_out = marks.are_laid_out(prompt, len(images))
        tiles = Tiles(
            starts=[], digests=[], grids=[], are_mutual=isinstance(tiling, Scaling) and tiling.is_mutual
        )
        layouts = []
        for number, image in enumerate(images, 1):
            try:
                layouts.append(await self._add(image, pixels, tiles, cost, digests))
            except BadImage as error:
                raise RequestError(f"Image {number} {error}.", param="image_data") from None
        if not is_laid_out:
            pieces = (layout.tokens(marks.encode) for layout in layouts)
            prompt = [id for token in prompt for id in (next(pieces) if token == marks.id else [token])]
        tiles.starts = marks.starts_of_runs(prompt, [across * down for across, down in tiles.grids])
        tiles.pixels, tiles.shared = pixels.inline, pixels.shared
        return prompt, tiles

    async def _add(
        self,
        image: ImageInput,
        pixels: Pixels,
        tiles: Tiles,
        cost: CallCost,
        digests: list[tuple[str, bool]] | None,
    ) -> Layout | ScaledLayout:
        run, source, account = asyncio.get_running_loop().run_in_executor, image.source, cost.account
        if not isinstance(source, Image.Image):
            source = await run(self._readers, self._sources.read, source)
        async with account.borrow(len(source) if isinstance(source, bytes) else 0, "its images"):
            if digests is not None:
                digests.append((await run(self._decoders, image_digest, source), image.low_detail))
            count = await run(self._decoders, _count_pixels, source)
            cost.pixels += count
            if cost.pixels > limits.MAX_CALL_PIXELS:
                raise BadImage(f"takes the call past its limit of {limits.MAX_CALL_PIXELS:,} pixels")
            cut = partial(self._cut, source, image.low_detail, pixels, tiles)
            layout = await offload_within(
                account, costs.PIXEL_BYTES * count, "its images", cut, self._decoders
            )
        await account.add(layout.byte_count, "its images")
        return layout

    def _cut(
        self, source: bytes | Image.Image, low_detail: bool, pixels: Pixels, tiles: Tiles
    ) -> Layout | ScaledLayout:
        """The decoded picture lives only here, on a decoder's thread."""
        picture, tiling = to_rgb(_opened(source)), self._marks.tiling
        layout = (
            ScaledLayout(picture.size, tiling, low_detail)
            if isinstance(tiling, Scaling)
            else Layout(picture.size, tiling, low_detail)
        )
        tiles.grids += layout.grids
        tokens = sum(across * down for across, down in tiles.grids)
        if tokens > self._info.max_sequence_tokens:
            raise prompt_too_long(f"more than {tokens}", self._info)
        for tile in layout.tiles(picture):
            pixels.write(tile)
            tiles.digests.append(layout.digest(tile))
        return layout


def _opened(source: bytes | Image.Image) -> Image.Image:
    return open_image(source) if isinstance(source, bytes) else source


def _count_pixels(source: bytes | Image.Image) -> int:
    return count_pixels(_opened(source))
