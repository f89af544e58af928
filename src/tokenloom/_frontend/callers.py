"""Who makes the call in hand, and what its key may use. A transport says so, and no handler need ask."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from time import monotonic

from tokenloom._protocol.errors import RequestError


class OverLimit(RequestError):
    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message, 429)
        self.retry_seconds = retry_seconds


@dataclass(eq=False, slots=True)
class Caller:
    """The holder of one named key. There is one object for each, so it may be a key of a dict."""

    name: str
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    is_admin: bool = False
    open_calls: int = field(default=0, init=False)
    refused_calls: int = field(default=0, init=False)
    _repaid_at: float = field(default=0.0, init=False)  # when its rate will have covered all that it has used

    def salt(self, cache_salt: str | None) -> str | None:
        """The request's salt within this caller's part of every cache. No salt leads into another's."""
        return f"{len(self.name)}:{self.name}:{cache_salt or ''}" if self.name else cache_salt

    def may_abort(self, owner: "Caller") -> bool:
        return self is owner or self.is_admin

    def spend(self, token_count: int) -> None:
        if self.tokens_per_minute:
            self._repaid_at = max(self._repaid_at, monotonic()) + 60 * token_count / self.tokens_per_minute

    def open_call(self) -> None:
        """Raises `OverLimit`. A key may be a minute's tokens ahead of its rate."""
        if (wait := self._repaid_at - 60 - monotonic()) >= 0:
            limit = f"tokens_per_minute is {self.tokens_per_minute}"
        elif self.max_concurrent_requests is not None and self.open_calls >= self.max_concurrent_requests:
            limit = f"max_concurrent_requests is {self.max_concurrent_requests}"
        else:
            self.open_calls += 1
            return
        self.refused_calls += 1
        raise OverLimit(f"The key {self.name!r} has reached its limit: {limit}.", max(wait, 1))


ANYONE = Caller("")
"""Everybody, where no key has a name: on a server without `--api-keys`, and in an `Engine`."""


@dataclass(slots=True)
class _Call:
    caller: Caller
    number: int | None = None  # once it is admitted


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_numbers = count(1)


def current_caller() -> Caller:
    """Ask while the call is handled, and keep the answer: a worker's outputs arrive outside any call."""
    call = _call.get()
    return ANYONE if call is None else call.caller


@contextmanager
def calling(caller: Caller) -> Iterator[None]:
    """Spans one call, to the end of its answer."""
    call = _Call(caller)
    token = _call.set(call)
    try:
        yield
    finally:
        _call.reset(token)
        if call.number is None:
            call.number = next(_numbers)  # a task that outlives the call must not open it
        else:
            caller.open_calls -= 1


def admit_call() -> int:
    """Counts the call against its key's limits, once, or raises `OverLimit`. Returns its `Submit.call`.

    Only calls that run the model are counted, so a key that is at its limit can still abort.
    """
    call = _call.get()
    if call is None:
        return next(_numbers)
    if call.number is None:
        call.caller.open_call()
        call.number = next(_numbers)
    return call.number
