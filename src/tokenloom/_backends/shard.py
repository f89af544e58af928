"""One rank's rows of a matrix that several ranks split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.graph import Dtype, Weight


@dataclass(frozen=True, eq=False)
class Shard:
    """A `Weight`. Given one as embeddings, output weights or an expert, a back end gathers by itself."""

    whole: Weight
    runs: Sequence[range]  # of the whole's rows
    widths: Sequence[int]  # the number of rows that each rank has

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(len, self.runs)), *self.whole.shape[1:])

    @property
    def dtype(self) -> Dtype:
        return self.whole.dtype

    @property
    def identity(self) -> str:
        return f"{self.whole.identity} shard {[(run.start, run.stop) for run in self.runs]}"

    def read(self) -> NDArray[np.uint8]:
        return self.pick(self.whole.read())

    def pick(self, rows: NDArray[Any]) -> NDArray[Any]:
        """This rank's part of anything that has a row for each of the whole's."""
        pieces = [rows[run.start : run.stop] for run in self.runs]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def unsharded(weight: Weight) -> Weight:
    return weight.whole if isinstance(weight, Shard) else weight


def divide(count: int, parts: int, unit: int = 1) -> list[int]:
    """Sizes that add up to `count`, in whole units as far as they go. The first is the largest."""
    units = count // unit
    if units < parts and unit > 1:
        return divide(count, parts)
    sizes = [(units // parts + (part < units % parts)) * unit for part in range(parts)]
    sizes[units % parts] += count % unit
    return sizes
