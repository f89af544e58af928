"""Lists in an answer whose items are made only as they are sent, so that it is never in memory whole."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import msgspec

from tokenloom._frontend.offload import Turn
from tokenloom._frontend.requests.budget import current_account

_Source = TypeVar("_Source")
_Item = TypeVar("_Item")

_EAGER_NUMBERS = 32 << 10  # of one answer or event; an ordinary one stays below this, with plain lists
_PIECE_NUMBERS = 4 << 10
_WRITE_BYTES = 64 << 10
_MARK = b"\0"  # which JSON always escapes


def lazily(sources: Sequence[_Source], make: Callable[[_Source], _Item], numbers: int) -> list[_Item]:
    """`make` of each source, in order. An item holds about so many `numbers`, or as much text.

    The result may only pose as a list: put it in an answer, or add it to another, and do not read it.
    """
    account = current_account()
    if account is not None and not account.builds_replies_whole and sources:
        account.answer_numbers += len(sources) * numbers
        if account.answer_numbers > _EAGER_NUMBERS:
            return cast(list[_Item], LongList([(sources, make, numbers)]))
    return [make(source) for source in sources]


def as_it_is(item: _Item) -> _Item:
    return item


_Part = tuple[Sequence[Any], Callable[[Any], object], int]


class LongList:
    """msgspec raises `TypeError` for an answer that holds one. `write_in_pieces` encodes it."""

    def __init__(self, parts: list[_Part]) -> None:
        self._parts = parts

    def __add__(self, later: "LongList | list[object]") -> "LongList":
        return LongList(
            self._parts + (later._parts if isinstance(later, LongList) else [(later, as_it_is, 1)])
        )

    def __radd__(self, earlier: list[object]) -> "LongList":
        return LongList([(earlier, as_it_is, 1), *self._parts])

    def batches(self) -> Iterator[list[object]]:
        batch: list[object] = []
        room = _PIECE_NUMBERS
        for sources, make, numbers in self._parts:
            count = max(_PIECE_NUMBERS // max(numbers, 1), 1)
            for start in range(0, len(sources), count):
                some = sources[start : start + count]
                batch += map(make, some)
                if (room := room - len(some) * numbers) <= _PIECE_NUMBERS // 2:
                    yield batch
                    batch, room = [], _PIECE_NUMBERS
        if batch:
            yield batch


async def write_in_pieces(
    write: Callable[[bytes], Awaitable[None]],
    value: object,
    frame: Callable[[Any], bytes] = msgspec.json.encode,
) -> None:
    """Writes what `frame` would make of a value that holds a `LongList`, and lets others run meanwhile."""
    before, after = frame(msgspec.Raw(_MARK)).split(_MARK)
    unwritten, turn = bytearray(before), Turn()
    for piece in _pieces(value, slice(None)):
        unwritten += piece
        if len(unwritten) >= _WRITE_BYTES:
            await write(bytes(unwritten))
            unwritten.clear()
        if turn.is_over:
            await turn.give_way()
    await write(bytes(unwritten + after))


def _pieces(value: object, part: slice) -> Iterator[bytes]:
    """Joined, they are that part of the value's JSON."""
    found: list[LongList] = []

    def mark(unknown: object) -> msgspec.Raw:
        if not isinstance(unknown, LongList):
            raise TypeError(f"JSON cannot hold a {type(unknown).__name__}")
        found.append(unknown)
        return msgspec.Raw(_MARK)

    first, *others = msgspec.json.encode(value, enc_hook=mark)[part].split(_MARK)
    yield first
    for items, after in zip(found, others, strict=True):
        yield b"["
        for index, batch in enumerate(items.batches()):
            yield b"," if index else b""
            yield from _pieces(batch, slice(1, -1))
        yield b"]" + after
