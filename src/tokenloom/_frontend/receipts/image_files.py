"""The images that an auditor supplies, since a receipt has only their digests."""

import base64
import binascii
import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenloom._files import read_lines
from tokenloom._frontend.receipts.receipt import image_digest
from tokenloom._frontend.requests.limits import MAX_BODY_BYTES, MAX_FILE_BYTES
from tokenloom._protocol.errors import RequestError, StartupError

_BASE64 = re.compile(r"[A-Za-z0-9+/]{32,}={0,2}")
_REQUEST_FILES = (".json", ".jsonl")


def find_images(given: Iterable[Any], wanted: Collection[str]) -> dict[str, Any]:
    """Those with the `wanted` digests, as a file's bytes or a Pillow image.

    Each of `given` is one of these two, a data: URL, or the path of an image, of requests or of a folder.
    """
    try:
        sources = (source for each in given for source in _sources(each)) if wanted else ()
        return {digest: source for source in sources if (digest := image_digest(source)) in wanted}
    except (OSError, StartupError) as error:
        raise RequestError(f"The images cannot be read: {error}", param="images") from None


def _sources(given: Any) -> Iterator[Any]:
    if isinstance(given, str) and given.startswith("data:"):
        yield from _embedded(given.partition(",")[2])
    elif isinstance(given, str | os.PathLike):
        path = Path(given)
        for file in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
            if file.suffix.lower() in _REQUEST_FILES:
                for line in read_lines(file, MAX_BODY_BYTES):
                    yield from _embedded(line.replace("\\/", "/"))
            elif file.stat().st_size <= MAX_FILE_BYTES:
                yield file.read_bytes()
    elif isinstance(given, bytes) or hasattr(given, "convert"):
        yield given
    else:
        raise RequestError("An image must be a path, a data: URL, bytes or a Pillow image.", param="images")


def _embedded(text: str) -> Iterator[bytes]:
    for match in _BASE64.finditer(text):
        with contextlib.suppress(binascii.Error):
            yield base64.b64decode(match[0])
