"""Keeps each caller's latest responses in memory, for `previous_response_id` and `item_reference`."""

from typing import NamedTuple

import msgspec

from tokenloom._api.chats import Json
from tokenloom._api.openai.responses.items import Item
from tokenloom._frontend.callers import Caller, current_caller
from tokenloom._protocol.errors import RequestError

MAX_RESPONSES = 1024
MAX_BYTES = 64 << 20
_OVERHEAD_BYTES = 256  # of the objects around an item


class Kept(NamedTuple):
    """An item as JSON, whose size is known. The responses of one conversation share it."""

    id: str | None
    data: bytes

    @classmethod
    def of(cls, item: Item) -> "Kept":
        return cls(item.id, msgspec.json.encode(item))

    @property
    def size(self) -> int:
        return len(self.data) + len(self.id or "") + _OVERHEAD_BYTES

    def item(self) -> Item:
        return msgspec.json.decode(self.data, type=Item)


class _Stored(NamedTuple):
    response: bytes
    history: list[Kept]  # its input and output, so that it outlives the responses before it
    size: int


class Store:
    """The oldest response leaves first. Any thread may read, and only the event loop writes."""

    def __init__(self) -> None:
        self._responses: dict[str, _Stored] = {}
        self._items: dict[str, tuple[str, Kept]] = {}  # by id, with the latest response that holds it
        self._size = 0

    def add(self, response: Json, history: list[Kept]) -> None:
        data = msgspec.json.encode(response)
        stored = _Stored(data, history, len(data) + sum(item.size for item in history))
        if stored.size > MAX_BYTES:
            return
        self._responses[response["id"]] = stored
        self._size += stored.size
        self._items.update((item.id, (response["id"], item)) for item in history if item.id)
        while self._size > MAX_BYTES or len(self._responses) > MAX_RESPONSES:
            self._drop(next(iter(self._responses)))

    def remove(self, id: str) -> None:
        self._find(id, "response_id")
        self._drop(id)
        # Earlier responses may still hold its items.
        self._items = {
            item.id: (holder, item)
            for holder, stored in self._responses.items()
            for item in stored.history
            if item.id
        }

    def _drop(self, id: str) -> None:
        stored = self._responses.pop(id)
        self._size -= stored.size
        for item in stored.history:
            if item.id in self._items and self._items[item.id][0] == id:
                del self._items[item.id]

    def response(self, id: str) -> Json:
        return msgspec.json.decode(self._find(id, "response_id").response, type=Json)

    def history(self, previous_id: str | None, items: list[Item]) -> list[Kept]:
        """The whole conversation, with each reference replaced by its item."""
        history = [] if previous_id is None else list(self._find(previous_id, "previous_response_id").history)
        size = sum(item.size for item in history)
        for item in items:
            history.append(self._item(item.id or "") if item.kind == "item_reference" else Kept.of(item))
            size += history[-1].size
            if size > MAX_BYTES:
                message = f"The input and what it refers to take more than {MAX_BYTES >> 20} MiB."
                raise RequestError(message, param="input")
        return history

    def _find(self, id: str, param: str) -> _Stored:
        if (stored := self._responses.get(id)) is None:
            raise _not_kept("response", id, param)
        return stored

    def _item(self, id: str) -> Kept:
        if (found := self._items.get(id)) is None:
            raise _not_kept("item", id, "input")
        return found[1]


def _not_kept(kind: str, id: str, param: str) -> RequestError:
    message = f"The {kind} {id!r} was not found: only this key's latest responses are kept, until a restart."
    return RequestError(message, 404, param)


_stores: dict[Caller, Store] = {}  # not a model's, since models come and go


def own_store() -> Store:
    return _stores.setdefault(current_caller(), Store())
