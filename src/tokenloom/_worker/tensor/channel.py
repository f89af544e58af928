"""Messages between shard 0 and one follower, over a socket pair."""

import os
import select
import socket
import time
from typing import Any

import msgspec
import numpy as np

from tokenloom._protocol.config import EngineConfig

_AWAKE_SECONDS = 0.002  # gaps between calls are shorter, so a busy follower never pays for a wake-up


class Start(msgspec.Struct):
    config: EngineConfig  # with the follower's own `threads`
    shard: int
    cpus: list[int] | None
    descriptor: int  # of the `Meeting`


class Load(msgspec.Struct):
    """Answered with the reason why it failed, or None."""

    folder: bytes
    overlays: list[bytes]
    page_count: int
    saves_packed_weights: bool
    fingerprint: str
    frees_windows: bool


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return msgspec.msgpack.Ext(0, _encode([value.dtype.str, value.shape, value.tobytes()]))


def _decode_array(code: int, data: memoryview) -> Any:
    dtype, shape, content = msgspec.msgpack.decode(data)
    return np.frombuffer(content, dtype).reshape(shape).copy()


_encode = msgspec.msgpack.Encoder(enc_hook=_encode_array).encode
_decode = msgspec.msgpack.Decoder(ext_hook=_decode_array).decode


def frame(message: object) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(8, "little") + body


class Channel:
    """Raises `OSError` if the other side is gone, or silent for the socket's timeout."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, framed: bytes) -> None:
        self.socket.sendall(framed)

    def receive(self) -> Any:
        awake_until = time.monotonic() + _AWAKE_SECONDS
        while not self._poll.poll(0) and time.monotonic() < awake_until:
            os.sched_yield()
        return _decode(self._read(int.from_bytes(self._read(8), "little")))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionResetError("The other shard has gone.")
            rest = rest[count:]
        return data
