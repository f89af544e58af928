"""The followers' processes, as shard 0 sees them. The shards start and end together."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from tokenloom._protocol.errors import StartupError
from tokenloom._worker.tensor.channel import Channel, Start, frame


class Followers:
    """For the step's thread only. One that is silent for `seconds` when it should not be ends the worker."""

    def __init__(self, starts: Sequence[Start], seconds: float) -> None:
        self._seconds = seconds
        self._channels = [self._start(start) for start in starts]

    def tell(self, model: int, name: str, *arguments: object, wants_answer: bool = False) -> None:
        self._send([frame((model, name, arguments, wants_answer))] * len(self._channels))

    def tell_each(self, model: int, name: str, arguments: Sequence[Sequence[object]]) -> None:
        self._send([frame((model, name, own, False)) for own in arguments])

    def answers(self, extra_seconds: float = 0.0) -> list[Any]:
        answers = []
        for shard, channel in enumerate(self._channels, 1):
            channel.socket.settimeout(self._seconds + extra_seconds)
            try:
                answers.append(channel.receive())
            except OSError as error:
                _give_up(shard, error)
            channel.socket.settimeout(self._seconds)
        return answers

    def _send(self, frames: Sequence[bytes]) -> None:
        for shard, (channel, framed) in enumerate(zip(self._channels, frames, strict=True), 1):
            try:
                channel.send(framed)
            except OSError as error:
                _give_up(shard, error)

    def _start(self, start: Start) -> Channel:
        ours, theirs = socket.socketpair()
        ours.settimeout(self._seconds)
        with theirs:
            command = [sys.executable, "-P", "-m", "tokenloom._worker.tensor", str(theirs.fileno())]
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno(), start.descriptor]
                )
            except OSError as error:
                raise StartupError(f"Cannot start a process for --tp-size: {error.strerror}.") from None
        channel = Channel(ours)
        channel.send(frame(start))
        threading.Thread(
            target=_end_with, args=(start.shard, process), name="shard-watch", daemon=True
        ).start()
        return channel


def _end_with(shard: int, process: "subprocess.Popen[bytes]") -> NoReturn:
    """By the same signal, from which the serving process tells a crash from a kill."""
    code = process.wait()
    _log(f"Tensor-parallel shard {shard} ended with {f'signal {-code}' if code < 0 else f'status {code}'}.")
    if code < 0:
        os.kill(os.getpid(), -code)
    os._exit(1)


def _give_up(shard: int, error: OSError) -> NoReturn:
    if not isinstance(error, TimeoutError):
        threading.Event().wait(1)  # `_end_with` is about to learn the cause
    _log(f"Tensor-parallel shard {shard} does not answer.")
    os._exit(1)


def _log(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
