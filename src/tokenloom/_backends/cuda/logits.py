"""Logits that stay on the device until the host looks at them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.kernels.sampling import log_normalizers
from tokenloom._backends.logprobs import LogprobQuery, Logprobs
from tokenloom._graph.weights import Floats

_ROWS_AT_ONCE = 32  # bounds the memory of their copies and of a sort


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

    def logprobs(self, queries: Sequence[LogprobQuery], tokens: Sequence[int]) -> list[Logprobs]:
        picks = self._device.upload(np.array(tokens, np.int32))
        return gather_logprobs(self._device, self.edited(query.row for query in queries), queries, picks)()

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


def gather_logprobs(
    device: Device, logits: Tensor, queries: Sequence[LogprobQuery], tokens: Tensor
) -> Callable[[], list[Logprobs]]:
    """Queues the work for a token of each query. The result waits for it."""
    parts = [
        _gather(device, logits, queries[first : first + _ROWS_AT_ONCE], tokens[first : first + _ROWS_AT_ONCE])
        for first in range(0, len(queries), _ROWS_AT_ONCE)
    ]
    return lambda: [each for part in parts for each in part()]


def _gather(
    device: Device, logits: Tensor, queries: Sequence[LogprobQuery], tokens: Tensor
) -> Callable[[], list[Logprobs]]:
    """It rounds as the host does for a row that a request edits."""
    rows = logits[device.upload(np.array([query.row for query in queries], np.int64))]
    if any(query.temperature != 1 for query in queries):
        divisors = device.upload(np.array([[query.temperature] for query in queries], np.float32))
        is_raw = device.upload(np.array([[query.temperature == 1] for query in queries], np.int32)) != 0
        rows = torch.where(is_raw, rows, (rows - rows.amax(1, keepdim=True)) / divisors)
    normalizers = log_normalizers(device, rows, [*range(len(queries))])

    top = max(query.top for query in queries)
    best = (
        rows.sort(dim=1, descending=True, stable=True).indices[:, :top]
        if top
        else tokens.new_empty(len(rows), 0)
    )
    chosen = np.zeros((len(queries), max(len(query.token_ids) for query in queries)), np.int64)
    for row, query in zip(chosen, queries, strict=True):
        row[: len(query.token_ids)] = query.token_ids
    columns = torch.cat([tokens.clamp(min=0)[:, None], best, device.upload(chosen)], 1)  # a failed pick is -1
    values = (rows.gather(1, columns) - normalizers[:, None]).clamp(min=torch.finfo(torch.float32).min)
    downloads = device.download(columns), device.download(values)

    def result() -> list[Logprobs]:
        return [
            Logprobs(*(row[: 1 + query.top] + row[1 + top :][: len(query.token_ids)] for row in pair))
            for query, *pair in zip(queries, *(each().tolist() for each in downloads), strict=True)
        ]

    return result
