"""Reads text files as people save them: with a byte-order mark, as UTF-16, with CRLF."""

import codecs
import json
from pathlib import Path
from typing import Any

from tokenloom._protocol.errors import StartupError


def read_text(path: Path, kind: str = "file") -> str:
    """`kind` is what an error calls the file."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise StartupError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"The {kind} {path} is neither UTF-8 nor UTF-16 text.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
