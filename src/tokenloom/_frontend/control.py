"""The operations that steer an engine, written once for every front door."""

import asyncio
from typing import Any, TypeVar

import msgspec

from tokenloom._frontend.calls import Calls
from tokenloom._protocol.control import Command, FlushCache, GetLoad, Load, MemoryPart, PauseMode
from tokenloom._protocol.errors import RequestError

_T = TypeVar("_T")

QUICK_SECONDS = 60.0


class Control:
    """Every method answers within a time limit, and raises `RequestError` for a refusal."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.paused: PauseMode | None = None
        self.released: frozenset[MemoryPart] = frozenset()
        self.busy = False
        self.weight_version = "default"
        self.kept: dict[str, Command] = {}

    async def call(
        self, command: Command, answer: type[_T] | Any = Any, seconds: float = QUICK_SECONDS
    ) -> list[_T]:
        """Each rank's answer to a command."""
        try:
            async with asyncio.timeout(seconds):
                return [msgspec.convert(each, answer) for each in await self._calls.ask(command)]
        except TimeoutError:
            raise RequestError(f"The engine did not answer in {seconds:g} seconds.", 504) from None

    async def flush_cache(self, timeout: float = 0.0) -> None:
        await self.call(FlushCache())

    async def loads(self) -> list[Load]:
        return await self.call(GetLoad(), Load)
