"""`serve --api-keys FILE`, which maps each name to its key, or to the key and its limits."""

import argparse
import os
from pathlib import Path
from typing import Any

from tokenloom._api.access import FLAG_KEY_NAMES
from tokenloom._cli.config_file import read_entries
from tokenloom._cli.flag_types import count
from tokenloom._frontend.callers import Caller
from tokenloom._protocol.errors import StartupError

_FIELDS = ("key", "max_concurrent_requests", "tokens_per_minute")
_LONGEST_NAME = 100


def read_api_keys(file: str, other_keys: tuple[str | None, ...] = ()) -> dict[str, Caller]:
    """Each key's caller. No error shows a key."""
    path = Path(os.path.expanduser(file))
    callers: dict[str, Caller] = {}
    names = set(FLAG_KEY_NAMES)
    for name, value in read_entries(path, "keys file", "names to keys"):
        try:
            key, caller = _entry(name, value)
            if name in names:
                raise ValueError("has a name that is taken")
            if key in callers or key in other_keys:
                raise ValueError("has the same key as another")
        except ValueError as error:
            raise StartupError(f"In the keys file {path}, {name!r} {error}.") from None
        names.add(name)
        callers[key] = caller
    if not callers:  # it must not leave the server open
        raise StartupError(f"The keys file {path} holds no key.")
    return callers


def _entry(name: str, value: Any) -> tuple[str, Caller]:
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ValueError(f"is not a name of 1 to {_LONGEST_NAME} printable characters")
    given = value if isinstance(value, dict) else {"key": value}
    fields = {field.replace("-", "_"): each for field, each in given.items()}
    for field in fields.keys() - _FIELDS:
        raise ValueError(f"has the setting {field!r}, which is none of {', '.join(_FIELDS)}")
    key = fields.pop("key", None)
    if not (isinstance(key, str) and key.strip() and key.isprintable()):
        raise ValueError("needs a key, as one line of text")
    limits = {}
    for field, limit in fields.items():
        try:
            limits[field] = None if limit is None else count(str(limit))
        except argparse.ArgumentTypeError:
            raise ValueError(f"needs a whole number of at least 1 for {field}") from None
    return key.strip(), Caller(name, limits.get("max_concurrent_requests"), limits.get("tokens_per_minute"))
