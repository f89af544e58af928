"""The KV pool as bytes."""

from collections.abc import Iterator
from hashlib import blake2b

import numpy as np

from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._worker.served_weights import Weights
from tokenloom._worker.stepping.stepper import Stepper

Page = bytes | memoryview

_BATCH_BYTES = 64 << 20  # copied between two steps: some milliseconds, and a prefill chunk of an 8B model


class Pool:
    """For the step's thread only."""

    def __init__(self, config: EngineConfig, numerics: str, stepper: Stepper, weights: Weights) -> None:
        self.page_bytes = weights.page_bytes
        self.batch_pages = max(_BATCH_BYTES // self.page_bytes, 1)
        self._arithmetic = f"{numerics} {config.dtype} {config.quantization} {PAGE_TOKENS} {self.page_bytes}"
        self._stepper = stepper
        self._weights = weights

    def identity(self) -> bytes:
        """Stands for all that shapes a page but its prefix. It changes with the weights."""
        return blake2b(f"{self._weights.identity} {self._arithmetic}".encode(), digest_size=32).digest()

    def read(self, pages: list[int]) -> Iterator[bytes]:
        for first in range(0, len(pages), self.batch_pages):
            for row in self._stepper.executor.runner.read_pages(pages[first : first + self.batch_pages]):
                yield row.tobytes()

    def write(self, pages: list[int], contents: list[Page]) -> None:
        rows = np.frombuffer(bytearray().join(contents), np.uint8).reshape(len(pages), self.page_bytes)
        self._stepper.executor.runner.write_pages(pages, rows)
