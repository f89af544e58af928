"""Sends commands to the workers, matches their answers, and keeps callers from waiting for ever."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import msgspec

from tokenloom._protocol.control import Command
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Call, CallResult, ToWorker

_T = TypeVar("_T")

Operation = Callable[[], Coroutine[Any, Any, _T]]

QUICK_SECONDS = 60.0
SLOW_SECONDS = 900.0  # for reading weights, or for replies to end


class Calls:
    def __init__(self, send: Callable[[Iterable[ToWorker]], None]) -> None:
        self.turn = asyncio.Lock()  # held by an operation that must not overlap another of its kind
        self._send = send
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[CallResult]] = {}
        self._operations: set[asyncio.Task[Any]] = set()
        self._failure: str | None = None

    async def ask(self, command: Command, answer: Any = Any) -> list[Any]:
        """Each replica's answer as that type, however long it takes. A refusal is a `RequestError`."""
        if self._failure is not None:
            raise RequestError(self._failure, 503)
        call_id = next(self._ids)
        self._answers[call_id] = future = asyncio.Future[CallResult]()
        try:
            self._send([Call(call_id, command)])
            result = await future
        except (UnicodeEncodeError, OverflowError) as error:
            raise RequestError(f"A value in the call cannot be sent: {error}.") from None
        finally:
            del self._answers[call_id]
        if result.error is not None:
            raise RequestError(result.error, result.status)
        return [msgspec.convert(each, answer) for each in result.answers]

    async def run(self, operation: Operation[_T], seconds: float = QUICK_SECONDS, alone: bool = False) -> _T:
        """Once begun, the operation ends even if its caller leaves, so its records stay true."""
        async with time_limit(seconds):
            if alone:
                await self.turn.acquire()
            task = asyncio.create_task(operation())
            self._operations.add(task)
            task.add_done_callback(lambda _: self._end(task, alone))
            await asyncio.wait([task])  # which, unlike awaiting it, leaves it running when cancelled
        return task.result()

    def deliver(self, result: CallResult) -> None:
        answer = self._answers.get(result.call_id)
        if answer is not None and not answer.done():
            answer.set_result(result)

    def shut_down(self, reason: str) -> None:
        self._failure = self._failure or reason
        for call_id in self._answers:
            self.deliver(CallResult(call_id, error=reason, status=503))

    def _end(self, task: asyncio.Task[Any], alone: bool) -> None:
        self._operations.remove(task)
        if alone:
            self.turn.release()
        if not task.cancelled():
            task.exception()  # or one whose caller has left would be logged as lost


@contextlib.asynccontextmanager
async def time_limit(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        message = f"The engine did not answer in {seconds:g} seconds; the call may still take effect."
        raise RequestError(message, 504) from None
