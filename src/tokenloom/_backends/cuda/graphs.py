"""Replays small steps as CUDA graphs, since launching their kernels one by one takes longer than they run."""

from collections.abc import Callable

from torch import Tensor

from tokenloom._backends.cuda.device import Device, Replay
from tokenloom._backends.cuda.step import StepLayout, StepTable

_FIRST_CAPACITY = 1 << 16


class StepGraphs:
    """A step is padded to its bucket's rows, and a bucket is recorded when it is first needed."""

    def __init__(self, device: Device, most_rows: int) -> None:
        self._device, self._most_rows = device, most_rows
        self._buffer: Tensor | None = None  # every graph reads its step from here
        self._graphs: dict[int, tuple[Replay, Tensor]] = {}

    def bucket(self, rows: int) -> int | None:
        """Powers of two, and from 32 on the sizes halfway between them too."""
        if rows > self._most_rows:
            return None
        size = 1 << (rows - 1).bit_length()
        return min(size * 3 // 4 if 32 < rows <= size * 3 // 4 else size, self._most_rows)

    def stage(self, layout: StepLayout) -> StepTable:
        size = len(layout.array)
        if self._buffer is None or size > len(self._buffer):
            self.clear()
            self._buffer = self._device.integers(max(4 * size, _FIRST_CAPACITY))
        self._device.upload(layout.array, self._buffer[:size])
        return StepTable(self._buffer, layout, is_recorded=True)

    def clear(self) -> None:
        """For when a tensor that the graphs use is replaced."""
        self._graphs.clear()

    def run(self, rows: int, launches: Callable[[], Tensor]) -> Tensor:
        """Run the step that was staged last."""
        if rows not in self._graphs:
            result = launches()  # a kernel must be loaded before it can be recorded
            self._graphs[rows] = self._device.capture(launches)
            return result
        replay, result = self._graphs[rows]
        replay()
        return result
