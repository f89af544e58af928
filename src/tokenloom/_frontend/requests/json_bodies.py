"""Decodes a large JSON body within the budget, and in pieces, since the decoder never lets go of the GIL."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from tokenloom._frontend.offload import INLINE_BYTES, offload, offload_within
from tokenloom._frontend.requests import costs, limits
from tokenloom._frontend.requests.budget import Account
from tokenloom._protocol.errors import RequestError

_Body = TypeVar("_Body")

_FREE_BYTES = 4 << 10  # so an abort never waits for the budget
_PIECE_BYTES = 256 << 10

_decode = msgspec.json.Decoder().decode


async def decode_within_budget(account: Account, data: bytes, decode: Callable[[], _Body]) -> _Body:
    """What `decode` makes of `data` counts until the call ends."""
    if len(data) <= INLINE_BYTES:
        if len(data) > _FREE_BYTES:
            await account.add(costs.SMALL_BODY_FACTOR * len(data), "its body")
        return decode()
    counts = await offload(lambda: limits.count_json(data))
    if counts.commas >= limits.MAX_JSON_VALUES:
        raise RequestError(f"The request body has more than {limits.MAX_JSON_VALUES} values.")
    size = costs.decoded_body(data, counts) if counts.items <= limits.MAX_JSON_ITEMS else 0
    await account.add(size, "its body")
    return await offload_within(account, len(data), "its body", decode)


def load_json(data: bytes) -> Any:
    """Gives and raises what `msgspec.json.decode` would."""
    if len(data) <= _PIECE_BYTES:
        return _decode(data)
    return _load(msgspec.json.decode(data, type=Raw), limits.MAX_JSON_DEPTH)


def _load(raw: Raw, depth: int) -> Any:
    if len(raw) <= _PIECE_BYTES or (opener := memoryview(raw)[0]) not in b"[{":
        return _decode(raw)
    if not depth:
        raise RecursionError
    if opener == ord("{"):
        fields = msgspec.json.decode(raw, type=dict[str, Raw])
        return {name: _load(value, depth - 1) for name, value in fields.items()}
    if (numbers := _flat_array(bytes(raw))) is not None:
        return numbers
    return [_load(item, depth - 1) for item in msgspec.json.decode(raw, type=list[Raw])]


def _flat_array(text: bytes) -> list[Any] | None:
    """None unless every comma lies between two of the array's own items."""
    if any(text.find(mark, 1) >= 0 for mark in b'"[{'):
        return None
    items: list[Any] = []
    start, last = 1, len(text) - 1
    while start < last:
        end = text.find(b",", start + _PIECE_BYTES) % len(text)  # with no comma left, the last byte
        items += _decode(b"[%b]" % text[start:end])
        start = end + 1
    return items
