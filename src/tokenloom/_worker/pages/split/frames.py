"""The wire format between a prefill and a decode worker, as pure functions.

A frame is a header, a payload, and an HMAC-SHA256 of its number on the connection, its header and its
payload. Without a secret anybody can compute the key, and the HMAC is only a checksum.
"""

import hmac
import struct
from typing import Annotated, Literal

import msgspec

VERSION = 1
_MAGIC = b"TLKV"
_HEADER = struct.Struct("<4sHHI")  # magic, version, kind, the payload's length
HEADER_BYTES = _HEADER.size
TAG_BYTES = 32
MAX_MESSAGE_BYTES = 8192
NONCE_BYTES = 32
GREETING_KEY = b"tokenloom greeting"
_MESSAGE, _PAGE = 1, 2

_Count = Annotated[int, msgspec.Meta(ge=0)]
Shortfall = Literal["absent", "aborted", "expired", "other_model", "other_prompt"]


class FrameError(Exception):
    """The connection is of no more use."""


class _Message(msgspec.Struct, tag=True, frozen=True, forbid_unknown_fields=True):
    pass


class Greeting(_Message, frozen=True):
    """Each side's first frame. The prefill worker speaks first, so nothing is sent to a stranger's port."""

    nonce: Annotated[bytes, msgspec.Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]
    replicas: Annotated[int, msgspec.Meta(gt=0, le=65535)] = msgspec.field(default=1, name="ranks")


class Want(_Message, frozen=True):
    """Answered with pages from `first_page` on, at most up to `end_page`, and then an `End`.

    If the model has a state and a page was wanted, the state after the last comes as one more page.
    """

    room: int
    identity: bytes  # of the weights, precision and numerics
    digest: bytes  # of the salt and the prompt up to `end_page`
    first_page: _Count
    end_page: _Count


class Cancel(_Message, frozen=True):
    """The room's decode half has ended without its pages."""

    room: int


class End(_Message, frozen=True):
    shortfall: Shortfall | None = None
    refusal: str | None = None  # the request is to fail
    status: Annotated[int, msgspec.Meta(ge=400, le=599)] = 400


Message = Greeting | Want | Cancel | End
_decode = msgspec.msgpack.Decoder(Message).decode


def session_keys(secret: str | None, server: Greeting, client: Greeting) -> tuple[bytes, bytes]:
    """For what the server sends and what the client does. Each nonce challenges the other side."""
    shared = (secret or "").encode(errors="surrogatepass")
    greetings = msgspec.msgpack.encode([server, client])
    return (
        hmac.digest(shared, b"tokenloom pages from prefill" + greetings, "sha256"),
        hmac.digest(shared, b"tokenloom pages from decode" + greetings, "sha256"),
    )


def encode(key: bytes, number: int, item: Message | bytes) -> bytes:
    kind, payload = (_PAGE, item) if isinstance(item, bytes) else (_MESSAGE, msgspec.msgpack.encode(item))
    header = _HEADER.pack(_MAGIC, VERSION, kind, len(payload))
    return b"".join((header, payload, _tag(key, number, header, payload)))


def body_length(header: bytes, page_bytes: int | None) -> int:
    """How many bytes follow a header. `page_bytes` is None where no page may come."""
    if len(header) != HEADER_BYTES or header[:4] != _MAGIC:
        raise FrameError("it does not speak this protocol")
    _, version, kind, length = _HEADER.unpack(header)
    if version != VERSION:
        raise FrameError(f"it speaks version {version} of the protocol, not {VERSION}")
    if not (length == page_bytes if kind == _PAGE else kind == _MESSAGE and length <= MAX_MESSAGE_BYTES):
        raise FrameError("a frame has the wrong kind or size")
    return int(length) + TAG_BYTES


def parse(
    key: bytes, number: int, header: bytes, body: memoryview, page_bytes: int | None
) -> Message | memoryview:
    """A message or a page. Whatever the bytes, it raises nothing but `FrameError`."""
    if len(body) != body_length(header, page_bytes):
        raise FrameError("a frame is cut short")
    payload = body[:-TAG_BYTES]
    if not hmac.compare_digest(_tag(key, number, header, payload), body[-TAG_BYTES:]):
        raise FrameError("a frame is damaged, or cluster_secret differs")
    if _HEADER.unpack(header)[2] == _PAGE:
        return payload
    try:
        message: Message = _decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise FrameError("a message is not valid") from None
    return message


def _tag(key: bytes, number: int, header: bytes, payload: bytes | memoryview) -> bytes:
    mac = hmac.new(key, number.to_bytes(8, "little") + header, "sha256")
    mac.update(payload)
    return mac.digest()
