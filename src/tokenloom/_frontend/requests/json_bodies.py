"""Decodes a large JSON body within the budget, and in pieces, since the decoder never lets go of the GIL."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import force_setattr

from tokenloom._frontend.gil import let_loop_pass, uninterruptible
from tokenloom._frontend.offload import INLINE_BYTES, offload
from tokenloom._frontend.requests import costs, limits
from tokenloom._frontend.requests.budget import Account
from tokenloom._protocol.errors import RequestError

_Body = TypeVar("_Body")

_FREE_BYTES = 4 << 10  # so an abort never waits for the budget
_PIECE_BYTES, _PIECE_NUMBERS = 256 << 10, 128 << 10
_MOST_PIECES = 1024  # the first item may be unlike the rest
_OPENER = re.compile(rb'\s*+(["\[{])')

_decode = msgspec.json.Decoder().decode
_convert = partial(msgspec.convert, str_keys=True)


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
    await account.add(size + len(data), "its body")
    return await offload(decode, returned=len(data))


def load_json(data: bytes) -> Any:
    """Gives and raises what `msgspec.json.decode` would."""
    if len(data) <= _PIECE_BYTES:
        return _decode(data)
    return _load(uninterruptible(msgspec.json.decode, data, type=Raw), limits.MAX_JSON_DEPTH)


def _load(raw: Raw, depth: int) -> Any:
    let_loop_pass()
    if len(raw) <= _PIECE_BYTES:
        return _decode(raw)
    if (opener := memoryview(raw)[0]) not in b"[{":
        return uninterruptible(_decode, raw)
    if not depth:
        raise RecursionError
    if opener == ord("{"):
        fields = uninterruptible(msgspec.json.decode, raw, type=dict[str, Raw])
        return {name: _load(value, depth - 1) for name, value in fields.items()}
    if (items := _short_items(memoryview(raw))) is not None:
        return items
    return [_load(item, depth - 1) for item in uninterruptible(msgspec.json.decode, raw, type=list[Raw])]


def _short_items(array: memoryview) -> list[Any] | None:
    """Cuts where an item like the first seems to begin. None if that was inside one, which cannot decode."""
    first = _OPENER.match(array, 1, _PIECE_BYTES)
    cut = re.compile(rb",\s*+" + re.escape(first[1]) if first else b",")
    items: list[Any] = []
    start, last = 1, len(array) - 1
    while start < last:
        let_loop_pass()
        found = cut.search(array, start + _PIECE_BYTES, start + 2 * _PIECE_BYTES)
        end = found.start() if found else last
        if end - start > 2 * _PIECE_BYTES:
            return None
        try:
            items += _decode(b"[%b]" % bytes(array[start:end]))
        except msgspec.DecodeError:
            return None
        start = end + 1
    return items


def typed(value: object, to: Any) -> Any:
    """Gives and raises what `msgspec.convert` would. That copies arrays, so long ones go in pieces."""
    with contextlib.suppress(msgspec.ValidationError):  # only the whole can say where the fault lies
        if type(value) is list and (step := _piece_length(value)):
            items = []
            for start in range(0, len(value), step):
                let_loop_pass()
                items += _convert(value[start : start + step], to)
            return items
        fields = value if type(value) is dict and hasattr(to, "__struct_fields__") else {}
        if long := {name: array for name, array in fields.items() if _piece_length(array)}:
            body = uninterruptible(_convert, fields | {name: array[:1] for name, array in long.items()}, to)
            for field in msgspec.structs.fields(to):
                if field.encode_name in long:
                    force_setattr(body, field.name, typed(long[field.encode_name], field.type))
            return body
    return uninterruptible(_convert, value, to)


def _piece_length(value: object) -> int:
    """0 unless it is a long array of numbers, or of arrays of them, as far as its first item shows."""
    item, numbers = value, 1
    while type(item) is list and item:
        item, numbers = item[0], numbers * len(item)
    if type(value) is not list or numbers <= _PIECE_NUMBERS or type(item) not in (int, float):
        return 0
    return max(len(value) * _PIECE_NUMBERS // numbers, len(value) // _MOST_PIECES, 1)
