"""Files as cameras, phones and editors write them."""

import base64
import io
import struct
import sys
import zlib
from urllib.parse import quote

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from tests.frontend.images.pictures import noise, saved
from tokenloom._frontend.images.decoding import count_pixels, open_image, to_rgb
from tokenloom._frontend.images.sources import Sources
from tokenloom._frontend.requests.limits import BadImage
from tokenloom._protocol.config import EngineConfig

COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200), (220, 220, 40)]
QUARTERS = Image.fromarray(np.array(COLOURS, np.uint8).reshape(2, 2, 3)).resize((96, 64), Image.NEAREST)
OTHER = noise(96, 64)


def decode(data):
    image = open_image(data)
    count_pixels(image)
    return to_rgb(image)


def assert_shows_quarters(image):
    assert (image.mode, image.size) == ("RGB", (96, 64))
    seen = [image.getpixel((x, y)) for y in (16, 48) for x in (24, 72)]
    np.testing.assert_allclose(seen, COLOURS, atol=12)


def heic(image, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "RGB", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"exif": b"Exif\0\0II*\0\xff\xff\xff\x7fdamaged"}),
        ("JPEG", "CMYK", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [OTHER]}),
        ("PNG", "RGBA", {}),
        ("PNG", "P", {}),
        ("PNG", "RGB", {"save_all": True, "append_images": [OTHER]}),
        ("WEBP", "RGB", {}),
        ("WEBP", "RGBA", {"lossless": True, "save_all": True, "append_images": [OTHER]}),
        ("GIF", "P", {"save_all": True, "append_images": [OTHER]}),
        ("BMP", "RGB", {}),
        ("BMP", "P", {}),
        ("TIFF", "CMYK", {"compression": "tiff_lzw"}),
        ("AVIF", "RGB", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_formats_and_modes(format, mode, options):
    image = QUARTERS.quantize(4) if mode == "P" else QUARTERS.convert(mode)
    assert_shows_quarters(decode(saved(image, format, **options)))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the turn that undoes it
    stored = QUARTERS.copy()
    stored.info["exif"] = exif.tobytes()
    stored = Image.fromarray(np.array(ImageOps.exif_transpose(stored)))
    exif[0x0112] = orientation
    data = heic(stored, exif=exif.tobytes()) if format == "HEIC" else saved(stored, format, exif=exif)
    assert_shows_quarters(decode(data))


def test_heic_without_its_decoder_says_what_to_do(monkeypatch):
    data = heic(QUARTERS)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(BadImage, match=r"tokenloom\[heic\]"):
        decode(data)


def test_transparency_and_grey_are_as_in_transformers():
    layered = OTHER.convert("RGBA")
    layered.putalpha(noise(96, 64, seed=1).convert("L"))
    files = [
        saved(layered),
        saved(layered.convert("LA")),
        saved(layered.quantize(64)),
        saved(OTHER.quantize(8), "GIF", transparency=2),
        saved(QUARTERS, transparency=COLOURS[0]),
        saved(OTHER.convert("L")),
        saved(OTHER.convert("1")),
    ]
    for data in files:
        np.testing.assert_array_equal(decode(data), convert_to_rgb(open_image(data), return_numpy=True))
    assert decode(files[4]).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bit_grey_is_scaled_rather_than_clipped(format, dtype):
    grey = np.arange(256).reshape(16, 16)
    picture = decode(saved(Image.fromarray((grey * 257).astype(dtype)), format))
    np.testing.assert_array_equal(picture, np.stack([grey] * 3, axis=-1))


def png_that_claims(width, height):
    data = bytearray(saved(QUARTERS))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not a JPEG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a JPEG"),
        (saved(QUARTERS, "EPS"), "not a JPEG"),
        (saved(OTHER)[:3000], "damaged"),
        (saved(OTHER, "JPEG")[:1500], "damaged"),
        (heic(OTHER)[:300], "damaged"),
        (saved(QUARTERS.convert("F"), "TIFF"), "floating-point"),
        (png_that_claims(9000, 9000), "9000 by 9000"),
        (png_that_claims(1_000_000, 1), "a side"),
        (png_that_claims(30000, 30000), "more pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_is_refused(data, reason):
    with pytest.raises(BadImage, match=reason):
        decode(data)


def test_base64_as_clients_write_it():
    data = saved(OTHER, "JPEG")
    data += bytes(1 + -len(data) % 3)  # so that it has padding
    plain = base64.b64encode(data).decode()
    read = Sources(EngineConfig(model_path="")).read
    for text in (
        plain,
        plain.rstrip("="),
        base64.urlsafe_b64encode(data).decode(),
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
    ):
        for prefix in ("", "data:image/jpeg;base64,", " DATA:image/png;name=a.png;BASE64, ", "data:;base64,"):
            assert read(prefix + text) == data
    assert read("data:;base64," + quote(plain, safe="")) == data
    for text, reason in (
        (f"data:image/png;base64,b'{plain}'", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png," + plain, "without ';base64,'"),
        ("data:;base64," + "A" * (33 << 20), "24 MiB"),
        (7, "must be a URL"),
    ):
        with pytest.raises(BadImage, match=reason):
            read(text)
