"""A table that is too large for memory. Its rows are read from the checkpoint's files as they are needed."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.tensor import Tensor
from tokenloom._graph.weights import Floats, Fp8, RowReader, join_rows, row_bytes, rows_to_float32
from tokenloom._protocol.errors import StartupError


class DiskTable:
    """A `LazyTable` whose rows are those of the named tensors in turn.

    They may be FP8 if the tensor `scale_name` holds one scale for them all.
    """

    def __init__(
        self, checkpoint: Checkpoint, names: Sequence[str], width: int, scale_name: str = ""
    ) -> None:
        self._parts: list[Tensor] = []
        saved = checkpoint.as_saved()
        self._scale = scale = _only_scale(checkpoint, names, scale_name)
        for name in names:
            shape = (0,) if checkpoint.is_packed(name) and scale is None else checkpoint.shape(name)
            part = checkpoint.tensor(name, *shape[:1], width) if all(shape) else None
            kind = str if scale is None else Fp8
            if not part or not isinstance(part.dtype, kind) or part.dtype != (self._parts or [part])[0].dtype:
                raise StartupError(
                    f"Tensor {name} cannot be read from disk row by row. A table's parts must have rows, and "
                    "be of one float type, one GGUF type that is served as it is, or FP8 with a single scale."
                )
            if part.identity != saved.tensor(name, *part.shape).identity:
                raise StartupError(f"Tensor {name} stays on disk, so it can only be updated from disk.")
            self._parts.append(part)
        self.shape = sum(part.shape[0] for part in self._parts), width

    def open(self) -> RowReader:
        return _Reader(self._parts, self._scale)


def _only_scale(checkpoint: Checkpoint, names: Sequence[str], scale_name: str) -> Floats | None:
    own = {f"{name}_scale{ending}" for name in names for ending in ("", "_inv")} - {scale_name}
    if scale_name not in checkpoint or any(name in checkpoint for name in own):
        return None
    shape = checkpoint.shape(scale_name)
    return checkpoint.floats(scale_name, *shape).reshape(1, 1) if set(shape) <= {1} else None


class _Reader:
    """It holds the files open, so it goes on working when they are deleted or replaced."""

    def __init__(self, parts: Sequence[Tensor], scale: Floats | None) -> None:
        self._dtype, self._width = parts[0].dtype, parts[0].shape[1]
        self._scale = scale
        self._row_bytes = row_bytes(self._dtype, self._width) if scale is None else self._width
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
        if self._scale is not None:
            raw = join_rows(raw, self._scale.repeat(len(raw), 0))
        values: Floats = rows_to_float32(raw, self._dtype, self._width)[order]
        return values

    def _open(self, path: Path) -> int:
        file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, file)
        return file
