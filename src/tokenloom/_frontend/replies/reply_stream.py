"""The stream that a caller reads."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeVar

import msgspec

from tokenloom._frontend.offload import Turn
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta
from tokenloom._protocol.worker import Finish

_T = TypeVar("_T")

_SPARE_DELTAS = 8  # a reader that is only a few steps behind still gets each delta
_UNMERGED_RESULTS = 64


class ReplyStream:
    """The deltas of all of a call's replies, interleaved, for one reader. Call `close` when done with it.

    Deltas that pile up are merged, and a reader that takes none for `reader_timeout` seconds is aborted.
    """

    def __init__(self, reply_count: int, abandon: Callable[[], None], reader_timeout: float = 300) -> None:
        self.reply_count = reply_count
        self._unfinished = reply_count
        self._abandon = abandon
        self._deltas: deque[Delta] = deque()
        self._most_deltas = 2 * reply_count + _SPARE_DELTAS
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._wake_for_each = True
        self._reader_timeout = reader_timeout
        self._unread_since = 0.0
        self._reader_check: asyncio.TimerHandle | None = None
        self._reader_gave_up = False
        self._turn = Turn()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while not self._deltas:
            if not self._unfinished:
                raise StopAsyncIteration
            self._reader = self._loop.create_future()
            await self._reader
        if len(self._deltas) > 1:
            self._unread_since = self._loop.time()
            if self._turn.is_over:  # a reader with a backlog would never wait
                await self._turn.give_way()
        return self._deltas.popleft()

    async def results(self) -> list[Delta]:
        """Each reply's deltas joined, by index, instead of iterating. Wakes once, and always closes.

        Raises `RequestError` as soon as one reply fails.
        """
        self._wake_for_each = False
        by_reply: list[list[Delta]] = [[] for _ in range(self.reply_count)]
        try:
            async for delta in self:
                raise_if_failed(delta)
                by_reply[delta.index].append(delta)
        finally:
            self.close()
        return [join_deltas(deltas) for deltas in by_reply]

    def close(self) -> None:
        """Aborts whatever still runs. Safe to repeat."""
        if self._unfinished:
            self._abandon()

    def deliver(self, delta: Delta) -> None:
        """For the frontend, which gives up the delta and its lists: merging changes them."""
        self._deltas.append(delta)
        if delta.finish is not None:
            self._unfinished -= 1
            if self._reader_gave_up:
                delta.finish = Finish("abort", message=unread_message(self._reader_timeout), status=408)
            self._wake_for_each |= delta.finish.status is not None
            if not self._unfinished and self._reader_check is not None:
                self._reader_check.cancel()
        reader = self._reader
        if reader is None:
            self._check_backlog()
        elif self._wake_for_each or not self._unfinished:
            self._reader = None
            self._unread_since = self._loop.time()
            if not reader.cancelled():
                reader.set_result(None)
        elif len(self._deltas) > self._most_deltas + _UNMERGED_RESULTS:
            self._deltas = _merged(self._deltas)

    def _check_backlog(self) -> None:
        if len(self._deltas) == 1:
            self._unread_since = self._loop.time()
        elif len(self._deltas) > self._most_deltas:
            self._deltas = _merged(self._deltas)
        if self._reader_check is None and self._unfinished:
            self._reader_check = self._loop.call_later(self._reader_timeout, self._check_reader)

    def _check_reader(self) -> None:
        remaining = self._unread_since + self._reader_timeout - self._loop.time()
        if not self._deltas:
            self._reader_check = None
        elif remaining > 0:
            self._reader_check = self._loop.call_later(remaining, self._check_reader)
        else:
            self._reader_gave_up = True
            self.close()


def unread_message(seconds: float) -> str:
    return f"The reply was aborted because nobody read it for {seconds:g} seconds."


def raise_if_failed(delta: Delta) -> None:
    """An abort that the caller asked for is no failure: it has no status."""
    if delta.finish is not None and delta.finish.status is not None:
        raise RequestError(delta.finish.message or "The request was aborted.", delta.finish.status)


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """One reply's deltas, in order, as one."""
    return msgspec.structs.replace(
        deltas[-1],
        text="".join([delta.text for delta in deltas]),
        tokens=_chain([delta.tokens for delta in deltas]),
        logprobs=_chain([delta.logprobs for delta in deltas]),
        prompt_logprobs=_chain([delta.prompt_logprobs for delta in deltas]),
        hidden_states=_chain([delta.hidden_states for delta in deltas]),
    )


def _chain(parts: list[list[_T] | None]) -> list[_T] | None:
    joined = None
    for part in parts:
        if part is not None:
            joined = _extend(joined or [], part)
    return joined


def _merged(deltas: Iterable[Delta]) -> deque[Delta]:
    """A delta for each reply, then the failures, which would hide what came before them.

    Lists grow in place, so that merging costs only what is new.
    """
    by_reply: dict[int, Delta] = {}
    failures: list[Delta] = []
    for delta in deltas:
        if delta.finish is not None and delta.finish.status is not None:
            failures.append(delta)
            continue
        if earlier := by_reply.get(delta.index):
            delta.text = earlier.text + delta.text
            delta.tokens = _extend(earlier.tokens, delta.tokens) or []
            delta.logprobs = _extend(earlier.logprobs, delta.logprobs)
            delta.hidden_states = _extend(earlier.hidden_states, delta.hidden_states)
            if earlier.prompt_logprobs is not None:
                delta.prompt_logprobs = earlier.prompt_logprobs
        by_reply[delta.index] = delta
    return deque([*by_reply.values(), *failures])


def _extend(earlier: list[_T] | None, later: list[_T] | None) -> list[_T] | None:
    if earlier is None:
        return later
    earlier += later or ()
    return earlier
