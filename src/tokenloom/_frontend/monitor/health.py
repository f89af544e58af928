"""Whether the engine can take work, for every transport's probes."""

from collections.abc import Callable
from typing import Literal

from tokenloom._frontend.control.operations import Control
from tokenloom._protocol.errors import RequestError

State = Literal["ready", "draining", "restarting", "stopped"]

_DRAINING = "The server is draining: it finishes its requests and takes no more."


class Health:
    """A paused or sleeping engine is "ready". Before there is a frontend, the server is starting."""

    def __init__(self, replica_count: int, control: Control) -> None:
        self._control = control
        control.watchers.append(self._announce)
        self.failure: str | None = None
        self.draining = False
        self.outages: list[str | None] = [None] * replica_count  # for each replica, why it does not serve
        self.watchers: list[Callable[[], None]] = []  # each is called when `state` may have changed

    @property
    def state(self) -> State:
        if self.failure is not None:
            return "stopped"
        if self.draining:
            return "draining"
        return "ready" if None in self.outages else "restarting"

    @property
    def is_suspended(self) -> bool:
        """Whether requests wait on purpose: in a pause, a sleep or a change of weights."""
        return bool(self._control.paused or self._control.released or self._control.busy)

    def require_ready(self) -> None:
        """Raises a `RequestError` that names any other state."""
        if self.failure is not None:
            raise RequestError(f"The engine has stopped. {self.failure}", 503)
        if self.draining:
            raise RequestError(_DRAINING, 503)
        if None not in self.outages:
            raise RequestError(f"The engine is restarting. {self.outages[0]}", 503)

    def require_open(self) -> None:
        """Raises `RequestError` if new requests are refused. They wait for a restart."""
        if self.failure is not None or self.draining:
            raise RequestError(self.failure or _DRAINING, 503)

    def drain(self) -> None:
        self.draining = True
        self._announce()

    def stop(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._announce()

    def note_outages(self, outages: list[str | None]) -> None:
        self.outages = outages
        self._announce()

    def _announce(self) -> None:
        for watcher in list(self.watchers):
            watcher()
