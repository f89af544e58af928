"""The frontend's end of its socket to a worker."""

import asyncio
from collections.abc import Callable, Iterable

import msgspec
import zmq

from tokenloom._cluster.process import WorkerProcess
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Failed, FromWorker, Loading, Ready, ToWorker

# Plain integers: arithmetic on zmq's enums takes microseconds, and these are used in every step.
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
_NO_WAIT = int(zmq.DONTWAIT)
_LAST_WORDS_MILLISECONDS = 100  # a dead worker's last message may still be in ZMQ's own thread


class Link:
    def __init__(self, process: WorkerProcess) -> None:
        self._process = process
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.RCVHWM, 0)
        self._socket.bind(process.address)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode: Callable[[bytes], FromWorker] = msgspec.msgpack.Decoder(FromWorker).decode
        self._loop: asyncio.AbstractEventLoop | None = None

    def wait_until_ready(self, on_progress: Callable[[Loading], None] | None) -> Ready:
        """Blocks. Raises `StartupError` if the worker fails or dies."""
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._process.exit_fd, zmq.POLLIN)
        while True:
            poller.poll()
            if not self._socket.poll(_LAST_WORDS_MILLISECONDS):
                raise StartupError(self._process.describe_exit())
            message = self._decode(self._socket.recv())
            self._process.remove_address()
            if isinstance(message, Ready):
                return message
            if isinstance(message, Failed):
                raise StartupError(message.message)
            if isinstance(message, Loading) and on_progress:
                on_progress(message)

    def listen(self, on_message: Callable[[FromWorker], None]) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._loop.add_reader(self._process.exit_fd, self._on_exit)
        self._loop.call_soon(self._receive)

    def send(self, messages: Iterable[ToWorker]) -> None:
        if self._loop is None:
            return
        try:
            for message in messages:
                self._socket.send(self._encode(message), _NO_WAIT)
        except zmq.Again:
            return  # the queue has no limit, so the worker is gone, and `_on_exit` says so
        # ZMQ signals its descriptor once for each change, and a send can swallow that signal.
        if self._has_message():
            self._loop.call_soon(self._receive)

    def close(self) -> None:
        """Call it on the loop's thread, if `listen` was called."""
        self._stop_listening()
        self._context.destroy(linger=0)

    def _has_message(self) -> bool:
        events: int = self._socket.get(_EVENTS)  # type: ignore[assignment]
        return bool(events & _READABLE)

    def _receive(self) -> None:
        while self._loop is not None and self._has_message():
            self._on_message(self._decode(self._socket.recv()))

    def _on_exit(self) -> None:
        while self._socket.poll(_LAST_WORDS_MILLISECONDS):
            self._receive()
        self._stop_listening()
        self._on_message(Failed(self._process.describe_exit()))

    def _stop_listening(self) -> None:
        loop, self._loop = self._loop, None
        if loop is not None and not loop.is_closed():
            loop.remove_reader(self._socket.fileno())
            loop.remove_reader(self._process.exit_fd)
