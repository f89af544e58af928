"""What the cluster needs of a worker and of whatever starts one, on this machine or another."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from concurrent.futures import Future

    import zmq

    from tokenloom._protocol.config import EngineConfig
    from tokenloom._protocol.placement import Placement

SILENT_SECONDS = 900.0  # a worker may take so long to read weights


class Death(NamedTuple):
    cause: str
    # No request caused one that is "outside". A "refusal" is one that the worker announced.
    kind: Literal["outside", "crash", "refusal"]


class Worker(Protocol):
    exit_fd: int  # readable once the worker is gone
    shares_memory: bool  # with this process

    @property
    def started(self) -> Future[None] | None:
        """If there is one, it must be done before `attach`. It may raise `StartupError`."""

    def attach(self, socket: zmq.Socket[bytes]) -> zmq.Socket[bytes] | None:
        """Joins the socket to the worker. Any socket that it returns gets a message if the two are parted."""

    def remove_address(self) -> None:
        """The worker has been heard from."""

    def death(self) -> Death:
        """Once the worker is gone or parted from us."""

    def kill(self) -> None:
        """Never blocks."""

    def stop(self) -> None:
        """Ends the worker and frees what it held. Blocks, and is safe to repeat."""


class Host(Protocol):
    def start(self, config: EngineConfig, placement: Placement) -> Worker:
        """Never blocks. May raise `StartupError`."""

    def close(self) -> None:
        """After its workers have been stopped."""
