"""An adapter's `rank_pattern` and `alpha_pattern`, whose keys are regular expressions, as in peft."""

import re
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from tokenloom._protocol.errors import RequestError

_Number = TypeVar("_Number", int, float)

# A pattern for each of a thousand modules takes a fraction of this. One that backtracks may never end.
_MOST_SECONDS = 5.0


def values_by_module(modules: Iterable[str], patterns: Mapping[str, _Number] | None) -> dict[str, _Number]:
    """Each module takes the value of the first pattern that matches the end of its name, from a dot on."""
    if not patterns:
        return {}
    values: dict[str, _Number] = {}
    left = set(modules)
    try:
        with _time_limit(_MOST_SECONDS), warnings.catch_warnings(action="ignore", category=FutureWarning):
            for pattern, value in patterns.items():
                if not left:
                    break
                matched = set(filter(re.compile(rf"(.*\.)?({pattern})").fullmatch, left))
                values |= dict.fromkeys(matched, value)
                left -= matched
    except (re.error, OverflowError, RecursionError, TimeoutError) as error:
        raise RequestError(f"adapter_config.json has the bad pattern {pattern!r}: {error}.") from None
    return values


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Only a signal can stop `re`, and only in the main thread, which is where a new adapter is read."""

    def expire(*_: object) -> NoReturn:
        raise TimeoutError(f"matching takes more than {seconds:g} s")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, expire)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
