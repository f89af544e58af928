"""The operations that steer an engine, written once for the server and `Engine`."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, get_args

import msgspec

from tokenloom._frontend.control.calls import QUICK_SECONDS, SLOW_SECONDS, Calls, Operation, time_limit
from tokenloom._frontend.control.trainer.groups import TrainerGroups
from tokenloom._frontend.control.weight_updates import Weights
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import (
    LIVE_SETTINGS,
    AwaitDrain,
    Command,
    Configure,
    Continue,
    FlushCache,
    GetLoad,
    Load,
    MemoryPart,
    Pause,
    PauseMode,
    SetReleased,
    StartProfile,
    StopProfile,
    WeightsInfo,
)
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Ready

_T = TypeVar("_T")

_FLUSH_RETRY_SECONDS = 0.02
_PARTS: frozenset[MemoryPart] = frozenset(get_args(MemoryPart))
_TAGS = (*sorted(_PARTS), "cuda_graph")  # trainers name the last, of which there is nothing to release


class Control:
    """Every operation answers within a time limit, and raises `RequestError` for a refusal."""

    def __init__(self, calls: Calls, config: EngineConfig, info: Ready) -> None:
        self.paused: PauseMode | None = None
        self.released: frozenset[MemoryPart] = frozenset()
        self.kept: dict[str, Command] = {}  # what other features need `replay` to repeat
        self.watchers: list[Callable[[], None]] = []  # called when the pause, memory or weights change
        loaded = WeightsInfo(config.weight_version, info.weights_identity)
        self.weights = Weights(calls, config.model_path, loaded, self._announce)
        self.trainers = TrainerGroups(config, self.weights)
        self._calls = calls
        self._config = config
        self._settings: dict[str, Any] = {}

    @property
    def weight_version(self) -> str:
        return self.weights.version

    @property
    def busy(self) -> bool:
        """Whether workers may be reading weights, and so be silent without being stuck."""
        return self._calls.turn.locked()

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self._config, name) for name in LIVE_SETTINGS} | self._settings

    async def call(
        self, command: Command, answer: type[_T] | Any = Any, seconds: float = QUICK_SECONDS
    ) -> list[_T]:
        """Each replica's answer to a command."""
        async with time_limit(seconds):
            return await self._calls.ask(command, answer)

    async def alone(self, operation: Operation[_T]) -> _T:
        """Runs a change of state to its end, even if the caller leaves, and never during a weight update."""
        return await self._calls.run(operation, SLOW_SECONDS, alone=True)

    async def pause(self, mode: PauseMode = "abort", timeout: float | None = None) -> None:
        """In mode "wait" this returns once the requests under way have ended."""
        if mode not in get_args(PauseMode):
            raise RequestError(f"mode must be one of {', '.join(get_args(PauseMode))}.", param="mode")
        seconds = SLOW_SECONDS if timeout is None else _checked_timeout(timeout)
        await self._calls.run(lambda: self._set_paused(mode))
        if mode == "wait":
            try:
                async with asyncio.timeout(seconds):
                    await self._calls.ask(AwaitDrain())
            except TimeoutError:
                message = f"The engine is paused, but requests still run after {seconds:g} seconds."
                raise RequestError(message, 504) from None

    async def has_drained(self, seconds: float) -> bool:
        """Whether a pause in the mode "wait" is left with only the requests that it holds, in that time."""
        try:
            await self.call(AwaitDrain(), seconds=seconds)
        except RequestError:
            return False
        return True

    async def continue_generation(self) -> None:
        await self._calls.run(lambda: self._set_paused(None))

    async def release_memory(self, tags: Iterable[str] | None = None) -> None:
        parts = _parts(tags)
        await self.alone(lambda: self._set_released(self.released | parts))

    async def resume_memory(self, tags: Iterable[str] | None = None) -> None:
        parts = _parts(tags)
        await self.alone(lambda: self._set_released(self.released - parts))

    async def flush_cache(self, timeout: float = 0.0) -> None:
        """Waits up to `timeout` seconds for a moment when no request stands in the way."""
        deadline = time.monotonic() + _checked_timeout(timeout)
        while True:
            try:
                await self.call(FlushCache())
                return
            except RequestError as error:
                if error.status != 400 or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(_FLUSH_RETRY_SECONDS)

    async def set_settings(self, settings: Mapping[str, Any]) -> int:
        """Changes all of them or none. Returns the number of replicas."""
        for name in settings:
            if name not in LIVE_SETTINGS:
                message = f"{name} cannot be set on a running engine; {', '.join(LIVE_SETTINGS)} can."
                raise RequestError(message, param="server_args")
        try:
            checked = msgspec.convert({"model_path": "", **settings}, EngineConfig)
        except msgspec.ValidationError as error:
            raise RequestError(f"A setting is not valid: {error}.", param="server_args") from None

        async def configure() -> int:
            wanted = self._settings | {name: getattr(checked, name) for name in settings}
            answers = await self._calls.ask(Configure(wanted))
            self._settings = wanted
            return len(answers)

        return await self.alone(configure)

    async def loads(self) -> list[Load]:
        return await self.call(GetLoad(), Load)

    async def start_profile(self, **options: Any) -> None:
        """`options` are `StartProfile`'s fields. None stands for the default."""
        defaults = {
            "output_dir": os.environ.get("TMPDIR") or "/tmp",
            "profile_id": f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}",
        }
        given = {name: value for name, value in options.items() if value is not None and value != ""}
        try:
            command = msgspec.convert(defaults | given, StartProfile)
            msgspec.msgpack.encode(command)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise RequestError(f"A profile option is not valid: {error}.") from None
        await self.call(msgspec.structs.replace(command, output_dir=os.path.abspath(command.output_dir)))

    async def stop_profile(self) -> list[str]:
        """Returns the paths of the files, each of which is on its own replica's machine."""
        by_replica: list[list[str]] = await self.call(StopProfile(), list[str])
        return [path for paths in by_replica for path in paths]

    def replay(self) -> list[Command]:
        """What brings a worker that has just started to the state of the others, in order."""
        commands = [*self.weights.replay(), *self.kept.values()]
        if self._settings:
            commands.append(Configure(self._settings))
        if self.paused:
            commands.append(Pause(self.paused))
        if self.released:
            commands.append(SetReleased(self.released))
        return commands

    async def _set_paused(self, mode: PauseMode | None) -> None:
        await self._calls.ask(Continue() if mode is None else Pause(mode))
        self.paused = mode
        self._announce()

    async def _set_released(self, parts: frozenset[MemoryPart]) -> None:
        answers = await self._calls.ask(SetReleased(parts), WeightsInfo)
        self.released = parts
        self.weights.record(answers)

    def _announce(self) -> None:
        for watcher in list(self.watchers):
            watcher()


def _parts(tags: Iterable[str] | None) -> frozenset[MemoryPart]:
    named = list(tags or _TAGS)
    if not all(tag in _TAGS for tag in named):
        raise RequestError(f"tags must be a list of {', '.join(_TAGS)}.", param="tags")
    return frozenset(part for part in _PARTS if part in named)


def _checked_timeout(timeout: float) -> float:
    if not 0 <= timeout <= SLOW_SECONDS:
        raise RequestError(f"timeout must be from 0 to {SLOW_SECONDS:g} seconds.", param="timeout")
    return timeout
