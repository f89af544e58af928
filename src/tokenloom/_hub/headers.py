"""Copies a model from the hub without its weights, which is enough to size it."""

import io
import struct
from collections.abc import Iterable
from pathlib import Path

from tokenloom._checkpoints.gguf.header import MAX_HEADER_BYTES, Entry, parse_header
from tokenloom._hub.repository import Repository, is_weights

_VOCABULARIES = ("tokenizer.json", "vocab.txt")
_MOST_FACTORS = 4096


class HeaderRepository(Repository):
    """Give it a temporary `cache`. Each file of weights has its header and its length, and is else a hole."""

    def announce(self, filename: str, number: int, count: int) -> None:
        pass

    def fetch(self, filename: str) -> Path | None:
        if not is_weights(filename):
            return None if filename in _VOCABULARIES else super().fetch(filename)
        if not self.has(filename):
            return None
        path = self._root / "snapshots" / str(self._commit) / filename
        if not path.resolve().is_relative_to(self._root.resolve()):
            return None
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.open_start(filename, MAX_HEADER_BYTES) as (read, size), path.open("wb") as file:

            def copy(count: int) -> bytes:
                file.write(piece := read(count))
                return piece

            if filename.endswith(".gguf"):
                _fill_factors(file, parse_header(copy, size, filename).tensors.values())
            else:
                copy(min(int.from_bytes(copy(8), "little"), MAX_HEADER_BYTES))
            file.truncate(size)
        return path


def _fill_factors(file: io.BufferedWriter, entries: Iterable[Entry]) -> None:
    """Some short tensors stand for settings, and are refused if they are zero."""
    for entry in entries:
        if entry.type.name == "F32" and len(entry.shape) == 1 and entry.shape[0] <= _MOST_FACTORS:
            file.seek(entry.offset)
            file.write(struct.pack("<f", 1) * entry.shape[0])
