"""How threads that work on large inputs leave the GIL to the event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic, sleep
from typing import ParamSpec, TypeVar

_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")

_LONG_CALL_SECONDS = 0.005
_LONGEST_WAIT_SECONDS = 0.25

_uninterruptible_call = threading.Lock()
_threads_may_run = threading.Event()
_threads_may_run.set()


@contextmanager
def loop_first() -> Iterator[None]:
    """Around long work on the loop that cannot be split. Beside busy threads it takes five times as long."""
    _threads_may_run.clear()
    try:
        yield
    finally:
        _threads_may_run.set()


def let_loop_pass() -> None:
    """Call it between the pieces of a thread's work."""
    if not _threads_may_run.is_set() and asyncio._get_running_loop() is None:
        _threads_may_run.wait(_LONGEST_WAIT_SECONDS)


def uninterruptible(
    call: Callable[_Arguments, _Result], *arguments: _Arguments.args, **named: _Arguments.kwargs
) -> _Result:
    """For a library call that keeps the GIL for as long as its input is large.

    The loop gives up the GIL several times for each answer, and would wait for one such call each time. So
    threads make them one by one, and rest after a long one.
    """
    if asyncio._get_running_loop() is not None:
        return call(*arguments, **named)
    with _uninterruptible_call:
        let_loop_pass()
        start = monotonic()
        try:
            return call(*arguments, **named)
        finally:
            if (seconds := monotonic() - start) > _LONG_CALL_SECONDS:
                sleep(seconds / 4)
