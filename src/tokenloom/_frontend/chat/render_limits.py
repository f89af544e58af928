"""The time and memory that one rendering of a template may take."""

import sys
import threading
import time
from collections.abc import ItemsView, Iterator, ValuesView
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tokenloom._frontend.gil import let_loop_pass

_Value = TypeVar("_Value")

_SECONDS = 2.0  # of the thread's own processor time, so that a busy machine refuses nothing
MOST_SECONDS = 10.0
_BYTES_PER_SECOND = 200_000  # a larger conversation gets more time
_BYTES = 64 << 20  # beside eight times the conversation
_ITEM_BYTES = 64
_QUICK_SECONDS = 0.05

# Python runs one thread at a time. Slow renderings take turns, to leave the rest of the server its share.
_slow_turn = threading.Lock()
_slow_places = threading.BoundedSemaphore(8)


class Runaway(Exception):
    """Completes "The chat template ..."."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Limits:
    def __init__(self, variables: object, held: ExitStack) -> None:
        size = _whole_size(variables, 1 << 28)
        self._bytes = _BYTES + 8 * size
        self._seconds = min(_SECONDS + size / _BYTES_PER_SECOND, MOST_SECONDS)
        self._held = held
        self._start = time.thread_time()
        self._next_check = time.monotonic() + _QUICK_SECONDS
        self._is_slow = False
        self._values: dict[int, Any] = {0: object()}  # by id; the first shows what an unused one counts
        self._used = 0

    def check_time(self) -> None:
        if time.monotonic() < self._next_check:
            return
        let_loop_pass()
        spent = time.thread_time() - self._start
        if spent > self._seconds:
            raise Runaway(f"was stopped after {self._seconds:.0f} seconds")
        if spent > _QUICK_SECONDS:
            if not self._is_slow:
                self._wait_for_turn()
            time.sleep(0)  # lets the event loop in
        self._next_check = time.monotonic() + 0.001

    def require(self, size: int) -> None:
        """To be called before a value of this size is made."""
        self.check_time()
        if self._used + size > self._bytes:
            counts = dict(zip(self._values, map(sys.getrefcount, self._values.values()), strict=True))
            self._values = {key: self._values[key] for key in counts if not key or counts[key] > counts[0]}
            self._used = sum(map(own_size, self._values.values()))
            if self._used + size > self._bytes:
                raise Runaway(f"was stopped at {self._bytes >> 20} MiB of memory")

    def keep(self, value: _Value) -> _Value:
        """Counts a new value, for as long as the template holds it."""
        if (size := own_size(value)) > 2 * _ITEM_BYTES and id(value) not in self._values:
            self.require(size)
            self._values[id(value)] = value
            self._used += size
        return value

    def measure(self, value: object) -> int:
        """The size of a value with all that it holds, each part as often as it would be printed."""
        size = _whole_size(value, self._bytes)
        self.require(size)
        return size

    def _wait_for_turn(self) -> None:
        if not _slow_places.acquire(blocking=False):
            raise Runaway("is slow for this request, and too many such requests are waiting", 429)
        self._held.callback(_slow_places.release)
        self._held.enter_context(_slow_turn)
        self._is_slow = True


_current: ContextVar[Limits] = ContextVar("render_limits")
current_limits = _current.get


@contextmanager
def limited(variables: object) -> Iterator[None]:
    with ExitStack() as held:
        held.callback(_current.reset, _current.set(Limits(variables, held)))
        yield


def own_size(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value) if value.isascii() else 4 * len(value)
    return _ITEM_BYTES * len(value) if isinstance(value, list | tuple | dict) else 0


def _whole_size(value: object, cutoff: int) -> int:
    size, left = 0, [value]
    while left and size <= cutoff:
        item = left.pop()
        if isinstance(item, ItemsView | ValuesView):
            item = list(item)
        size += own_size(item)
        if isinstance(item, dict):
            let_loop_pass()
            left += item.items()
        elif isinstance(item, list | tuple):
            left += item
        elif type(item).__name__ == "Namespace":  # Jinja's, which prints its attributes
            left.append(getattr(item, "_Namespace__attrs", None))
    return size
