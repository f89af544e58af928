"""Wakes a sleeping worker for a deadline, so that it need not poll."""

import threading
from collections.abc import Callable
from time import monotonic


class WakeTimer:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._timer: threading.Timer | None = None
        self._wakes_at = 0.0

    def wake_by(self, deadline: float) -> None:
        """It may wake earlier, for another deadline, so ask again whenever awake."""
        now = monotonic()
        if self._timer is not None:
            if now < self._wakes_at <= deadline:
                return
            self._timer.cancel()
        self._wakes_at = deadline
        self._timer = threading.Timer(deadline - now, self._wake)
        self._timer.daemon = True
        self._timer.start()
