"""The memory that all calls share. A call has one account, and adds each estimate to it before it spends."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from itertools import count
from typing import NamedTuple

from tokenloom._frontend.callers import Caller, current_caller
from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.collector import Collector
from tokenloom._heap import trim_heap
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.settings import DEFAULT_REQUEST_MEMORY_GB

# Parts of the budget.
_LARGEST_CALL = 2 / 3
_SMALL_CALL = 1 / 64  # it may pass those that wait, and is never cut short
_RESERVE = 1 / 16  # into which only small calls that have begun may grow
# Parts of what a call or a key holds, which it must leave free. So a smaller one always finds room.
_SPARE_TO_BEGIN, _SPARE_TO_GROW = 1 / 8, 1 / 16
_TRIMMED_BYTES, _TRIM_DELAY_SECONDS = 32 << 20, 0.05  # by then, the objects of a call that ended are gone


class _Waiter(NamedTuple):
    account: "Account"
    size: int
    admitted: asyncio.Future[None]


class Budget:
    """Calls wait in order of arrival, except that the key which holds least goes first."""

    def __init__(
        self, gigabytes: float | None, longest_wait: float | None = None, collector: Collector | None = None
    ) -> None:
        self.total = int((gigabytes or DEFAULT_REQUEST_MEMORY_GB) * 1e9)
        self.used = 0
        self._longest_wait = longest_wait or limits.DEFAULT_BUDGET_WAIT
        self._by_caller: Counter[Caller] = Counter()
        self._waiters: list[_Waiter] = []
        self._collector = collector
        self.turns: defaultdict[tuple[Caller, bool], asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextmanager
    def account(self, builds_replies_whole: bool = False) -> Iterator["Account"]:
        """For a transport. It spans one call, to the end of its answer, whichever model serves it."""
        account = Account(self, builds_replies_whole)
        token = _account.set(account)
        try:
            yield account
        finally:
            _account.reset(token)
            account.close()

    def join(self) -> "Account":
        """The account of the call in hand, or else a new one. Close it either way."""
        if (account := current_account()) is None:
            return Account(self)
        account.users += 1
        return account

    def check(self, account: "Account", size: int, what: str) -> None:
        """Refuses what could never fit."""
        if (need := account.held + size) > (most := _LARGEST_CALL * self.total):
            raise RequestError(
                f"The request would take about {need / 1e6:.0f} MB with {what}, and one request may take "
                f"{most / 1e6:.0f} MB, two thirds of --request-memory; ask for less at a time."
            )

    async def take(self, account: "Account", size: int, what: str) -> None:
        self.check(account, size, what)
        is_next = not self._waiters or self._is_small(account, size)
        if is_next and self._fits(account, size, _SPARE_TO_BEGIN):
            self.record(account, size)
            return
        if len(self._waiters) >= limits.MAX_WAITING_CALLS:
            self._refuse_last(self._waiters)
        waiter = _Waiter(account, size, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self.admit()
        try:
            async with asyncio.timeout(self._longest_wait):
                await waiter.admitted
        except TimeoutError:
            raise self._taken(f"and this request has waited for {self._longest_wait:g} seconds") from None
        finally:
            if waiter.admitted.cancelled():
                self.admit()
            del waiter  # or an error would be in a cycle with its traceback, and keep the call's memory

    def grow(self, account: "Account", size: int, what: str) -> None:
        if not self._is_small(account, size):
            self.check(account, size, what)
            if not self._fits(account, size, _SPARE_TO_GROW):
                raise self._taken(f"so there is no room for more of {what}")
        self.record(account, size)

    def record(self, account: "Account", size: int) -> None:
        account.held += size
        self.used += size
        self._by_caller[account.caller] += size
        if self._collector is not None:
            self._collector.note(self.used, self.total)

    def turn_away(self, account: "Account", error: RequestError) -> None:
        for waiter in self._waiters:
            if waiter.account is account and not waiter.admitted.done():
                waiter.admitted.set_exception(error)
        self.admit()

    def admit(self) -> None:
        """Call it whenever memory is returned or the line has changed."""
        if not self._waiters:
            return
        passed: list[_Waiter] = []
        for waiter in self._in_turn(self._waiters):
            account, size, admitted = waiter
            if (not passed or self._is_small(account, size)) and self._fits(account, size, _SPARE_TO_BEGIN):
                self.record(account, size)
                admitted.set_result(None)
            else:
                passed.append(waiter)
        self._waiters = [waiter for waiter in self._waiters if not waiter.admitted.done()]
        if passed and self._is_deadlocked(passed[0]):
            self._refuse_last([waiter for waiter in passed if waiter.account.held])

    def _in_turn(self, waiters: list[_Waiter]) -> list[_Waiter]:
        waiting = [waiter for waiter in waiters if not waiter.admitted.done()]
        return sorted(waiting, key=lambda each: (self._by_caller[each.account.caller], each.account.arrival))

    def _is_small(self, account: "Account", size: int) -> bool:
        return account.held + size <= _SMALL_CALL * self.total

    def _fits(self, account: "Account", size: int, spare: float) -> bool:
        held = self._by_caller[account.caller] if account.caller.name else account.held
        return self.used + size + spare * (held + size) <= (1 - _RESERVE) * self.total

    def _is_deadlocked(self, first: _Waiter) -> bool:
        """Whether it would lack room even after all calls that do not wait had ended."""
        held = sum(account.held for account in {waiter.account for waiter in self._waiters})
        return (1 + _SPARE_TO_BEGIN) * (held + first.size) > (1 - _RESERVE) * self.total

    def _refuse_last(self, waiters: list[_Waiter]) -> None:
        for waiter in self._in_turn(waiters)[-1:]:
            waiter.admitted.set_exception(self._taken("and too many others wait for it"))
            self._waiters.remove(waiter)

    def _taken(self, consequence: str) -> RequestError:
        message = f"Other requests hold the {self.total / 1e9:g} GB of --request-memory, {consequence}"
        return RequestError(f"{message}; try again later.", 429)


class Account:
    """Sizes are in bytes. `what` names them in a refusal, such as "its body"."""

    def __init__(self, budget: Budget, builds_replies_whole: bool = False) -> None:
        self.caller = current_caller()
        self.builds_replies_whole = builds_replies_whole  # so each number in one is an object in memory
        self.arrival = next(_arrivals)
        self.answer_numbers = 0  # counted by `lazily`
        self.held = 0
        self.users = 1
        self._budget = budget

    def check(self, size: int, what: str) -> None:
        """Raises `RequestError` if so much more could never fit."""
        self._budget.check(self, size, what)

    async def add(self, size: int, what: str) -> None:
        """Waits for room, or raises `RequestError`."""
        if size > 0:
            await self._budget.take(self, size, what)

    def grow(self, size: int, what: str) -> None:
        """For a call that runs, and so cannot wait. Raises `RequestError`."""
        self._budget.grow(self, size, what)

    def give_back(self, size: int) -> None:
        self._budget.record(self, -min(size, self.held))
        if size > _TRIMMED_BYTES:
            loop = asyncio.get_running_loop()
            loop.call_later(_TRIM_DELAY_SECONDS, loop.run_in_executor, None, trim_heap)
        self._budget.admit()

    @asynccontextmanager
    async def borrow(self, size: int, what: str) -> AsyncIterator[None]:
        await self.add(size, what)
        try:
            yield
        finally:
            self.give_back(size)

    def turn(self, is_huge: bool) -> asyncio.Lock:
        """For `offload`. A key's calls of one kind share it."""
        return self._budget.turns[self.caller, is_huge]

    def stop_waiting(self, error: RequestError) -> None:
        self._budget.turn_away(self, error)

    def close(self) -> None:
        self.users -= 1
        if not self.users:
            self.give_back(self.held)


_account: ContextVar[Account | None] = ContextVar("account", default=None)
_arrivals = count()


def current_account() -> Account | None:
    """That which a transport has opened for the call in hand."""
    account = _account.get()
    return account if account is not None and account.users else None
