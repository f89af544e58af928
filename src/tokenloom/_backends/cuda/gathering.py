"""Joins what the shards of a split model have computed. These are plain copies, so no bit changes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom._backends.collective import TorchGroup
from tokenloom._backends.cuda.device import Device


class Split:
    """Consecutive runs of something, one for each shard: the columns of a value, or the rows of a table."""

    def __init__(self, device: Device, group: TorchGroup, widths: Sequence[int]) -> None:
        self.whole = sum(widths)
        self._device, self._group, self._widths = device, group, widths

    def gather(self, own: Tensor) -> Tensor:
        """Every shard's columns, side by side."""
        every = self._all(torch.nn.functional.pad(own, (0, max(self._widths) - own.shape[1])))
        return torch.cat([rows[:, :width] for rows, width in zip(every, self._widths, strict=True)], dim=1)

    def own_indices(self, indices: Tensor) -> Tensor:
        """Into this shard's rows of the table. Those of another shard get any that exists."""
        shard = self._group.rank
        return (indices - sum(self._widths[:shard])).clamp_(0, self._widths[shard] - 1)

    def from_owners(self, indices: Tensor, own: Tensor) -> Tensor:
        """For each index, the row of the shard that has it."""
        every = self._all(own)
        rows = every[0]
        for shard in range(1, len(every)):
            rows = torch.where((indices >= sum(self._widths[:shard]))[:, None], every[shard], rows)
        return rows

    def _all(self, own: Tensor) -> Tensor:
        if self._device.only_compiles:  # shards load at their own pace, and one may fail
            return own.expand(self._group.size, *own.shape)
        return self._group.all_gather(own.contiguous())
