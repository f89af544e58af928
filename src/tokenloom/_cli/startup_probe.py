"""Minds the port while the model loads."""

import contextlib
import os
import selectors
import socket
import threading

_PROBE_PATHS = (b"/health", b"/health_generate", b"/ready")
_MOST_HELD = 256  # further clients wait in the kernel's backlog, and take no descriptor
_BODY = b'{"error":{"message":"The server is starting.","type":"server_error","param":null,"code":503}}'
_HEAD = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
    b"connection: close\r\n\r\n" % len(_BODY)
)


class Doorman:
    """Answers health probes with 503. Other clients wait, unread, and are served once the model is ready.

    It is a sleeping thread and no web server, whose imports would delay the worker's configuration.
    """

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._held: list[socket.socket] = []
        self._dismissed, self._dismiss = os.pipe()
        listener.setblocking(False)
        self._thread = threading.Thread(target=self._mind_port, name="doorman", daemon=True)
        self._thread.start()

    def hand_over(self) -> list[socket.socket]:
        """Stops, and gives up the connections that wait."""
        if self._thread.is_alive():
            os.close(self._dismiss)
            self._thread.join()
            os.close(self._dismissed)
        held, self._held = self._held, []
        return held

    def close(self) -> None:
        for connection in self.hand_over():
            connection.close()

    def _mind_port(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._dismissed, selectors.EVENT_READ)
            selector.register(self._listener, selectors.EVENT_READ)
            while True:
                for key, _ in selector.select():
                    if key.fd == self._dismissed:
                        return
                    if key.data is not None:
                        selector.unregister(key.data)
                        self._answer_if_probe(key.data)
                    elif not self._admit(selector):
                        selector.unregister(self._listener)

    def _admit(self, selector: selectors.BaseSelector) -> bool:
        """Returns whether there is room for another."""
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
