"""Carries one sequence's pages, in order, from the thread that gets them to the step's thread."""

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

from tokenloom._protocol.worker import Finish
from tokenloom._worker.pages.pool import Page


class Buffer:
    """Bounds the pages that all `IncomingPages` hold together."""

    def __init__(self, capacity: int, wake: Callable[[], None]) -> None:
        self.capacity = capacity
        self.count = 0
        self.changed = threading.Condition()
        self.wake = wake


class IncomingPages:
    """The source calls `put` and then `close`. The step's thread calls `take`, and always `cancel`."""

    def __init__(self, buffer: Buffer, timeout: float, is_cached: bool, ready: list[bytes]) -> None:
        self.is_cached = is_cached
        self.deadline = monotonic() + timeout  # for the next page
        self.is_closed = self.is_cancelled = False
        self.state: Page | None = None  # after the last page; set once all of those have been put
        self.refusal: Finish | None = None  # the request must fail with this
        self.shortfall: str | None = None  # why pages are missing
        self.interrupt: Callable[[], None] | None = None  # unblocks the source
        self._buffer = buffer
        self._timeout = timeout
        self._pages: deque[Page] = deque(ready)
        with buffer.changed:
            buffer.count += len(ready)

    def __len__(self) -> int:
        return len(self._pages)

    def put(self, page: Page) -> bool:
        """Waits for space. False means that no more is wanted."""
        buffer = self._buffer
        with buffer.changed:
            buffer.changed.wait_for(lambda: self.is_cancelled or buffer.count < buffer.capacity)
            if self.is_cancelled:
                return False
            buffer.count += 1
            self._pages.append(page)
        buffer.wake()
        return True

    def close(self) -> None:
        self.is_closed = True
        self._buffer.wake()

    def take(self, limit: int) -> list[Page]:
        with self._buffer.changed:
            pages = [self._pages.popleft() for _ in range(min(limit, len(self._pages)))]
            self._buffer.count -= len(pages)
            self._buffer.changed.notify_all()
        self.deadline = monotonic() + self._timeout
        return pages

    def cancel(self) -> None:
        with self._buffer.changed:
            self.is_cancelled = True
            self.take(len(self._pages))
        if interrupt := self.interrupt:
            interrupt()
