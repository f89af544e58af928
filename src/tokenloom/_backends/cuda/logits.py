"""Logits that stay on the device until the host looks at them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._graph.weights import Floats


class DeviceLogits:
    """Stands in for the array of `Runner.logits`. Indexing by row fetches that row; other uses fetch all."""

    def __init__(self, device: Device, tensor: Tensor) -> None:
        self.shape = tuple(tensor.shape)
        self._device, self._tensor = device, tensor
        self._rows: dict[int, Floats] = {}  # fetched, and perhaps edited since

    def __len__(self) -> int:
        return len(self._tensor)

    def __getitem__(self, index: Any) -> Any:
        row, *rest = index if isinstance(index, tuple) else (index,)
        return self._row(row)[tuple(rest)] if isinstance(row, int | np.integer) else self.copy()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        row, *rest = index if isinstance(index, tuple) else (index,)
        self._row(row)[tuple(rest)] = value

    def __iter__(self) -> Iterator[Floats]:
        return map(self._row, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.asarray(self.copy(), dtype)

    def copy(self) -> Floats:
        return self._device.download(self.edited(self._rows))().copy()

    def edited(self, rows: Iterable[int]) -> Tensor:
        """The tensor, with the host's edits to these rows."""
        for row in self._rows.keys() & rows:
            self._device.upload(self._rows[row], self._tensor[row])
        return self._tensor

    def _row(self, row: int | np.integer) -> Floats:
        row = range(len(self))[row]
        if row not in self._rows:
            self._rows[row] = self._device.download(self._tensor[row])()
        return self._rows[row]
