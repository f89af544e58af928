"""Keeps work on a large input off the event loop, where every stream would wait for it."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from time import monotonic
from typing import TypeVar

import msgspec

from tokenloom._frontend.requests.budget import Account, current_account

INLINE_BYTES = 32 << 10  # a few milliseconds of parsing or rendering, which is not worth a thread
_COSTLY_BYTES = 4 << 20
_LARGE_BYTES, _HUGE_BYTES = 2 << 20, 32 << 20
# Seconds. Work that takes longer may be waiting for a child process, so the next begins beside it.
_LONGEST_LARGE_TURN, _LONGEST_HUGE_TURN = 0.5, 2.0
_TURN_SECONDS = 0.005

_Result = TypeVar("_Result")


async def offload_if_large(subject: object, work: Callable[[], _Result]) -> _Result:
    """`subject` is what `work` reads: bytes, or a request's typed form."""
    return await offload(work) if _is_costly() or _is_large(subject) else work()


async def offload_if_costly(work: Callable[[], _Result]) -> _Result:
    """For work that grows with the memory that the call in hand has been given."""
    return await offload(work) if _is_costly() else work()


async def offload(work: Callable[[], _Result], threads: Executor | None = None, returned: int = 0) -> _Result:
    """Runs Python code on a thread. When that ends, so many of the call's bytes are `returned`.

    The loop gets less of the GIL with each such thread, so a key's large calls take turns, and so do its
    huge ones.
    """
    account = current_account()
    if account is None:
        return await _start(work, threads)
    on_end = ExitStack()
    if account.held > _LARGE_BYTES:
        is_huge = account.held > _HUGE_BYTES
        await (lock := account.turn(is_huge)).acquire()
        turn = on_end.enter_context(ExitStack())
        turn.callback(lock.release)
        longest = _LONGEST_HUGE_TURN if is_huge else _LONGEST_LARGE_TURN
        turn.callback(asyncio.get_running_loop().call_later(longest, turn.close).cancel)
    on_end.callback(account.give_back, returned)
    return await _run_for(account, work, threads, on_end.close)


async def offload_within(
    account: Account, size: int, what: str, work: Callable[[], _Result], threads: Executor | None = None
) -> _Result:
    """For a library's work, which needs `size` bytes and no GIL."""
    await account.add(size, what)
    return await _run_for(account, work, threads, lambda: account.give_back(size))


async def _run_for(
    account: Account, work: Callable[[], _Result], threads: Executor | None, on_end: Callable[[], None]
) -> _Result:
    """A thread cannot be stopped, so the account stays open until it ends, whoever waits."""

    def settle(done: asyncio.Future[_Result]) -> None:
        if not done.cancelled():
            done.exception()  # nobody else may ask for it
        on_end()
        account.close()

    try:
        running = _start(work, threads)
    except RuntimeError:  # the system has no thread to give
        on_end()
        raise
    account.users += 1
    running.add_done_callback(settle)
    try:
        return await asyncio.shield(running)
    finally:
        del running  # or an error would be in a cycle with its traceback, and keep the call's memory


def _start(work: Callable[[], _Result], threads: Executor | None) -> asyncio.Future[_Result]:
    return asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, work)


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
