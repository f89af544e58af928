"""The stream that a caller reads."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import msgspec

from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta

_T = TypeVar("_T")


class Generation:
    """The deltas of all of a call's choices, interleaved, for one reader. Call `close` when done with it."""

    def __init__(self, choice_count: int, abandon: Callable[[], None]) -> None:
        self.choice_count = choice_count
        self._unfinished = choice_count
        self._abandon = abandon
        self._deltas: deque[Delta] = deque()
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._wake_for_each = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while not self._deltas:
            if not self._unfinished:
                raise StopAsyncIteration
            self._reader = self._loop.create_future()
            await self._reader
        return self._deltas.popleft()

    async def results(self) -> list[Delta]:
        """Each choice's deltas joined, by index, instead of iterating. Wakes once, and always closes.

        Raises `RequestError` as soon as one choice fails.
        """
        self._wake_for_each = False
        by_choice: list[list[Delta]] = [[] for _ in range(self.choice_count)]
        try:
            async for delta in self:
                raise_if_failed(delta)
                by_choice[delta.index].append(delta)
        finally:
            self.close()
        return [join_deltas(deltas) for deltas in by_choice]

    def close(self) -> None:
        """Aborts whatever still runs. Safe to repeat."""
        if self._unfinished:
            self._abandon()

    def deliver(self, delta: Delta) -> None:
        """For the frontend."""
        self._deltas.append(delta)
        if delta.finish is not None:
            self._unfinished -= 1
            self._wake_for_each |= delta.finish.status is not None
        reader = self._reader
        if reader is not None and (self._wake_for_each or not self._unfinished):
            self._reader = None
            if not reader.cancelled():
                reader.set_result(None)


def raise_if_failed(delta: Delta) -> None:
    """An abort that the caller asked for is no failure: it has no status."""
    if delta.finish is not None and delta.finish.status is not None:
        raise RequestError(delta.finish.message or "The request was aborted.", delta.finish.status)


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """One choice's deltas, in order, as one."""
    return msgspec.structs.replace(
        deltas[-1],
        text="".join([delta.text for delta in deltas]),
        tokens=[token for delta in deltas for token in delta.tokens],
        logprobs=_chain([delta.logprobs for delta in deltas]),
        prompt_logprobs=_chain([delta.prompt_logprobs for delta in deltas]),
        hidden_states=_chain([delta.hidden_states for delta in deltas]),
    )


def _chain(parts: list[list[_T] | None]) -> list[_T] | None:
    present = [part for part in parts if part is not None]
    return [item for part in present for item in part] if present else None
