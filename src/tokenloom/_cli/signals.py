"""Turns SIGINT and SIGTERM into an exit that unwinds, so that the workers are stopped.

A handler's exception appears wherever Python happens to be. C code that called there may drop it, and an
extension module that drops it in mid-import crashes later. So the exit waits for imports, and is repeated.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

_RETRY_SECONDS = 0.01
_is_listening = _is_held = False


class _Exit(SystemExit):
    def __del__(self) -> None:
        if _is_listening:  # so it never reached `exit_on_signals`
            _leave_soon(self.args[0])


@contextmanager
def exit_on_signals(statuses: dict[int, int]) -> Iterator[None]:
    global _is_listening
    _is_listening = True
    for number, status in statuses.items():
        signal.signal(number, partial(_leave, status))
    try:
        yield
    finally:
        _is_listening = False
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def exit_held() -> Iterator[None]:
    """Puts the exit off, for the moments between opening something and arranging to close it."""
    global _is_held
    _is_held = True
    try:
        yield
    finally:
        _is_held = False


def _leave(status: int, _: int, frame: FrameType | None) -> None:
    if not _is_listening:
        sys.exit(status)
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
        frame = frame.f_back
    if not (frame or _is_held):
        raise _Exit(status)
    _leave_soon(status)


def _leave_soon(status: int) -> None:
    signal.signal(signal.SIGALRM, partial(_leave, status))
    signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
