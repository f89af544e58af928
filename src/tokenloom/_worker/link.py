"""The worker's end of its socket to the frontend."""

import os

import msgspec
import zmq

from tokenloom._protocol.worker import FromWorker

_LINGER_MILLISECONDS = 2000
# Plain integers: arithmetic on zmq's enums takes microseconds, and these are used in every step.
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)


class Link:
    """Only `wake` may be called from another thread."""

    def __init__(self, address: str) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.RCVHWM, 0)
        self._socket.setsockopt(zmq.RECONNECT_IVL, 5)  # the frontend may bind a moment after we start
        self._socket.connect(address)
        self._encode = msgspec.msgpack.Encoder().encode
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._wake_reader, zmq.POLLIN)

    def send(self, message: FromWorker) -> None:
        self._socket.send(self._encode(message))

    def receive(self) -> bytes | None:
        """The next message, if one has come."""
        events: int = self._socket.get(_EVENTS)  # type: ignore[assignment]
        return self._socket.recv() if events & _READABLE else None

    def wait(self) -> None:
        """Sleep until a message comes or `wake` is called."""
        if self._wake_reader in dict(self._poller.poll()):
            os.read(self._wake_reader, 1 << 16)

    def wake(self) -> None:
        try:
            os.write(self._wake_writer, b"\0")
        except BlockingIOError:
            return  # the pipe is full of earlier calls, which will do

    def close(self) -> None:
        """Deliver what has been sent, unless the frontend does not take it soon."""
        self._context.destroy(linger=_LINGER_MILLISECONDS)
