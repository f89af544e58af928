"""Notices a worker that has work and shows no progress. One for each worker."""

import asyncio
from collections.abc import Callable


class Watchdog:
    """A worker sends a message for every step, with or without outputs. An idle one needs no timer.

    `is_excused` says that silence is in order, as in a pause. `on_change` is called when `stuck` changes.
    """

    def __init__(self, seconds: float, is_excused: Callable[[], bool], on_change: Callable[[], None]) -> None:
        self.stuck = False
        self._seconds = seconds
        self._is_excused = is_excused
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._silent_since = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def expect(self) -> None:
        """The worker was given work. Only its own word ends that, even if the caller leaves."""
        if self._timer is None:
            self._silent_since = self._loop.time()
            self._timer = self._loop.call_later(self._seconds, self._check)

    def heard(self, has_work: bool) -> None:
        """Call it after each message from the worker."""
        self._silent_since = self._loop.time()
        if self.stuck or not has_work:
            self.cancel()
        if self.stuck:
            self.stuck = False
            if has_work:
                self.expect()
            self._on_change()

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        now = self._loop.time()
        if self._is_excused():
            self._silent_since = now + self._seconds  # the excuse may last until just before the next look
        remaining = self._silent_since + self._seconds - now
        if remaining > 0:
            self._timer = self._loop.call_later(min(remaining, self._seconds), self._check)
        else:
            self.stuck = True
            self._on_change()
