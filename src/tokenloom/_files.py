"""Reads text files as people save them: with a byte-order mark, as UTF-16, with CRLF."""

import codecs
import json
from pathlib import Path
from typing import Any

from tokenloom._protocol.errors import StartupError


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text(encoding="utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"{path} is not UTF-8 or UTF-16 text.") from None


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
