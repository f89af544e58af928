"""The KV pool as bytes. Outside it, a page has every layer's KV in order, whichever group holds the layer."""

from collections.abc import Iterator
from hashlib import blake2b

import numpy as np

from tokenloom._protocol.cache_groups import Group
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._scheduler.cache.prefix_cache import Node
from tokenloom._scheduler.sequence import Sequence
from tokenloom._worker.served_weights import Weights
from tokenloom._worker.stepping.stepper import Stepper

Page = bytes | memoryview

_BATCH_BYTES = 64 << 20  # copied between two steps: some milliseconds, and a prefill chunk of an 8B model


class Pool:
    """For the step's thread only."""

    def __init__(self, config: EngineConfig, numerics: str, stepper: Stepper, weights: Weights) -> None:
        groups = weights.groups
        self.page_bytes = sum(size for _, size in groups.layers) if groups.layers else weights.page_bytes
        self.state_bytes = groups.state_bytes
        self.state_weight = -(-self.state_bytes // self.page_bytes)  # in pages, wherever those are counted
        self.batch_pages = max(_BATCH_BYTES // self.page_bytes, 1)
        self._width = groups.window_pages
        # For each layer: its group, and its bytes in that group's row and in a page.
        self._layers: list[tuple[Group, slice, slice]] = []
        self._row_bytes: dict[Group, int] = {}
        for group, size in groups.layers if self._width else ():
            in_row, in_page = self._row_bytes.get(group, 0), sum(self._row_bytes.values())
            self._layers.append((group, slice(in_row, in_row + size), slice(in_page, in_page + size)))
            self._row_bytes[group] = in_row + size
        self._arithmetic = f"{numerics} {config.dtype} {config.quantization} {PAGE_TOKENS} {self.page_bytes}"
        if config.kv_format != "bfloat16":  # the first release stored that, and did not name it
            self._arithmetic += f" {config.kv_format}"
        self._stepper = stepper
        self._weights = weights

    def identity(self) -> bytes:
        """Stands for all that shapes a page but its prefix. It changes with the weights."""
        return self._identity_with(self._weights.stored_names[0])

    def identities(self) -> list[bytes]:
        """Its own, then that of a server which leaves out the tower, and whose pages thus hold no image."""
        return [self._identity_with(name) for name in self._weights.stored_names]

    def _identity_with(self, weights: str) -> bytes:
        return blake2b(f"{weights} {self._arithmetic}".encode(), digest_size=32).digest()

    def window_of(self, sequence: Sequence, first: int, count: int) -> list[int]:
        """The window group's part of `sequence.pages[first : first + count]`."""
        window = sequence.groups.window if sequence.groups else []
        return window[first * self._width : (first + count) * self._width]

    def is_whole(self, node: Node) -> bool:
        return node.block is not None or not self._width

    def read_nodes(self, nodes: list[Node]) -> Iterator[bytes]:
        window = [page for node in nodes if node.block for page in node.block.pages]
        return self.read([node.page for node in nodes], window)

    def read(self, pages: list[int], window: list[int]) -> Iterator[bytes]:
        for first in range(0, len(pages), self.batch_pages):
            runner, end = self._stepper.executor.runner, first + self.batch_pages
            if self._width:
                ids = {"full": pages[first:end], "window": window[first * self._width : end * self._width]}
                parts = {group: runner.read_pages(ids[group], group) for group in self._row_bytes}
                rows = np.hstack([parts[group][:, in_row] for group, in_row, _ in self._layers])
            else:
                rows = runner.read_pages(pages[first:end])
            for row in rows:
                yield row.tobytes()

    def write(self, pages: list[int], window: list[int], contents: list[Page]) -> None:
        self._stepper.executor.forget_pages(pages)
        runner = self._stepper.executor.runner
        rows = np.frombuffer(bytearray().join(contents), np.uint8).reshape(len(pages), self.page_bytes)
        if not self._width:
            runner.write_pages(pages, rows)
        for group in self._row_bytes:
            part = np.hstack([rows[:, in_page] for each, _, in_page in self._layers if each == group])
            runner.write_pages(pages if group == "full" else window, part, group)

    def read_snapshot(self, node: Node) -> bytes:
        """The state at the node's end."""
        assert node.snapshots is not None
        return self.read_state(node.snapshots[()].pages)

    def read_state(self, pages: list[int]) -> bytes:
        return self._stepper.executor.runner.read_pages(pages, "state").tobytes()

    def write_state(self, pages: list[int], content: Page) -> None:
        row = np.frombuffer(bytearray(content), np.uint8).reshape(1, self.state_bytes)
        self._stepper.executor.runner.write_pages(pages, row, "state")
