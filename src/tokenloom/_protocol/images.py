"""Images on their way from a caller to a worker."""

import math
from typing import Any, Literal

import msgspec

IMAGE_TOKEN = "<image>"
"""With a `Tiling`, marks where an image goes in a prompt, and then each position that its features fill."""

Size = tuple[int, int]  # width and height, in pixels or in tokens


class ImageInput(msgspec.Struct):
    source: Any  # a URL, base64 or a path; from `Engine` also a file's bytes or a Pillow image
    low_detail: bool = False  # one small tile, whatever the size


class Tiling(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """How a model wants its images: as square tiles of 8-bit RGB, each of which fills a run of positions."""

    token_id: int
    tile_edge: int
    tile_tokens: int
    first_size: int | tuple[int, int] | None  # the longest edge, or width and height; None keeps the size
    splits: bool
    resample: int  # Pillow's number for the filter

    @property
    def grid(self) -> Size:
        side = math.isqrt(self.tile_tokens)
        return side, side

    def pixels_of(self, grid: Size) -> Size | None:
        """The size of a tile with so many tokens across and down, if there can be one."""
        return (self.tile_edge, self.tile_edge) if grid == self.grid else None


class Scaling(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """How a model wants its images: each scaled to one tile of 8-bit RGB, with a token for each cell."""

    # `nearest` keeps the size as far as the limits allow, `largest` fills the upper one, and `square` does so
    # without regard to the image's shape.
    rule: Literal["nearest", "largest", "square"]
    cell_edge: int
    least_pixels: int = 0
    most_pixels: int
    low_detail_pixels: int  # the upper limit for `ImageInput.low_detail`
    resample: int
    token_id: int
    opener_id: int
    closer_id: int
    mark_id: int  # stands for an image in a prompt
    adds_ends: bool  # whether the mark also stands for the opener and the closer
    margin: str = ""  # goes on both sides of the mark
    is_mutual: bool = False  # an image's tokens all see each other
    processor: str = ""  # its settings as JSON, which outlast the checkpoint that gave them

    def pixels_of(self, grid: Size) -> Size | None:
        return (grid[0] * self.cell_edge, grid[1] * self.cell_edge) if min(grid) > 0 else None


ImageFormat = Tiling | Scaling


class SharedFile(msgspec.Struct, frozen=True):
    """Memory that the serving process holds open. Once it lets go, `path` may name something else."""

    path: str
    device: int
    inode: int


class Tiles(msgspec.Struct, omit_defaults=True, kw_only=True):
    """The tiles of all of a prompt's images. Their pixels, one tile after another, are inline or shared."""

    starts: list[int]  # each tile's first position in the prompt, ascending
    digests: list[bytes]  # of each tile's pixels
    grids: list[Size]  # each tile's tokens, across and down
    are_mutual: bool = False  # a tile's tokens all see each other, so no chunk may end among them
    pixels: bytes | None = None
    shared: SharedFile | None = None

    def runs(self) -> list[range]:
        """Each tile's positions."""
        places = zip(self.starts, self.grids, strict=True)
        return [range(start, start + across * down) for start, (across, down) in places]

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
