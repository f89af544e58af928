"""Turns a call's images into tiles and tokens, on threads of their own."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import sha256

from PIL import Image

from tokenloom._frontend.images.decoding import count_pixels, open_image, to_rgb
from tokenloom._frontend.images.pixel_store import Pixels, PixelStore
from tokenloom._frontend.images.sources import Sources
from tokenloom._frontend.images.tiling import Layout
from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.limits import BadImage
from tokenloom._frontend.requests.validation import prompt_too_long
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import IMAGE_TOKEN, ImageInput, Tiles, Tiling
from tokenloom._protocol.worker import Ready

_READERS = 8  # they wait for other hosts
_DECODERS = 2  # they take cores from the worker, and each may hold a whole photograph


@dataclass
class CallCost:
    pixels: int = 0


class Preparer:
    def __init__(
        self,
        info: Ready,
        tiling: Tiling,
        sources: Sources,
        store: PixelStore,
        encode: Callable[[str], list[int]],
    ) -> None:
        self._info = info
        self._tiling = tiling
        self._sources = sources
        self._store = store
        self._encode = encode
        self._readers = ThreadPoolExecutor(_READERS, "image-readers")
        self._decoders = ThreadPoolExecutor(_DECODERS, "image-decoders")
        self._decoder_slots = asyncio.Semaphore(_DECODERS)

    async def prepare(
        self, prompt: list[int], images: list[ImageInput], pixels: Pixels, cost: CallCost
    ) -> tuple[list[int], Tiles]:
        """`prompt` has one image token for each image, or has them laid out by transformers' processor."""
        tiling = self._tiling
        marks = prompt.count(tiling.token_id)
        is_laid_out = marks != len(images)
        if is_laid_out and (marks % tiling.tile_tokens or marks < len(images) * tiling.tile_tokens):
            raise _mismatch(marks, len(images))
        texts: list[str] = []
        digests: list[bytes] = []
        for number, image in enumerate(images, 1):
            try:
                texts.append(await self._add(image, pixels, digests, cost))
            except BadImage as error:
                raise RequestError(f"Image {number} {error}.", param="image_data") from None
        if not is_laid_out:
            pieces = map(self._encode, texts)
            prompt = [
                id for token in prompt for id in (next(pieces) if token == tiling.token_id else [token])
            ]
        positions = [position for position, token in enumerate(prompt) if token == tiling.token_id]
        starts, run = positions[:: tiling.tile_tokens], range(tiling.tile_tokens)
        if len(starts) != len(digests) or positions != [start + i for start in starts for i in run]:
            raise RequestError(
                f"The prompt's {len(positions)} {IMAGE_TOKEN} tokens are not the {len(digests)} runs of "
                f"{len(run)} that its images need; write one {IMAGE_TOKEN} for each image.",
                param="image_data",
            )
        tiles = Tiles(
            starts=starts, digests=digests, tile_tokens=len(run), pixels=pixels.inline, shared=pixels.shared
        )
        return prompt, tiles

    async def _add(self, image: ImageInput, pixels: Pixels, digests: list[bytes], cost: CallCost) -> str:
        run, tiling = asyncio.get_running_loop().run_in_executor, self._tiling
        source = image.source
        if not isinstance(source, Image.Image):
            source = await run(self._readers, self._sources.read, source)
        async with self._decoder_slots:
            picture = await run(self._decoders, _decode, source, cost)
            layout = Layout(picture.size, tiling, image.low_detail)
            tokens = (len(digests) + layout.tile_count) * tiling.tile_tokens
            if tokens > self._info.max_sequence_tokens:
                raise prompt_too_long(f"more than {tokens}", self._info)
            self._store.reserve(pixels, layout.tile_count * tiling.tile_bytes)
            digests += await run(self._decoders, _write_tiles, picture, layout, pixels)
        return layout.text()


def _mismatch(marks: int, images: int) -> RequestError:
    message = f"The prompt has {marks} {IMAGE_TOKEN} tokens for {images} images, and needs one for each."
    return RequestError(message, param="image_data")


def _decode(source: bytes | Image.Image, cost: CallCost) -> Image.Image:
    image = open_image(source) if isinstance(source, bytes) else source
    cost.pixels += count_pixels(image)
    if cost.pixels > limits.MAX_CALL_PIXELS:
        raise BadImage(f"takes the call past its limit of {limits.MAX_CALL_PIXELS:,} pixels")
    return to_rgb(image)


def _write_tiles(picture: Image.Image, layout: Layout, pixels: Pixels) -> list[bytes]:
    digests = []
    for tile in layout.tiles(picture):
        pixels.write(tile)
        digests.append(sha256(tile).digest()[:16])
    return digests
