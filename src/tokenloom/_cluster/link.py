"""The frontend's end of its socket to one worker."""

import asyncio
from collections.abc import Callable

import msgspec
import zmq

from tokenloom._cluster.worker import Death, Worker
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.repeats import Repeats
from tokenloom._protocol.worker import Failed, FromWorker, ToWorker

# These are plain integers because every step uses them, and arithmetic on zmq's enums takes microseconds.
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
_NO_WAIT = int(zmq.DONTWAIT)
_LAST_MESSAGE_SECONDS = 0.1  # a dead worker's last message may still be in ZMQ's own thread

encode: Callable[[ToWorker], bytes] = msgspec.msgpack.Encoder().encode


class Link:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.repeats = Repeats()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.RCVHWM, 0)
        self._disconnects = worker.attach(self._socket)
        self._decode: Callable[[bytes], FromWorker] = msgspec.msgpack.Decoder(FromWorker).decode
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def sources(self) -> list[zmq.Socket[bytes] | int]:
        """One of these is readable when `take` will return or raise at once."""
        return [
            self._socket,
            self.worker.exit_fd,
            *([] if self._disconnects is None else [self._disconnects]),
        ]

    def take(self) -> FromWorker:
        """Reads a message before there is an event loop. Raises `StartupError` if the worker has ended."""
        if not self._socket.poll(int(_LAST_MESSAGE_SECONDS * 1000)):
            raise StartupError(self.worker.death().cause)
        message = self._decode(self._socket.recv())
        self.worker.remove_address()
        if isinstance(message, Failed):
            raise StartupError(message.message)
        return message

    def listen(self, on_message: Callable[[FromWorker], None], on_death: Callable[[Death], None]) -> None:
        """The link is closed before `on_death` is called. A later call changes the listeners."""
        self._on_message, self._on_death = on_message, on_death
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._socket.fileno(), self.receive)
            self._loop.add_reader(self.worker.exit_fd, self._on_exit)
            self._loop.call_soon(self.receive)
            if self._disconnects is not None:
                self._loop.add_reader(self._disconnects.fileno(), self._check_disconnect)
                self._loop.call_soon(self._check_disconnect)

    def send(self, frame: bytes) -> None:
        if self._loop is None:
            return
        try:
            self._socket.send(frame, _NO_WAIT)
        except zmq.Again:
            return  # the queue has no limit, so the worker is gone, and `on_death` says so
        # ZMQ signals its descriptor once for each change, and a send can swallow that signal.
        if self._has_message():
            self._loop.call_soon(self.receive)

    def receive(self) -> None:
        """Delivers the messages that have come."""
        while self._loop is not None and self._has_message():
            message = self._decode(self._socket.recv())
            if isinstance(message, Failed):
                self._end(Death(message.message, "refusal"))
            else:
                self._on_message(message)

    def close(self) -> None:
        """Call it on the loop's thread, if `listen` was called."""
        loop, self._loop = self._loop, None
        if loop is not None and not loop.is_closed():
            for source in self.sources:
                loop.remove_reader(source if isinstance(source, int) else source.fileno())
        self._context.destroy(linger=0)

    def _has_message(self) -> bool:
        events: int = self._socket.get(_EVENTS)  # type: ignore[assignment]
        return bool(events & _READABLE)

    def _check_disconnect(self) -> None:
        if self._loop is not None and self._disconnects is not None and self._disconnects.poll(0):
            self._end(self.worker.death())

    def _on_exit(self) -> None:
        assert self._loop is not None
        self._loop.remove_reader(self.worker.exit_fd)
        death = self.worker.death()
        self._loop.call_later(
            0 if death.kind == "outside" else _LAST_MESSAGE_SECONDS, self._receive_and_end, death
        )

    def _receive_and_end(self, death: Death) -> None:
        self.receive()
        self._end(death)

    def _end(self, death: Death) -> None:
        if self._loop is not None:
            self.close()
            self._on_death(death)
