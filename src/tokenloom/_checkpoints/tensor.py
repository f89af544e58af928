"""A tensor's place in a file. It is a `Weight`, and is mapped only while it is read."""

import math
import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenloom._graph.weights import Dtype


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    size: int
    shape: tuple[int, ...]
    dtype: Dtype
    identity: str

    @property
    def row_count(self) -> int:
        return self.shape[0] if self.shape else 1

    def read(self) -> NDArray[np.uint8]:
        return mapped(self.path, self.offset, self.size).reshape(self.row_count, -1)

    def matrix(self) -> Self:
        """One row for each index of the first axis, as a convolution's kernels need."""
        return replace(self, shape=(self.shape[0], math.prod(self.shape[1:])))

    def __getitem__(self, index: int) -> Self:
        """One of the matrices that are stacked along the first axis."""
        size, identity = self.size // self.shape[0], f"{self.identity} [{index}]"
        offset = self.offset + index * size
        return replace(self, offset=offset, size=size, shape=self.shape[1:], identity=identity)


def mapped(path: Path, offset: int, size: int) -> NDArray[np.uint8]:
    lead = offset % mmap.ALLOCATIONGRANULARITY
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), lead + size, flags, mmap.PROT_READ, offset=offset - lead)
    return np.frombuffer(memory, np.uint8, size, lead)
