"""Pages and states in a folder that any number of workers share. Every call here may block.

docs/scheduling.md describes the format. An entry is only ever a shortcut: whatever goes wrong is a miss.
"""

import contextlib
import errno
import fcntl
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from tokenloom._protocol.errors import StartupError

_PAGE_MAGIC = b"tokenloom kv page 1\n"
_STATE_MAGIC = b"tokenloom kv state 1\n"
_FIELD_BYTES = 32 + 32 + 16  # of a header, after its magic line
_NAME = re.compile(r"[0-9a-f]{64}")
_KEPT_SHARE = 0.9  # of the limit, after an eviction, so that the folder is not listed for every entry
_USAGE_DIGITS = 20
_DISK_FAULTS = (errno.EROFS, errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE)


class Disk:
    def __init__(
        self, folder: Path, limit_bytes: int, page_bytes: int, state_bytes: int = 0, is_restart: bool = False
    ) -> None:
        """Refuses a path that cannot be meant. A folder that fails is only logged, as it may recover."""
        self._folder = folder.absolute()
        self._limit = limit_bytes
        self._kinds = (_PAGE_MAGIC, page_bytes), (_STATE_MAGIC, state_bytes)  # by `is_state`
        for name, (magic, size) in zip(("page", "state"), self._kinds, strict=True):
            if size and limit_bytes < (entry_bytes := len(magic) + _FIELD_BYTES + size):
                raise StartupError(f"hicache_storage_size is below one {name}'s entry, {entry_bytes} bytes.")
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            os.close(_open_private(self._folder / "kv-usage", os.O_RDWR | os.O_CREAT))
        except (OSError, ValueError) as error:
            problem = f"hicache_storage_dir {str(folder)!r} cannot be used: {error}."
            if not (is_restart or os.path.isdir(folder) or getattr(error, "errno", None) in _DISK_FAULTS):
                raise StartupError(problem) from None
            print(f"{problem} The server goes on without writing there.", file=sys.stderr, flush=True)
        self._has_counted = False

    def has(self, identity: bytes, digest: bytes) -> bool:
        return os.path.exists(self._path(identity, digest))

    def read(self, identity: bytes, digest: bytes, is_state: bool = False) -> memoryview | None:
        path, (magic, size) = self._path(identity, digest), self._kinds[is_state]
        header_bytes = len(magic) + _FIELD_BYTES
        try:
            with open(path, "rb", opener=_open_private) as file:
                entry = memoryview(file.read(header_bytes + size + 1) or b"")
        except OSError:
            return None
        page = entry[header_bytes:]
        if len(page) == size and entry[:header_bytes] == _header(magic, identity, digest, page):
            return page
        with contextlib.suppress(OSError):
            path.unlink()  # so that it is written again
        return None

    def write(self, identity: bytes, digest: bytes, page: bytes, is_state: bool = False) -> bool:
        """Whether the entry is there afterwards."""
        path, partial = self._path(identity, digest), self._folder / "kv-partial"
        try:
            with self._locked() as usage:
                if path.exists():
                    return True
                header = _header(self._kinds[is_state][0], identity, digest, page)
                self._reserve(usage, len(header) + len(page))
                try:
                    partial.unlink(missing_ok=True)
                    with open(partial, "xb", opener=_open_private) as file:
                        file.writelines([header, page])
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

    def _reserve(self, usage: int, entry_bytes: int) -> None:
        text = os.pread(usage, _USAGE_DIGITS, 0)
        used = int(text) if text.isdigit() and self._has_counted else None
        if used is None or used + entry_bytes > self._limit:
            used, self._has_counted = self._evict(entry_bytes), True
        os.pwrite(usage, b"%0*d" % (_USAGE_DIGITS, used + entry_bytes), 0)

    def _evict(self, entry_bytes: int) -> int:
        """Frees space for an entry, and returns the size of the others."""
        entries = sorted(self._entries(), reverse=True)
        used = sum(size for _, size, _ in entries)
        if used + entry_bytes > self._limit:
            while entries and used + entry_bytes > _KEPT_SHARE * self._limit:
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


def _header(magic: bytes, identity: bytes, digest: bytes, page: bytes | memoryview) -> bytes:
    checksum = xxhash.xxh3_128(magic + identity + digest)
    checksum.update(page)
    return magic + identity + digest + checksum.digest()


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
