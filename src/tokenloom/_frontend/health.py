"""Whether the engine can take work, for every transport's probes."""

import logging
from collections.abc import Callable
from typing import Literal

from tokenloom._frontend.control import Control
from tokenloom._protocol.errors import RequestError
from tokenloom._watchdog import Watchdog

State = Literal["ready", "draining", "stuck", "stopped"]

_DRAINING = "The server is draining: it finishes its requests and takes no more."

_log = logging.getLogger("tokenloom")


class Health:
    """A paused or sleeping engine is "ready". Before there is a frontend, the server is starting."""

    def __init__(self, watchdog_timeout: float, control: Control) -> None:
        self._control = control
        control.watchers.append(self._announce)
        self.failure: str | None = None
        self.draining = False
        self.watchdog = Watchdog(watchdog_timeout, lambda: self.is_resting, self._on_watchdog)
        self.watchers: list[Callable[[], None]] = []  # each is called when `state` may have changed
        self._stuck_reason = f"The engine is stuck: it took no step in {watchdog_timeout:g} seconds."

    @property
    def state(self) -> State:
        if self.failure is not None:
            return "stopped"
        if self.draining:
            return "draining"
        return "stuck" if self.watchdog.stuck else "ready"

    @property
    def is_resting(self) -> bool:
        """Whether requests wait on purpose: in a pause, a sleep or a change of weights."""
        return bool(self._control.paused or self._control.released or self._control.busy)

    def require_ready(self) -> None:
        """Raises a `RequestError` that names any other state."""
        if self.failure is not None:
            raise RequestError(f"The engine has stopped. {self.failure}", 503)
        if self.draining or self.watchdog.stuck:
            raise RequestError(_DRAINING if self.draining else self._stuck_reason, 503)

    def require_open(self) -> None:
        """Raises `RequestError` if new requests are refused. A stuck worker may yet come back to them."""
        if self.failure is not None or self.draining:
            raise RequestError(self.failure or _DRAINING, 503)

    def drain(self) -> None:
        self.draining = True
        self._announce()

    def stop(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.watchdog.cancel()
        self._announce()

    def _on_watchdog(self) -> None:
        if self.watchdog.stuck:
            _log.error("%s", self._stuck_reason)
        else:
            _log.warning("The engine takes steps again.")
        self._announce()

    def _announce(self) -> None:
        for watcher in list(self.watchers):
            watcher()
