"""Receives a request's body piece by piece, decompressed and within a limit."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from tokenloom._protocol.errors import RequestError

Receive = Callable[[], Awaitable[dict[str, Any]]]

_DECODED = (b"gzip", b"x-gzip", b"deflate")
_REFUSED = (b"br", b"zstd", b"compress")  # any other word is no compression: some clients write "utf-8"
_GZIP_OR_ZLIB = zlib.MAX_WBITS + 32
_INPUT_BYTES = 16 << 10  # zlib copies what it has not read, after each call
_OUTPUT_BYTES = 256 << 10  # about a millisecond of work


class ClientLeft(Exception):
    pass


async def body_pieces(receive: Receive, headers: Mapping[bytes, bytes], limit: int) -> AsyncIterator[bytes]:
    """The limit holds both for what is sent and for what that decompresses to."""
    if int(headers.get(b"content-length", 0)) > limit:
        raise _too_large(limit)
    pieces = _received(receive, limit)
    if encodings := headers.get(b"content-encoding"):
        names = [name.strip() for name in encodings.lower().split(b",")]
        compressions = [name for name in names if name in _DECODED + _REFUSED]
        if len(compressions) > 1 or set(compressions) & set(_REFUSED):
            shown = encodings.decode("latin-1")
            raise RequestError(f"Content-Encoding {shown!r} is not supported: use gzip or deflate.", 415)
        if compressions:
            pieces = _inflated(pieces, limit, compressions[0].decode())
    async for piece in pieces:
        yield piece


async def _received(receive: Receive, limit: int) -> AsyncIterator[bytes]:
    size, has_more = 0, True
    while has_more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientLeft
        size, has_more = size + len(message["body"]), message["more_body"]
        if size > limit:
            raise _too_large(limit)
        yield message["body"]


async def _inflated(pieces: AsyncIterator[bytes], limit: int, encoding: str) -> AsyncIterator[bytes]:
    inflater, size = None, 0
    async for piece in pieces:
        for start in range(0, len(piece), _INPUT_BYTES):
            rest, may_hold_more = piece[start : start + _INPUT_BYTES], False
            while rest or may_hold_more:
                if inflater is None or inflater.eof:  # gzip files may be joined
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                try:
                    output = inflater.decompress(rest, _OUTPUT_BYTES)
                except zlib.error as error:
                    reason = str(error).rpartition(": ")[2]
                    raise RequestError(f"The request body is not valid {encoding}: {reason}.") from None
                rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                may_hold_more = len(output) == _OUTPUT_BYTES and not inflater.eof
                if (size := size + len(output)) > limit:
                    raise _too_large(limit)
                if output:
                    yield output
                await asyncio.sleep(0)
    if inflater is not None and not inflater.eof:
        raise RequestError(f"The request body is not valid {encoding}: it is cut short.")


def _too_large(limit: int) -> RequestError:
    return RequestError(f"The request body is larger than {limit >> 20} MiB.", 413)
