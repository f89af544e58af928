"""From a file's bytes to the picture that a viewer would show: upright, opaque, 8-bit RGB."""

import contextlib
import io
from collections.abc import Iterator

from PIL import Image, ImageOps, UnidentifiedImageError

from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.limits import BadImage

# Pillow's other readers are rarely needed, and some run outside programs. JPEG includes MPO.
_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]
_STRIP_ROWS = 256  # converting makes several copies, which should not be of the whole picture
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def open_image(data: bytes) -> Image.Image:
    """Reads only the header."""
    with _as_bad_image():
        with contextlib.suppress(UnidentifiedImageError):
            return Image.open(io.BytesIO(data), formats=_FORMATS)
        if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS:
            return _open_heic(data)
    raise BadImage("is damaged, or is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC file")


def count_pixels(image: Image.Image) -> int:
    width, height = image.size
    if not 0 < width * height <= limits.MAX_PIXELS or max(width, height) > limits.MAX_EDGE:
        raise BadImage(
            f"is {width} by {height} pixels, and the limits are {limits.MAX_PIXELS:,} in all "
            f"and 1 to {limits.MAX_EDGE} a side"
        )
    return width * height


def to_rgb(image: Image.Image) -> Image.Image:
    """Of an animation or a stack, the first frame. `image` is left as it is."""
    with _as_bad_image():
        image.load()
        with contextlib.suppress(Exception):  # damaged metadata does not make a bad picture
            if image.getexif().get(0x0112, 1) != 1:
                image = ImageOps.exif_transpose(image)
        if image.mode == "F":
            raise BadImage("has floating-point samples, whose range is unknown; save it with 8 or 16 bits")
        if image.mode == "RGB" and not image.has_transparency_data:
            return image
        picture = Image.new("RGB", image.size)
        for top in range(0, image.height, _STRIP_ROWS):
            strip = image.crop((0, top, image.width, min(top + _STRIP_ROWS, image.height)))
            picture.paste(_opaque(strip), (0, top))
        return picture


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    # What lies under a transparent pixel is arbitrary, and most often black like the text beside it.
    page = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")


def _open_heic(data: bytes) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise BadImage("is HEIC; send it as JPEG, or install tokenloom[heic] on the server") from None
    return HeifImageFile(io.BytesIO(data))  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _as_bad_image() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"has more pixels than the limit of {limits.MAX_PIXELS:,}") from None
    except Exception as error:  # the decoders raise a dozen kinds
        raise BadImage(f"is damaged and cannot be decoded ({' '.join(str(error).split())[:120]})") from None
