"""Frames over a blocking socket, for one thread. A failure is an `OSError` or a `FrameError`."""

import contextlib
import os
import socket
from time import monotonic

from tokenloom._worker.pages.split import frames
from tokenloom._worker.pages.split.frames import FrameError, Greeting, Message


class Channel:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self.timeout = timeout  # for a whole frame, however slowly it trickles
        self._socket = connection
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._send_key = self._receive_key = frames.GREETING_KEY
        self._sent = self._received = 0

    def greet_client(self, secret: str | None, replicas: int) -> None:
        ours = Greeting(os.urandom(frames.NONCE_BYTES), replicas)
        self.send(ours)
        self._send_key, self._receive_key = frames.session_keys(secret, ours, self._greeting())

    def greet_server(self, secret: str | None) -> int:
        """Returns how many replicas the server has."""
        theirs, ours = self._greeting(), Greeting(os.urandom(frames.NONCE_BYTES))
        self.send(ours)
        self._receive_key, self._send_key = frames.session_keys(secret, theirs, ours)
        return theirs.replicas

    def send(self, item: Message | bytes) -> None:
        self._socket.settimeout(self.timeout)
        self._socket.sendall(frames.encode(self._send_key, self._sent, item))
        self._sent += 1

    def receive(self, page_bytes: int | None = None) -> Message | memoryview:
        deadline = monotonic() + self.timeout
        header = bytes(self._read(frames.HEADER_BYTES, deadline))
        body = self._read(frames.body_length(header, page_bytes), deadline)
        self._received += 1
        return frames.parse(self._receive_key, self._received - 1, header, body, page_bytes)

    def interrupt(self) -> None:
        """From any thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _greeting(self) -> Greeting:
        greeting = self.receive()
        if not isinstance(greeting, Greeting):
            raise FrameError("it did not begin with a greeting")
        return greeting

    def _read(self, count: int, deadline: float) -> memoryview:
        rest = whole = memoryview(bytearray(count))
        while rest:
            self._socket.settimeout(max(deadline - monotonic(), 1e-3))
            received = self._socket.recv_into(rest)
            if not received:
                raise FrameError("it closed the connection, as it does if it ends or cluster_secret differs")
            rest = rest[received:]
        return whole
