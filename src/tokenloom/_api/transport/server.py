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

from tokenloom._api.service import Services
from tokenloom._api.transport.connections import connection_type
from tokenloom._api.transport.http import ASGIApp
from tokenloom._frontend.frontend import Frontend
from tokenloom._protocol.errors import StartupError

GRACE_SECONDS = 20  # under the 30 that Kubernetes allows before it kills
_FLUSH_SECONDS = 2  # for the last events of the requests that the grace time cut short
_DRAIN_POLL_SECONDS = 0.02
_DRAIN_WAIT_SECONDS = 0.5
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so they never reuse a closing one


class Listener(Protocol):
    """Another way into the same models, such as gRPC."""

    async def start(self) -> None: ...

    async def stop(self, grace_seconds: float, /) -> None:
        """Takes no more calls, and lets the live ones finish. It may be called again, with 0."""


async def serve(
    services: Services,
    app: ASGIApp,
    sock: socket.socket,
    *,
    others: Sequence[Listener],
    early_connections: Callable[[], list[socket.socket]],
    on_ready: Callable[[], None],
) -> None:
    """Returns after SIGINT or SIGTERM, once the live requests are done. A second signal ends them at once.

    Raises `StartupError` if the server can never serve again, so that its supervisor starts another.
    """
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=connection_type(services.slow_reader_timeout),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    try:
        await _Server(config, services, others, early_connections, on_ready).serve([sock])
    except Exception as error:
        _save_crash_dumps(services, f"The server failed with {type(error).__name__}: {error}.")
        raise
    finally:
        for frontend in services.frontends:
            frontend.monitor.close()
    for frontend in services.frontends:
        frontend.draft_totals.log()
    if services.failure is not None:
        raise StartupError(f"The server cannot go on. {services.failure}")


def _save_crash_dumps(services: Services, reason: str) -> None:
    for frontend in services.frontends:
        frontend.monitor.save_crash_dump(reason)


async def _is_settled(frontend: Frontend) -> bool:
    """Whether a pause or a sleep holds all its requests, which would therefore never finish."""
    control = frontend.control
    if control.paused == "wait" and not control.released:
        return await control.has_drained(_DRAIN_WAIT_SECONDS)
    return bool(control.released or control.paused)


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        services: Services,
        others: Sequence[Listener],
        early_connections: Callable[[], list[socket.socket]],
        on_ready: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._services = services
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
        if any(model.config.crash_dump_folder is not None for model in self._services.offered):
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
        self._services.watchers.append(self._stop_if_failed)
        self._stop_if_failed()
        self._on_ready()
        await self._signalled.wait()
        while not self.force_exit and time.monotonic() < self._deadline and await self._has_moving_requests():
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._services.drain()
        self._services.shut_down("The server is shutting down.")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Readers that are behind get what is left of the grace time."""
        seconds = max(round(self._deadline - time.monotonic()), 0) + _FLUSH_SECONDS
        self.config.timeout_graceful_shutdown = seconds
        hurry = asyncio.create_task(self._stop_others_if_hurried())
        await asyncio.gather(super().shutdown(sockets), *(other.stop(seconds) for other in self._others))
        hurry.cancel()

    async def _has_moving_requests(self) -> bool:
        frontends = self._services.frontends
        moving = [frontend for frontend in frontends if not await _is_settled(frontend)]
        if any(frontend.unfinished_sequences for frontend in moving):
            return True
        # A handler may be between batches, or wait for its model.
        return len(moving) == len(frontends) and bool(self.server_state.tasks)

    def _stop_if_failed(self) -> None:
        if self._services.failure is not None:
            self._signalled.set()

    async def _stop_others_if_hurried(self) -> None:
        await self._hurried.wait()
        await asyncio.sleep(0.1)  # as long as uvicorn gives its own connections
        await asyncio.gather(*(other.stop(0) for other in self._others))

    def _new_protocol(self) -> asyncio.Protocol:
        make: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        return make(config=self.config, server_state=self.server_state, app_state=self.lifespan.state)

    def _on_quit(self, *_: object) -> None:
        _save_crash_dumps(self._services, "The server was sent SIGQUIT.")
        os._exit(128 + signal.SIGQUIT)

    def _on_signal(self) -> None:
        if self._signalled.is_set():
            self.force_exit = True
            self._hurried.set()
        else:
            self._deadline = time.monotonic() + GRACE_SECONDS
            self._services.drain()
            self._signalled.set()
