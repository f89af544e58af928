"""Images on their way from a caller to a worker."""

from typing import Any

import msgspec

IMAGE_TOKEN = "<image>"
"""Marks where an image goes in a prompt, and then each position that its features fill."""


class ImageInput(msgspec.Struct):
    source: Any  # a URL, base64 or a path; from `Engine` also a file's bytes or a Pillow image
    low_detail: bool = False  # one tile, whatever the size


class Tiling(msgspec.Struct, frozen=True, kw_only=True):
    """How a model wants its images: as square tiles of 8-bit RGB, each of which fills a run of positions."""

    token_id: int
    tile_edge: int
    tile_tokens: int
    first_size: int | tuple[int, int] | None  # the longest edge, or width and height; None keeps the size
    splits: bool
    resample: int  # Pillow's number for the filter

    @property
    def tile_bytes(self) -> int:
        return 3 * self.tile_edge**2


class SharedFile(msgspec.Struct, frozen=True):
    """Memory that the serving process holds open. Once it lets go, `path` may name something else."""

    path: str
    device: int
    inode: int


class Tiles(msgspec.Struct, omit_defaults=True, kw_only=True):
    """The tiles of all of a prompt's images. Their pixels, one tile after another, are inline or shared."""

    starts: list[int]  # each tile's first position in the prompt, ascending
    digests: list[bytes]  # of each tile's pixels
    tile_tokens: int
    pixels: bytes | None = None
    shared: SharedFile | None = None

    def inline(self) -> "Tiles":
        """For a worker on another machine. Call it in the serving process, while the request runs."""
        if self.shared is None:
            return self
        with open(self.shared.path, "rb") as file:
            return msgspec.structs.replace(self, pixels=file.read(), shared=None)


def image_inputs(image_data: object) -> list[ImageInput]:
    """SGLang's `image_data` for one prompt: an image or a list. Each may be a dict of url and detail."""
    if image_data is None:
        return []
    return [
        _image_input(one) for one in (image_data if isinstance(image_data, list | tuple) else [image_data])
    ]


def _image_input(given: object) -> ImageInput:
    if isinstance(given, dict) and given.keys() <= {"url", "detail"}:
        detail = given.get("detail")
        if detail in (None, "auto", "high", "low"):
            return ImageInput(given.get("url"), detail == "low")
    return ImageInput(given)  # what is no image is refused when it is read
