"""Keeps work on a large input off the event loop, where every stream would wait for it."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Executor
from time import monotonic
from typing import TypeVar

import msgspec

from tokenloom._frontend.requests.budget import Account, current_account

INLINE_BYTES = 32 << 10  # a few milliseconds of parsing or rendering, which is not worth a thread
_COSTLY_BYTES = 4 << 20
_TURN_SECONDS = 0.005

_Result = TypeVar("_Result")


async def offload_if_large(subject: object, work: Callable[[], _Result]) -> _Result:
    """`subject` is what `work` reads: bytes, or a request's typed form."""
    return await offload(work) if _is_costly() or _is_large(subject) else work()


async def offload_if_costly(work: Callable[[], _Result]) -> _Result:
    """For work that grows with the memory that the call in hand has been given."""
    return await offload(work) if _is_costly() else work()


async def offload(work: Callable[[], _Result]) -> _Result:
    """Runs it on a thread. What the call in hand holds counts until that ends."""
    account = current_account()
    return await (asyncio.to_thread(work) if account is None else offload_within(account, 0, "", work))


async def offload_within(
    account: Account, size: int, what: str, work: Callable[[], _Result], threads: Executor | None = None
) -> _Result:
    """`work` needs `size` bytes. A thread cannot be stopped, so they count until it ends, whoever waits."""

    def settle(done: asyncio.Future[_Result]) -> None:
        if not done.cancelled():
            done.exception()  # nobody else may ask for it
        account.give_back(size)
        account.close()

    await account.add(size, what)
    account.users += 1
    running = asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, work)
    running.add_done_callback(settle)
    try:
        return await asyncio.shield(running)
    finally:
        del running  # or an error would be in a cycle with its traceback, and keep the call's memory


class Turn:
    """Lets a long loop on the event loop give way: `if turn.is_over: await turn.give_way()`."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._end = monotonic() + _TURN_SECONDS

    @property
    def is_over(self) -> bool:
        return monotonic() > self._end

    async def give_way(self) -> None:
        await asyncio.sleep(0)
        self.begin()


def _is_costly() -> bool:
    account = current_account()
    return account is not None and account.held > _COSTLY_BYTES


def _is_large(subject: object) -> bool:
    try:
        return len(subject if isinstance(subject, bytes) else msgspec.json.encode(subject)) > INLINE_BYTES
    except (TypeError, ValueError, RecursionError):  # a Python caller's own objects
        return True
