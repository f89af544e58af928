"""Keeps on disk what takes seconds to derive, so that later starts are quick.

An entry is a digest and then the bytes. Whatever goes wrong with one only slows a start.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import xxhash

_DIGEST_BYTES = 16


def remembered(kind: str, key: str, derive: Callable[[], bytes], max_entries: int) -> bytes:
    """`key` must differ whenever the result may. The entries that were used last are kept."""
    if (root := _folder_in_use()) is None:
        return derive()
    folder = root / f"{kind}s"
    path = folder / f"{xxhash.xxh3_128_hexdigest(key.encode(errors='surrogateescape'))}.{kind}"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == xxhash.xxh3_128_digest(content := entry[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return content
    content = derive()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.{kind}")
        partial.write_bytes(xxhash.xxh3_128_digest(content) + content)
        partial.replace(path)
        for old in sorted(folder.glob(f"*.{kind}"), key=os.path.getmtime)[:-max_entries]:
            old.unlink()
    return content


def can_remember() -> bool:
    if (root := _folder_in_use()) is None:
        return False
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    return os.access(root, os.W_OK)


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TOKENLOOM_CACHE_DIR") or Path(caches, "tokenloom"))


def _folder_in_use() -> Path | None:
    """It is turned off with the weight cache."""
    with contextlib.suppress(ValueError):
        if not float(os.environ.get("TOKENLOOM_CACHE_GIB") or 1):
            return None
    return cache_folder()
