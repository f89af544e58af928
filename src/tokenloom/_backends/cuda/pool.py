"""The pages on the device. Each holds KV, or part of a state."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.program import Program
from tokenloom._backends.cuda.states import LINE
from tokenloom._graph.weights import Floats
from tokenloom._protocol.cache_groups import Group
from tokenloom._protocol.config import PAGE_TOKENS


class Pool:
    """Takes its memory at first use, so that new weights can be loaded beside the old."""

    def __init__(self, device: Device, program: Program, page_count: int, layer_count: int) -> None:
        self.page_count = page_count
        self._device = device
        head_values = program.heads.keys * program.heads.dim if program.heads else 0
        self._shape = (layer_count, page_count, 2 * head_values * PAGE_TOKENS)
        self._retained_width, self._state_pages = program.retained_width, program.state_pages
        self._state_runs = [(layer.first_line * LINE, layer.state_floats) for layer in program.recurrent]

    @cached_property
    def kv(self) -> Tensor:
        """Layer by layer, which keeps what one kernel reads within few of the GPU's memory pages."""
        return self._device.bfloats(*self._shape).zero_()

    @property
    def states(self) -> Tensor:
        """The same memory as floats. A model with no state may have none to view."""
        return self.kv.view(torch.float32) if self._state_runs else self.kv

    @cached_property
    def retained(self) -> Tensor:
        return self._device.bfloats(self.page_count * PAGE_TOKENS, self._retained_width).zero_()

    def copy_page(self, source: int, target: int) -> None:
        if source != target:
            for part in self._by_page():
                part[target] = part[source]

    def read_pages(self, pages: list[int], group: Group = "full") -> NDArray[np.uint8]:
        indices = self._indices(pages)
        if self._is_state(group, pages):
            runs = self.states.transpose(0, 1)[indices].reshape(-1, self._state_run())
            rows = torch.cat([runs[:, first : first + size] for first, size in self._state_runs], dim=1)
        else:
            rows = torch.cat([part[indices].flatten(1) for part in self._by_page()], dim=1)
        return self._device.download(rows.view(torch.uint8))().copy()  # pinned memory is not for keeping

    def write_pages(self, pages: list[int], rows: NDArray[np.uint8], group: Group = "full") -> None:
        if self._is_state(group, pages):
            self._write_states(pages, rows)
            return
        parts = self._by_page()
        widths = [part[0].numel() for part in parts]
        if rows.shape != (len(pages), 2 * sum(widths)):
            raise ValueError(f"rows of shape {rows.shape} are not {len(pages)} pages of this model")
        indices, values = self._indices(pages), self._device.upload(rows).view(torch.bfloat16)
        for part, columns in zip(parts, values.split(widths, dim=1), strict=True):
            part[indices] = columns.reshape(len(pages), *part.shape[1:])

    def read_retained(self, pages: list[int], start: int, count: int) -> Floats:
        positions = np.arange(start, start + count)
        slots = np.array(pages, np.int64)[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        return self._device.download(self.retained[self._device.upload(slots)].float())().copy()

    def _is_state(self, group: Group, pages: list[int]) -> bool:
        if group == "full":
            return False
        if group != "state" or not self._state_pages:
            raise ValueError("the model has no such cache group")
        if len(pages) % self._state_pages:
            raise ValueError("the pages are not whole states")
        return True

    def _state_run(self) -> int:
        """The floats in one state's pages."""
        return self._state_pages * self._shape[0] * self._shape[2] // 2

    def _write_states(self, pages: list[int], rows: NDArray[np.uint8]) -> None:
        count, sizes = len(pages) // self._state_pages, [size for _, size in self._state_runs]
        if rows.shape != (count, 4 * sum(sizes)):
            raise ValueError(f"rows of shape {rows.shape} are not {count} states of this model")
        indices, values = self._indices(pages), self._device.upload(rows).view(torch.float32)
        runs, by_page = self._device.floats(count, self._state_run()).zero_(), self.states.transpose(0, 1)
        for (first, size), columns in zip(self._state_runs, values.split(sizes, dim=1), strict=True):
            runs[:, first : first + size] = columns
        by_page[indices] = runs.view(len(pages), *by_page.shape[1:])

    def _by_page(self) -> list[Tensor]:
        kv = self.kv.transpose(0, 1)
        return [kv, self.retained.view(self.page_count, -1)] if self._retained_width else [kv]

    def _indices(self, pages: list[int]) -> Tensor:
        indices = np.array(pages, np.int64)
        check_range(indices, self.page_count, "page")
        return self._device.upload(indices)


def check_range(values: NDArray[np.integer], end: int, what: str, start: int = 0) -> None:
    """A stray address would end the process, and could not be traced to its cause."""
    if len(values) and not start <= values.min() <= values.max() < end:
        raise IndexError(f"a {what} is out of range")
