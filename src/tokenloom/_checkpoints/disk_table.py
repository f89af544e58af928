"""A table that is too large for memory. Its rows are read from the checkpoint's files as they are needed."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.tensor import Tensor
from tokenloom._graph.weights import Floats, RowReader, row_bytes, rows_to_float32
from tokenloom._protocol.errors import StartupError


class DiskTable:
    """A `LazyTable` whose rows are those of the named tensors in turn."""

    def __init__(self, checkpoint: Checkpoint, names: Sequence[str], width: int) -> None:
        self._parts: list[Tensor] = []
        saved = checkpoint.as_saved()
        for name in names:
            shape = (0,) if checkpoint.is_packed(name) else checkpoint.shape(name)
            part = checkpoint.tensor(name, *shape[:1], width) if all(shape) else None
            if not part or not isinstance(part.dtype, str) or part.dtype != (self._parts or [part])[0].dtype:
                raise StartupError(
                    f"Tensor {name} cannot be read from disk row by row. A table's parts must have rows, and "
                    "be of one float type or one GGUF type that is served as it is."
                )
            if part.identity != saved.tensor(name, *part.shape).identity:
                raise StartupError(f"Tensor {name} stays on disk, so it can only be updated from disk.")
            self._parts.append(part)
        self.shape = sum(part.shape[0] for part in self._parts), width

    def open(self) -> RowReader:
        return _Reader(self._parts)


class _Reader:
    """It holds the files open, so it goes on working when they are deleted or replaced."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._dtype, self._width = parts[0].dtype, parts[0].shape[1]
        self._row_bytes = row_bytes(self._dtype, self._width)
        files = {path: self._open(path) for path in {part.path for part in parts}}
        self._files = np.array([files[part.path] for part in parts])
        self._offsets = np.array([part.offset for part in parts])
        self._first_rows = np.cumsum([0, *(part.shape[0] for part in parts[:-1])])

    def __call__(self, rows: NDArray[np.int64]) -> Floats:
        distinct, order = np.unique(rows, return_inverse=True)
        parts, size = np.searchsorted(self._first_rows, distinct, "right") - 1, self._row_bytes
        offsets = self._offsets[parts] + (distinct - self._first_rows[parts]) * size
        places = list(zip(self._files[parts].tolist(), offsets.tolist(), strict=True))
        if hasattr(os, "posix_fadvise"):  # so that the disk fetches them all at once
            for file, offset in places:
                os.posix_fadvise(file, offset, size, os.POSIX_FADV_WILLNEED)
        data = b"".join([os.pread(file, size, offset) for file, offset in places])
        if len(data) != len(places) * size:
            raise OSError("A file of the checkpoint has been cut short while its table was in use.")
        raw = np.frombuffer(data, np.uint8).reshape(-1, size)
        values: Floats = rows_to_float32(raw, self._dtype, self._width)[order]
        return values

    def _open(self, path: Path) -> int:
        file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, file)
        return file
