"""Quantized matrices kept on disk, so that a model is converted once.

Format version 1: one file a matrix, holding `_MAGIC`, then the XXH3-128 digest of the key and the
arrays, then the arrays' bytes. Entries are only ever a shortcut: one that is damaged, or of another
version, is converted again from the checkpoint. In a folder beside them, a JSON note for
each model lists its entries.
"""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import xxhash
from numpy.typing import NDArray

from tokenloom._protocol.errors import StartupError
from tokenloom._remembered import cache_folder

_MAGIC = b"tokenloom packed weights 1\n"
_DEFAULT_GIB = 16

Arrays = Sequence[NDArray[Any]]


class _Note(msgspec.Struct):
    version: Literal[1]
    model: str
    entries: list[str]


class WeightCache:
    def __init__(self, folder: Path, limit_bytes: int, writable: bool = True) -> None:
        self._writable = writable
        self._folder = folder
        self._notes = folder.with_name(f"{folder.name}-owners")
        self._limit = limit_bytes
        self._in_use: set[Path] = set()
        self._sizes: dict[Path, int] | None = None  # least recently used first; listed on the first write

    @classmethod
    def from_environment(cls, writable: bool = True) -> Self:
        setting = os.environ.get("TOKENLOOM_CACHE_GIB") or str(_DEFAULT_GIB)
        try:
            gib = float(setting)
        except ValueError:
            gib = math.nan
        if not 0 <= gib < math.inf:
            raise StartupError(f"TOKENLOOM_CACHE_GIB must be a number from 0 up, not {setting!r}.")
        return cls(cache_folder() / "weights", int(gib * 2**30), writable)

    def read(self, key: bytes, arrays: Arrays) -> bool:
        """Fill `arrays` from the entry. After False their contents are undefined."""
        if not self._limit:
            return False
        path = self._path(key)
        try:
            with path.open("rb") as file:
                header = file.read(len(_MAGIC) + 16)
                whole = all(file.readinto(array.data) == array.nbytes for array in arrays)
                whole = whole and not file.read(1)
        except OSError:
            return False
        if not whole or header != _header(key, arrays):
            return False
        self._in_use.add(path)
        with contextlib.suppress(OSError):
            os.utime(path)
        return True

    def write(self, key: bytes, arrays: Arrays) -> None:
        """Store an entry if there is room. A full or read-only disk only slows the next start."""
        if not (self._limit and self._writable):
            return
        path = self._path(key)
        partial = path.with_suffix(f".{os.getpid()}.packed")
        header = _header(key, arrays)
        size = len(header) + sum(array.nbytes for array in arrays)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._evict_for(path, size):
                return
            with partial.open("wb") as file:
                file.writelines([header, *(array.data for array in arrays)])
            partial.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()

    def note_owner(self, model_path: str) -> None:
        """Says whose the entries are that have been used, for `tokenloom list` and `remove`."""
        if not (model_path and self._in_use and self._writable):
            return
        note = self._note(model_path)
        entries = {entry.name for entry in (*self._in_use, *self._read_note(note)[1])}
        partial = note.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):
            self._notes.mkdir(exist_ok=True)
            partial.write_bytes(msgspec.json.encode(_Note(1, model_path, sorted(entries))))
            partial.replace(note)

    def owners(self) -> dict[str, list[Path]]:
        """The entries by the path of their model. Those of which no note tells are under an empty path."""
        owners = dict(map(self._read_note, sorted(self._notes.glob("*.owner"))))
        noted = {entry for entries in owners.values() for entry in entries}
        owners[""] = sorted(set(self._folder.glob("*.packed")) - noted)
        return {path: entries for path, entries in owners.items() if entries}

    def remove(self, model_path: str) -> None:
        for file in (*self.owners().get(model_path, ()), self._note(model_path)):
            file.unlink(missing_ok=True)

    def _note(self, model_path: str) -> Path:
        return self._notes / f"{xxhash.xxh3_128_hexdigest(os.fsencode(model_path))}.owner"

    def _read_note(self, note: Path) -> tuple[str, list[Path]]:
        try:
            read = msgspec.json.decode(note.read_bytes(), type=_Note)
        except (OSError, ValueError, msgspec.DecodeError):
            return "", []
        entries = [self._folder / Path(name).name for name in read.entries]
        return read.model, [entry for entry in entries if entry.suffix == ".packed" and entry.exists()]

    def _evict_for(self, path: Path, size: int) -> bool:
        """Evict the oldest entries, but none of this model's: one too large then keeps a part cached."""
        if self._sizes is None:
            entries = [(entry, entry.stat()) for entry in self._folder.glob("*.packed")]
            entries.sort(key=lambda entry: entry[1].st_mtime_ns)
            self._sizes = {entry: status.st_size for entry, status in entries}
        self._sizes.pop(path, None)
        excess = sum(self._sizes.values()) + size - self._limit
        for entry in [entry for entry in self._sizes if entry not in self._in_use]:
            if excess <= 0:
                break
            entry.unlink(missing_ok=True)
            excess -= self._sizes.pop(entry)
        if excess <= 0:
            self._sizes[path] = size
            self._in_use.add(path)
        return excess <= 0

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{xxhash.xxh3_128_hexdigest(_MAGIC + key)}.packed"


def _header(key: bytes, arrays: Arrays) -> bytes:
    digest = xxhash.xxh3_128(key)
    for array in arrays:
        digest.update(array.data)
    return _MAGIC + digest.digest()
