"""Reads a checkpoint's small text files."""

import json
from pathlib import Path
from typing import Any

from tokenloom._protocol.errors import StartupError


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with plain newlines."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text.") from None


def read_optional_json(path: Path) -> dict[str, Any]:
    """The file's JSON object, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content
