"""The server's socket. It is opened before the model loads, so a busy port is reported at once."""

import contextlib
import errno
import os
import selectors
import socket
import threading

from tokenloom._protocol.errors import StartupError

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect while the model loads wait, and are served the moment that it is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(os.fsencode(host), port, family, socket.SOCK_STREAM)[0][4]
        listener = socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except socket.gaierror:
        raise StartupError(f"Cannot listen on {host!r}: it is neither an address nor a known name.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} on {host} is already in use; choose another with --port."
            ) from None
        raise StartupError(f"Cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: a token is sent at once
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


_PROBE_PATHS = (b"/health", b"/health_generate", b"/ready")
_MOST_HELD = 256  # further clients wait in the kernel's backlog, and take no descriptor
_BODY = b'{"error":{"message":"The server is starting.","type":"server_error","param":null,"code":503}}'
_HEAD = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
    b"connection: close\r\n\r\n" % len(_BODY)
)


class StartupProbe:
    """Answers health probes with 503. Other clients wait, unread, and are served once the model is ready.

    It is a sleeping thread and no web server, whose imports would delay the worker's configuration.
    """

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._held: list[socket.socket] = []
        self._stop_reader, self._stop_writer = os.pipe()
        listener.setblocking(False)
        self._thread = threading.Thread(target=self._answer_probes, name="startup-probe", daemon=True)
        self._thread.start()

    def hand_over(self) -> list[socket.socket]:
        """Stops, and gives up the connections that wait."""
        if self._thread.is_alive():
            os.close(self._stop_writer)
            self._thread.join()
            os.close(self._stop_reader)
        held, self._held = self._held, []
        return held

    def close(self) -> None:
        for connection in self.hand_over():
            connection.close()

    def _answer_probes(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._stop_reader, selectors.EVENT_READ)
            selector.register(self._listener, selectors.EVENT_READ)
            while True:
                for key, _ in selector.select():
                    if key.fd == self._stop_reader:
                        return
                    if key.data is not None:
                        selector.unregister(key.data)
                        self._answer_if_probe(key.data)
                    elif not self._accept(selector):
                        selector.unregister(self._listener)

    def _accept(self, selector: selectors.BaseSelector) -> bool:
        """Returns whether another may be accepted."""
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return True
        except OSError:
            return False
        connection.setblocking(False)
        self._held.append(connection)
        selector.register(connection, selectors.EVENT_READ, connection)
        return len(self._held) < _MOST_HELD

    def _answer_if_probe(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if start := connection.recv(256, socket.MSG_PEEK):
                method, _, rest = start.partition(b" ")
                if rest.partition(b" ")[0].partition(b"?")[0] not in _PROBE_PATHS:
                    return
                connection.recv(1 << 16)  # closing with unread data would reset the connection
                connection.send(_HEAD if method == b"HEAD" else _HEAD + _BODY)
        self._held.remove(connection)
        connection.close()
