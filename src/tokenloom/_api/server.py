"""Runs the HTTP server until a signal ends it."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn

from tokenloom._api.access import Access
from tokenloom._api.http import make_app
from tokenloom._api.service import Service
from tokenloom._frontend.chat import Chat
from tokenloom._frontend.frontend import Frontend

GRACE_SECONDS = 20  # under the 30 that Kubernetes allows before it kills
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so they never reuse a closing one


async def serve(
    frontend: Frontend,
    sock: socket.socket,
    *,
    api_key: str | None,
    incremental_streaming_output: bool,
    on_ready: Callable[[], None],
) -> None:
    """Returns after SIGINT or SIGTERM, once the live requests are done. A second signal ends them at once."""
    config = uvicorn.Config(
        make_app(
            Service(frontend, Chat(frontend), incremental_streaming_output),
            Access(api_key, None, sock.getsockname()[0]),
        ),
        interface="asgi3",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS + 2,  # only a client that does not read gets this far
    )
    await _Server(config, frontend, on_ready).serve([sock])
    frontend.draft_totals.log()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, frontend: Frontend, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._frontend = frontend
        self._on_ready = on_ready
        self._stopping = asyncio.Event()
        self._deadline: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's, these do not raise the signal again, so an orderly stop exits with 0."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        try:
            yield
        finally:
            if self._deadline is not None:
                self._deadline.cancel()

    async def main_loop(self) -> None:
        """Sleeps, where uvicorn's wakes ten times a second."""
        self._on_ready()
        await self._stopping.wait()

    def _on_signal(self) -> None:
        if self._stopping.is_set():
            self.force_exit = True
            self._end_requests()
        else:
            self._stopping.set()
            self._deadline = asyncio.get_running_loop().call_later(GRACE_SECONDS, self._end_requests)

    def _end_requests(self) -> None:
        self._frontend.shut_down("The server is shutting down.")
