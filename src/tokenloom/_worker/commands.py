"""Hands each command to the handler that was registered for its type."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from tokenloom._protocol.control import Command
from tokenloom._protocol.errors import RequestError, TokenloomError
from tokenloom._protocol.worker import Call, CallResult

_Command = TypeVar("_Command", bound=Command)


class Later(NamedTuple):
    """A handler returns this to answer once `is_done`, which is asked between steps and may refuse."""

    is_done: Callable[[], bool]


class Commands:
    """A handler runs between steps. It returns the answer, or raises a `TokenloomError` to refuse."""

    def __init__(self) -> None:
        self.open: dict[int, Later] = {}  # calls that are not yet answered
        self._handlers: dict[str, tuple[type[Command], Callable[[Any], object]]] = {}

    def on(self, kind: type[_Command], handler: Callable[[_Command], object]) -> None:
        self._handlers[kind.__name__] = kind, handler

    def run(self, call: Call) -> CallResult | None:
        """Returns the result, or None if `finished` will return it later."""
        name = call.command["type"]
        try:
            if name not in self._handlers:
                raise RequestError(f"This engine does not take the command {name}.")
            kind, handler = self._handlers[name]
            answer = handler(msgspec.convert(call.command, kind))
        except (TokenloomError, msgspec.ValidationError) as error:
            return _refusal(call.call_id, error)
        if isinstance(answer, Later):
            self.open[call.call_id] = answer
            return None
        return CallResult(call.call_id, [answer])

    def finished(self) -> list[CallResult]:
        results = []
        for call_id, later in list(self.open.items()):
            try:
                if not later.is_done():
                    continue
                results.append(CallResult(call_id, [None]))
            except TokenloomError as error:
                results.append(_refusal(call_id, error))
            del self.open[call_id]
        return results


def _refusal(call_id: int, error: Exception) -> CallResult:
    return CallResult(
        call_id, error=str(error), status=error.status if isinstance(error, RequestError) else 400
    )
