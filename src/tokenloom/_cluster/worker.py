"""What the cluster needs of a worker and of whatever starts one, on this machine or another."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from concurrent.futures import Future

    import zmq

    from tokenloom._protocol.config import EngineConfig
    from tokenloom._protocol.placement import Placement

SILENT_SECONDS = 900.0  # a worker may take this long to read weights


class Death(NamedTuple):
    cause: str
    # No request caused an "outside" death, and any may have caused a "crash". A worker announces a "refusal".
    kind: Literal["outside", "crash", "refusal"]


class Worker(Protocol):
    exit_fd: int  # readable once the worker is gone
    shares_memory: bool  # with this process

    @property
    def started(self) -> Future[None] | None:
        """A remote worker's start, which must be done before `attach`. It may raise `StartupError`."""

    def attach(self, socket: zmq.Socket[bytes]) -> zmq.Socket[bytes] | None:
        """Connects the socket to the worker. It may return another socket, which reports a disconnection."""

    def remove_address(self) -> None:
        """Stops accepting connections. Call it once the worker has sent a message."""

    def death(self) -> Death:
        """Returns how the worker ended. Call it once the worker is gone or disconnected."""

    def kill(self) -> None:
        """Ends the worker at once, without blocking."""

    def stop(self) -> None:
        """Ends the worker and frees what it held. Blocks, and is safe to repeat."""


class Host(Protocol):
    def start(self, config: EngineConfig, placement: Placement) -> Worker:
        """Starts a worker without blocking. It may raise `StartupError`."""

    def close(self) -> None:
        """Frees the host. Call it after its workers have been stopped."""
