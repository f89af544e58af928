"""Sends commands to the workers and matches their answers."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from tokenloom._protocol.control import Command
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Call, CallResult, ToWorker


class Calls:
    def __init__(self, send: Callable[[Iterable[ToWorker]], None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[CallResult]] = {}
        self._failure: str | None = None

    async def ask(self, command: Command) -> list[Any]:
        """Each rank's answer, however long it takes. A refusal is a `RequestError`."""
        if self._failure is not None:
            raise RequestError(self._failure, 503)
        call_id = next(self._ids)
        self._answers[call_id] = answer = asyncio.Future[CallResult]()
        try:
            self._send([Call(call_id, command)])
            result = await answer
        finally:
            del self._answers[call_id]
        if result.error is not None:
            raise RequestError(result.error, result.status)
        return result.answers

    def deliver(self, result: CallResult) -> None:
        answer = self._answers.get(result.call_id)
        if answer is not None and not answer.done():
            answer.set_result(result)

    def shut_down(self, reason: str) -> None:
        self._failure = self._failure or reason
        for call_id in self._answers:
            self.deliver(CallResult(call_id, error=reason, status=503))
