"""Pages in a folder that any number of workers share. Every call here may block.

docs/scheduling.md describes the format. An entry is only ever a shortcut: whatever goes wrong is a miss.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from tokenloom._protocol.errors import StartupError

_MAGIC = b"tokenloom kv page 1\n"
_HEADER_BYTES = len(_MAGIC) + 32 + 32 + 16
_NAME = re.compile(r"[0-9a-f]{64}")
_KEPT_SHARE = 0.9  # of the limit, after an eviction, so that the folder is not listed for every entry
_USAGE_DIGITS = 20


class Disk:
    def __init__(self, folder: Path, limit_bytes: int, page_bytes: int) -> None:
        self._folder = folder.absolute()
        self._limit = limit_bytes
        self._page_bytes = page_bytes
        self._entry_bytes = _HEADER_BYTES + page_bytes
        if limit_bytes < self._entry_bytes:
            raise StartupError(f"hicache_storage_size is below one page's entry, {self._entry_bytes} bytes.")
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            os.close(_open_private(self._folder / "kv-usage", os.O_RDWR | os.O_CREAT))
        except (OSError, ValueError) as error:
            raise StartupError(f"hicache_storage_dir {str(folder)!r} cannot be used: {error}.") from None
        self._has_counted = False

    def read(self, identity: bytes, digest: bytes) -> memoryview | None:
        path = self._path(identity, digest)
        try:
            with open(path, "rb", opener=_open_private) as file:
                entry = memoryview(file.read(self._entry_bytes + 1) or b"")
        except OSError:
            return None
        page = entry[_HEADER_BYTES:]
        if len(page) == self._page_bytes and entry[:_HEADER_BYTES] == _header(identity, digest, page):
            return page
        with contextlib.suppress(OSError):
            path.unlink()  # so that it is written again
        return None

    def write(self, identity: bytes, digest: bytes, page: bytes) -> bool:
        """Whether the entry is there afterwards."""
        path, partial = self._path(identity, digest), self._folder / "kv-partial"
        try:
            with self._locked() as usage:
                if path.exists():
                    return True
                self._reserve(usage)
                try:
                    partial.unlink(missing_ok=True)
                    with open(partial, "xb", opener=_open_private) as file:
                        file.writelines([_header(identity, digest, page), page])
                    path.parent.mkdir(0o700, exist_ok=True)
                    partial.replace(path)
                except OSError:
                    partial.unlink(missing_ok=True)
                    raise
        except OSError:
            return False
        return True

    def touch(self, identity: bytes, digests: list[bytes]) -> None:
        """Marks a prefix as used. Its head counts as newest, since the rest is useless without it."""
        now = time.time_ns()
        for index, digest in enumerate(reversed(digests)):
            with contextlib.suppress(OSError):
                os.utime(self._path(identity, digest), ns=(now + 1000 * index,) * 2)

    def clear(self, identity: bytes) -> None:
        with contextlib.suppress(OSError), self._locked() as usage:
            for _, _, path in self._entries():
                if path.parent.name == identity.hex():
                    path.unlink(missing_ok=True)
            os.ftruncate(usage, 0)  # the next writer counts again

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """One writer at a time. The lock's file holds the folder's size, or more than that."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        usage = _open_private(self._folder / "kv-usage", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    def _reserve(self, usage: int) -> None:
        text = os.pread(usage, _USAGE_DIGITS, 0)
        used = int(text) if text.isdigit() and self._has_counted else None
        if used is None or used + self._entry_bytes > self._limit:
            used, self._has_counted = self._evict(), True
        os.pwrite(usage, b"%0*d" % (_USAGE_DIGITS, used + self._entry_bytes), 0)

    def _evict(self) -> int:
        """Frees space for an entry, and returns the size of the others."""
        entries = sorted(self._entries(), reverse=True)
        used = sum(size for _, size, _ in entries)
        if used + self._entry_bytes > self._limit:
            while entries and used + self._entry_bytes > _KEPT_SHARE * self._limit:
                _, size, path = entries.pop()
                path.unlink(missing_ok=True)
                used -= size
                with contextlib.suppress(OSError):
                    path.parent.rmdir()  # if that was the last page of its weights
        return used

    def _entries(self) -> Iterator[tuple[int, int, Path]]:
        """The time of use, size and path of each. Files of other names are not ours to delete."""
        for path in self._folder.glob("*/*.kv"):
            if _NAME.fullmatch(path.stem) and _NAME.fullmatch(path.parent.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.lstat()
                    yield status.st_mtime_ns, status.st_size, path

    def _path(self, identity: bytes, digest: bytes) -> Path:
        return self._folder / identity.hex() / f"{digest.hex()}.kv"


def _header(identity: bytes, digest: bytes, page: bytes | memoryview) -> bytes:
    checksum = xxhash.xxh3_128(_MAGIC + identity + digest)
    checksum.update(page)
    return _MAGIC + identity + digest + checksum.digest()


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
