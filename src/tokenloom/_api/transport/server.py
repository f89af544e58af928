"""Runs HTTP, and any other listener, until a signal drains them."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import uvicorn

from tokenloom._api.transport.connections import connection_type
from tokenloom._api.transport.http import ASGIApp
from tokenloom._frontend.frontend import Frontend

GRACE_SECONDS = 20  # under the 30 that Kubernetes allows before it kills
_FLUSH_SECONDS = 2  # for the last events of the requests that the grace time cut short
_DRAIN_POLL_SECONDS = 0.02
_DRAIN_WAIT_SECONDS = 0.5
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so they never reuse a closing one


class Listener(Protocol):
    """Another way into the same frontend, such as gRPC."""

    async def start(self) -> None: ...

    async def stop(self, grace_seconds: float, /) -> None:
        """Takes no more calls, and lets the live ones finish. It may be called again, with 0."""


async def serve(
    frontend: Frontend,
    app: ASGIApp,
    sock: socket.socket,
    *,
    others: Sequence[Listener],
    early_connections: Callable[[], list[socket.socket]],
    on_ready: Callable[[], None],
) -> None:
    """Returns after SIGINT or SIGTERM, once the live requests are done. A second signal ends them at once."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=connection_type(frontend.config.slow_reader_timeout),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    try:
        await _Server(config, frontend, others, early_connections, on_ready).serve([sock])
    except Exception as error:
        frontend.monitor.save_crash_dump(f"The server failed with {type(error).__name__}: {error}.")
        raise
    finally:
        frontend.monitor.close()
    frontend.draft_totals.log()


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        frontend: Frontend,
        others: Sequence[Listener],
        early_connections: Callable[[], list[socket.socket]],
        on_ready: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._frontend = frontend
        self._others = others
        self._early_connections = early_connections
        self._on_ready = on_ready
        self._signalled = asyncio.Event()
        self._hurried = asyncio.Event()
        self._deadline = 0.0

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's, these do not raise the signal again, so an orderly stop exits with 0."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        if self._frontend.config.crash_dump_folder is not None:
            signal.signal(signal.SIGQUIT, self._on_quit)  # not through the loop, which may be what hangs
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in self._others:
            await listener.start()
        waiting = self._early_connections()
        await super().startup(sockets)
        for connection in waiting:
            with contextlib.suppress(OSError):  # its client has left
                await asyncio.get_running_loop().connect_accepted_socket(self._new_protocol, connection)

    async def main_loop(self) -> None:
        """Sleeps, where uvicorn's wakes ten times a second. The ports stay open to report the drain."""
        self._on_ready()
        await self._signalled.wait()
        while self._has_moving_requests() and not self.force_exit and time.monotonic() < self._deadline:
            control = self._frontend.control
            if control.paused == "wait" and await control.has_drained(_DRAIN_WAIT_SECONDS):
                break
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._frontend.shut_down("The server is shutting down.")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Readers that are behind get what is left of the grace time."""
        seconds = max(round(self._deadline - time.monotonic()), 0) + _FLUSH_SECONDS
        self.config.timeout_graceful_shutdown = seconds
        hurry = asyncio.create_task(self._stop_others_if_hurried())
        await asyncio.gather(super().shutdown(sockets), *(other.stop(seconds) for other in self._others))
        hurry.cancel()

    def _has_moving_requests(self) -> bool:
        """Those that a pause or a sleep holds would never finish."""
        control = self._frontend.control
        if control.released or control.paused not in (None, "wait"):
            return False
        # A handler may be between batches.
        return bool(self._frontend.unfinished_sequences or self.server_state.tasks)

    async def _stop_others_if_hurried(self) -> None:
        await self._hurried.wait()
        await asyncio.sleep(0.1)  # as long as uvicorn gives its own connections
        await asyncio.gather(*(other.stop(0) for other in self._others))

    def _new_protocol(self) -> asyncio.Protocol:
        make: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        return make(config=self.config, server_state=self.server_state, app_state=self.lifespan.state)

    def _on_quit(self, *_: object) -> None:
        self._frontend.monitor.save_crash_dump("The server was sent SIGQUIT.")
        os._exit(128 + signal.SIGQUIT)

    def _on_signal(self) -> None:
        if self._signalled.is_set():
            self.force_exit = True
            self._hurried.set()
        else:
            self._deadline = time.monotonic() + GRACE_SECONDS
            self._frontend.health.drain()
            self._signalled.set()
