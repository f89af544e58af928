"""Reads how a checkpoint's processor prepares images."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np

from tokenloom._files import read_json, read_optional_json
from tokenloom._graph.weights import Floats
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.images import Tiling

_Edge = Annotated[int, msgspec.Meta(gt=0, le=8192)]
PerChannel = float | tuple[float, float, float]
Resample = Literal[0, 1, 2, 3, 4, 5]

_Settings = TypeVar("_Settings", bound="PixelSettings")

# They name classes, or shape the batch that transformers returns.
_WITHOUT_EFFECT = frozenset(
    {
        "data_format",
        "default_to_square",
        "device",
        "disable_grouping",
        "do_pad",
        "image_processor_type",
        "input_data_format",
        "processor_class",
        "return_row_col_info",
        "return_tensors",
    }
)


class ImageSize(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: _Edge | None = None
    width: _Edge | None = None
    height: _Edge | None = None


class PixelSettings(msgspec.Struct, forbid_unknown_fields=True):
    """What every processor has. A subclass adds its own settings and defaults."""

    do_convert_rgb: bool = True
    do_resize: bool = True
    resample: Resample = 3
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: PerChannel = 0.5
    image_std: PerChannel = 0.5

    def require(self, **needed: object) -> None:
        """These settings must agree with the model."""
        for name, value in needed.items():
            if (given := getattr(self, name)) != value:
                raise StartupError(f"The processor's {name} is {given}, but this model needs {value}.")

    def levels(self) -> Floats:
        """What the model is given for each of a sample's 256 values, by channel."""
        scale = self.rescale_factor if self.do_rescale else 1.0
        levels = np.tile(np.arange(256) * scale, (3, 1)).astype(np.float32)
        if self.do_normalize:
            mean, std = (np.array(x, np.float32).reshape(-1, 1) for x in (self.image_mean, self.image_std))
            with np.errstate(all="ignore"):
                levels = (levels - mean) / std
        if not np.isfinite(levels).all():
            raise StartupError(
                "The processor's rescale_factor, image_mean and image_std give no finite values."
            )
        return levels


class ImageSettings(PixelSettings):
    """The defaults are those of transformers' Idefics3 processor."""

    size: ImageSize = ImageSize(4 * 364)
    resample: Resample = 1
    do_image_splitting: bool = True
    max_image_size: ImageSize = ImageSize(364)
    image_seq_len: int | None = None

    def tiling(self, token_id: int, tile_edge: int, tile_tokens: int) -> Tiling:
        """The arguments are the model's, with which the processor must agree."""
        for name, given, needed in (
            ("max_image_size", self.max_image_size.longest_edge, tile_edge),
            ("image_seq_len", self.image_seq_len or tile_tokens, tile_tokens),
        ):
            if given != needed:
                raise StartupError(f"The processor's {name} is {given}, but config.json implies {needed}.")
        if not self.do_convert_rgb:
            raise StartupError("Turning off the processor's do_convert_rgb is not supported.")
        size = self.size
        first_size = size.longest_edge or ((size.width, size.height) if size.width and size.height else None)
        if self.do_resize and first_size is None:
            raise StartupError("The processor's size needs a longest_edge, or a width and a height.")
        return Tiling(
            token_id=token_id,
            tile_edge=tile_edge,
            tile_tokens=tile_tokens,
            first_size=first_size if self.do_resize else None,
            splits=self.do_image_splitting,
            resample=self.resample,
        )


def read_image_settings(folder: Path) -> ImageSettings:
    path, given = read_processor(folder)
    return image_settings(given, ImageSettings, str(path))


def read_processor(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Current releases of transformers save its settings inside processor_config.json."""
    path = folder / "processor_config.json"
    processor = read_optional_json(path)
    given = processor.get("image_processor")
    if given is None:
        given = read_json(path := folder / "preprocessor_config.json")
    if not isinstance(given, dict):
        raise StartupError(f"{path} is not supported: its image_processor is not an object.")
    return path, given | {"image_seq_len": processor.get("image_seq_len")}


def image_settings(given: dict[str, Any], kind: type[_Settings], title: str = "The processor") -> _Settings:
    def has_effect(name: str, value: object) -> bool:
        is_off = value is False and name not in kind.__struct_fields__
        return not (value is None or is_off or name in _WITHOUT_EFFECT)

    try:
        return msgspec.convert(
            {name: value for name, value in given.items() if has_effect(name, value)}, kind
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"{title} is not supported: {error}.") from None
