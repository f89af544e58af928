"""Low-rank adapters: two more products over each adapter's rows, whose result joins the main epilogue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.kernels.product import Groups, product
from tokenloom._backends.cuda.weights import Matrix, padded
from tokenloom._backends.runner import LowRank
from tokenloom._graph.ops import Projection
from tokenloom._graph.weights import Dtype, Floats

Adapter = dict[Matrix, tuple[Matrix, Matrix]]
"""The down and up matrices for each of the model's that it changes."""


class AdaptedRows(NamedTuple):
    adapter: Adapter
    rows: Groups


@dataclass(frozen=True)
class _ArrayWeight:
    values: Floats
    dtype: Dtype = "f32"
    identity: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self) -> NDArray[np.uint8]:
        return self.values.view(np.uint8)


def load_adapter(device: Device, matrices: Sequence[Matrix], deltas: Mapping[str, LowRank]) -> Adapter:
    """The parts of a matrix share one pair: their downs are stacked, and their ups lie on a diagonal."""
    if unknown := set(deltas).difference(*(matrix.names for matrix in matrices)):
        raise ValueError(f"{min(unknown)!r} is not a projection that takes an adapter.")
    adapter = {}
    for matrix in matrices:
        parts = {index: deltas[name] for index, name in enumerate(matrix.names) if name in deltas}
        if not parts:
            continue
        rank = padded(sum(len(part.down) for part in parts.values()))  # so that most share their kernels
        down = np.zeros((rank, matrix.inputs), np.float32)
        up = np.zeros((matrix.padded_outputs, rank), np.float32)
        first = 0
        for index, part in parts.items():
            end = first + len(part.down)
            down[first:end], up[matrix.outputs_of(index), first:end] = part
            first = end
        adapter[matrix] = _load(device, down), _load(device, up)
    return adapter


def adapted_rows(device: Device, adapter: Adapter, rows: NDArray[np.intp]) -> AdaptedRows:
    members, count = (
        device.upload(rows.astype(np.int32)[None]),
        device.upload(np.array([len(rows)], np.int32)),
    )
    return AdaptedRows(adapter, Groups(members, count, len(rows)))


def deltas_of(device: Device, adapted: Sequence[AdaptedRows], matrix: Matrix, x: Tensor) -> Tensor | None:
    """What the step's adapters add to the matrix's outputs; zero for the other rows."""
    deltas = None
    for adapter, rows in adapted:
        if matrix in adapter:
            down, up = adapter[matrix]
            if deltas is None:
                deltas = device.floats(len(x), up.width).zero_()
            low = device.bfloats(len(x), down.width)
            product(device, x, down, low, groups=rows)
            product(device, low, up, deltas, groups=rows)
    return deltas


def _load(device: Device, values: Floats) -> Matrix:
    matrix = Matrix([[Projection(_ArrayWeight(values))]])
    matrix.load(device)
    return matrix
