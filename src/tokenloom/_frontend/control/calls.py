"""Sends commands to the workers, matches their answers, and keeps callers from waiting for ever."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import msgspec

from tokenloom._protocol.control import Command
from tokenloom._protocol.desired_state import DesiredState
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Call, CallResult, ToWorker

_T = TypeVar("_T")

Operation = Callable[[], Coroutine[Any, Any, _T]]

QUICK_SECONDS = 60.0
SLOW_SECONDS = 900.0  # for reading weights, or for replies to end


class Calls:
    def __init__(self, send: Callable[[Iterable[ToWorker]], None], state: Callable[[], DesiredState]) -> None:
        self.watchers: list[Callable[[], None]] = []  # each is called when `state` has changed
        self._exclusive = asyncio.Lock()
        self._send = send
        self._state = state
        self._announced = state()
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[CallResult]] = {}
        self._operations: set[asyncio.Task[Any]] = set()
        self._failure: str | None = None

    @property
    def state(self) -> DesiredState:
        """The cluster's desired state, which includes every call that has been answered."""
        return self._state()

    @property
    def is_busy(self) -> bool:
        return self._exclusive.locked()

    async def ask(self, command: Command) -> list[Any]:
        """Returns each replica's answer, however long that takes. A refusal raises `RequestError`."""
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
        return [msgspec.convert(each, command.answer_type) for each in result.answers]

    async def run_exclusively(self, operation: Operation[_T]) -> _T:
        """Runs one such operation at a time. Once begun, it runs to its end even if its caller leaves."""
        async with time_limit(SLOW_SECONDS):
            await self._exclusive.acquire()
            task = asyncio.create_task(operation())
            self._operations.add(task)
            task.add_done_callback(self._end)
            await asyncio.wait([task])  # unlike awaiting the task, this leaves it running when cancelled
        return task.result()

    def deliver(self, result: CallResult) -> None:
        answer = self._answers.get(result.call_id)
        if answer is not None and not answer.done():
            answer.set_result(result)
        if self._announced is not self.state:
            self._announced = self.state
            for watcher in list(self.watchers):
                watcher()

    def shut_down(self, reason: str) -> None:
        self._failure = self._failure or reason
        for call_id in self._answers:
            self.deliver(CallResult(call_id, error=reason, status=503))

    def _end(self, task: asyncio.Task[Any]) -> None:
        self._operations.remove(task)
        self._exclusive.release()
        if not task.cancelled():
            task.exception()  # otherwise asyncio would log the error of one whose caller has left


@contextlib.asynccontextmanager
async def time_limit(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        message = f"The engine did not answer in {seconds:g} seconds; the call may still take effect."
        raise RequestError(message, 504) from None
