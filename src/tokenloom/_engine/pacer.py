"""Keeps a stream's producer only a little ahead of a reader on another thread."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")

_MOST_AHEAD = 64


class Pacer(Generic[_T]):
    """What the producer cannot hand on waits in its `Generation`, which merges it and minds the time."""

    def __init__(self, loop: asyncio.AbstractEventLoop, put: Callable[[_T], None]) -> None:
        self._loop = loop
        self._put = put
        self._sent = self._taken = 0
        self._has_room = asyncio.Event()
        self._released = False

    async def emit(self, item: _T) -> None:
        """For the producer."""
        self._sent += 1
        self._put(item)
        while self._sent - self._taken >= _MOST_AHEAD and not self._released:
            self._has_room.clear()
            await self._has_room.wait()

    def took_one(self) -> None:
        """For the reader. One that keeps up never has to wake the producer's loop."""
        self._taken += 1
        if self._sent - self._taken == _MOST_AHEAD - 1:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._has_room.set)

    def release(self) -> None:
        """Lets the producer run to its end, so that its loop can stop."""
        self._released = True
        self._has_room.set()
