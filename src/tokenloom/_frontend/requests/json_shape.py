"""Measures a caller's JSON against the limits on its depth and its number of items."""

import json
from typing import Any

from tokenloom._frontend.requests import limits

_PIECE_BYTES = 256 << 10  # other threads get their turn between pieces


def load_shallow(text: str) -> Any:
    """For JSON that travels inside a string. Raises ValueError."""
    try:
        value = json.loads(text)
        if text.count("[") + text.count("{") <= limits.MAX_JSON_DEPTH or not is_too_deep(value):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {limits.MAX_JSON_DEPTH} levels deep")


def is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(limits.MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            if type(parent) in (dict, list)
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
    return bool(level)


def has_too_many_items(data: bytes) -> bool:
    """Counts strings, arrays and objects without making them."""
    if len(data) <= limits.MAX_JSON_ITEMS:
        return False
    quotes = brackets = 0
    is_escaped = False
    for start in range(0, len(data), _PIECE_BYTES):
        piece = data[start + is_escaped : start + _PIECE_BYTES].replace(b"\\\\", b"").replace(b'\\"', b"")
        is_escaped = piece.endswith(b"\\")
        parts = piece.split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        brackets += outside_strings.count(b"[") + outside_strings.count(b"{")
        if quotes // 2 + brackets > limits.MAX_JSON_ITEMS:
            return True
    return False
