"""A prefill worker's bootstrap port. A thread serves each connection, and knows nothing of rooms."""

import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.pairing import loopback_address
from tokenloom._worker.pages.settings import peer_timeout
from tokenloom._worker.pages.split.channel import Channel
from tokenloom._worker.pages.split.frames import Cancel, End, FrameError, Want

_MAX_CONNECTIONS = 512  # half of the usual limit on open files
_GREETING_SECONDS = 5.0


class Reader:
    """A decode worker that waits for pages. The step's thread fills `outbox`, and always ends it."""

    def __init__(self, want: Want, deadline: float) -> None:
        self.want = want
        self.deadline = deadline  # for its room to open
        self.next_page = want.first_page
        self.outbox: SimpleQueue[bytes | End] = SimpleQueue()
        self.is_gone = False


class Listener:
    def __init__(self, config: EngineConfig, replica: int, wake: Callable[[], None]) -> None:
        self.arrivals: deque[Reader | Cancel] = deque()
        self._config = config
        self._timeout = peer_timeout(config)
        self._wake = wake
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)
        host = config.disaggregation_bootstrap_host or "127.0.0.1"
        first = config.disaggregation_bootstrap_port
        host, port = loopback_address(host) or host.strip("[]"), first and first + replica
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=1024)
        except (OSError, ValueError, TypeError) as error:
            reason = f"Cannot listen for decode workers on {host!r}, port {port}"
            raise StartupError(f"{reason} (disaggregation_bootstrap_port): {error}.") from None
        self.port: int = self._socket.getsockname()[1]
        threading.Thread(target=self._accept, name="bootstrap", daemon=True).start()

    def _accept(self) -> None:
        while True:
            self._slots.acquire()
            try:
                connection, _ = self._socket.accept()
                threading.Thread(
                    target=self._serve, args=(connection,), name="page-send", daemon=True
                ).start()
            except (OSError, RuntimeError):  # out of files or threads, for now
                self._slots.release()
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError, FrameError):
                channel = Channel(connection, _GREETING_SECONDS)
                channel.greet_client(self._config.cluster_secret, self._config.dp_size)
                message = channel.receive()
                if isinstance(message, Cancel):
                    self.arrivals.append(message)
                    self._wake()
                elif isinstance(message, Want):
                    channel.timeout = self._timeout
                    self._send(channel, Reader(message, time.monotonic() + self._timeout))
        finally:
            self._slots.release()

    def _send(self, channel: Channel, reader: Reader) -> None:
        self.arrivals.append(reader)
        try:
            while True:
                if reader.outbox.empty():
                    self._wake()
                item = reader.outbox.get()
                channel.send(item)
                if isinstance(item, End):
                    return
        finally:
            reader.is_gone = True
            self._wake()
