"""The processes that stand for this engine's ranks in one trainer's group."""

import os
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from tokenloom._frontend.control.trainer.messages import Broadcast, Join
from tokenloom._protocol.errors import RequestError

# Trainers set these, as SGLang does, and the ranks of one group must agree on them.
_NCCL_DEFAULTS = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}


class Receivers:
    """Its methods block, so they run on a thread. Any failure closes it. `close` interrupts the others."""

    def __init__(self, join: Join, count: int) -> None:
        self.has_joined = False
        self.is_closed = False
        self.pending = 0  # broadcasts that have been announced and not taken
        self._join, self._count = join, count
        self._processes: list[subprocess.Popen[bytes]] = []
        self._sockets: list[socket.socket] = []
        self._in_use = threading.Lock()

    def join(self) -> None:
        for index in range(self._count):
            with self._using_sockets():
                self._start(replace(self._join, rank=self._join.rank + index, index=index))
        with self._using_sockets():
            self._await_answers()
        self.has_joined = True

    def receive(self, broadcasts: Sequence[Broadcast], sizes: Sequence[int]) -> Iterator[memoryview]:
        """Yields the bytes of each broadcast in turn."""
        with self._using_sockets():
            if self.pending:
                raise ConnectionError("an earlier update was left half read")
            self.pending = len(broadcasts)
            for connection in self._sockets:
                connection.sendall(msgspec.json.encode(broadcasts) + b"\n")
        for size in sizes:
            with self._using_sockets():
                self._await_answers()
                rest = data = memoryview(bytearray(size))
                while rest:
                    if not (count := self._sockets[0].recv_into(rest)):
                        raise ConnectionError("a receiver ended")
                    rest = rest[count:]
                self.pending -= 1
            yield data

    def close(self) -> None:
        self.is_closed = True
        for process in list(self._processes):
            process.kill()
        with self._in_use:
            for process in self._processes:
                process.kill()  # one may just have started
                process.communicate()
            for connection in self._sockets:
                connection.close()
            self._processes, self._sockets = [], []

    @contextmanager
    def _using_sockets(self) -> Iterator[None]:
        try:
            with self._in_use:
                if self.is_closed:
                    raise ConnectionError
                yield
        except OSError as error:
            group, was_closed = f"Group {self._join.group_name}", self.is_closed
            self.close()
            if was_closed:
                raise RequestError(f"{group} was destroyed meanwhile.", 409) from None
            if isinstance(error, TimeoutError):
                message = f"{group} is given up: the trainer was silent for {self._join.seconds:g} seconds."
                raise RequestError(message, 504) from None
            raise RequestError(f"{group} is given up: {str(error).rstrip('.')}.", 502) from None

    def _start(self, join: Join) -> None:
        ours, theirs = socket.socketpair()
        self._sockets.append(ours)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenloom._frontend.control.trainer", str(theirs.fileno())],
                env=_NCCL_DEFAULTS
                | os.environ
                | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._processes.append(process)
        ours.settimeout(join.seconds)
        ours.sendall(msgspec.json.encode(join) + b"\n")

    def _await_answers(self) -> None:
        """Raises as soon as one receiver fails, since the others would wait for it."""
        with selectors.DefaultSelector() as selector:
            for connection in self._sockets:
                selector.register(connection, selectors.EVENT_READ, connection)
            while selector.get_map():
                if not (ready := selector.select(self._join.seconds)):
                    raise TimeoutError
                for key, _ in ready:
                    selector.unregister(key.data)
                    if (first := key.data.recv(1)) != b"\n":
                        problem = (first + key.data.recv(4096)).decode(errors="replace").strip()
                        raise ConnectionError(
                            problem or "a receiver ended, as when a tensor has another size"
                        )
