"""The control calls that check their arguments or take several steps, written once for every API."""

import asyncio
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, get_args

import msgspec

from tokenloom._frontend.control.calls import QUICK_SECONDS, SLOW_SECONDS, Calls, time_limit
from tokenloom._frontend.control.trainer.groups import TrainerGroups
from tokenloom._frontend.control.weight_updates import WeightUpdates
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
)
from tokenloom._protocol.desired_state import DesiredState
from tokenloom._protocol.errors import RequestError

_FLUSH_RETRY_SECONDS = 0.02
_PARTS: frozenset[MemoryPart] = frozenset(get_args(MemoryPart))
_TAGS = (*sorted(_PARTS), "cuda_graph")  # trainers name the last, of which there is nothing to release


class Control:
    """Every operation answers within a time limit, and raises `RequestError` for a refusal."""

    def __init__(self, calls: Calls, config: EngineConfig) -> None:
        self.watchers = calls.watchers
        self.weights = WeightUpdates(calls, config)
        self.trainers = TrainerGroups(config, self.weights)
        self._calls = calls
        self._config = config

    @property
    def state(self) -> DesiredState:
        return self._calls.state

    @property
    def paused(self) -> PauseMode | None:
        return self.state.paused

    @property
    def released(self) -> frozenset[MemoryPart]:
        return self.state.released

    @property
    def weight_version(self) -> str:
        return self.state.weight_version

    @property
    def busy(self) -> bool:
        """Whether an update or a similar operation is under way, so that workers may be reading weights."""
        return self._calls.is_busy

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self._config, name) for name in LIVE_SETTINGS} | self._changed_settings()

    async def call(self, command: Command, seconds: float = QUICK_SECONDS) -> list[Any]:
        """Returns each replica's answer. A call that needs no checks of its own needs no other method."""
        async with time_limit(seconds):
            return await self._calls.ask(command)

    async def pause(self, mode: PauseMode = "abort", timeout: float | None = None) -> None:
        """In mode "wait" this returns once the requests under way have ended."""
        if mode not in get_args(PauseMode):
            raise RequestError(f"mode must be one of {', '.join(get_args(PauseMode))}.", param="mode")
        seconds = SLOW_SECONDS if timeout is None else _checked_timeout(timeout)
        async with self.weights.settled() if mode == "wait" else nullcontext():  # in which steps run
            await self.call(Pause(mode))
        if mode == "wait":
            try:
                async with asyncio.timeout(seconds):
                    await self._calls.ask(AwaitDrain())
            except TimeoutError:
                message = f"The engine is paused, but requests still run after {seconds:g} seconds."
                raise RequestError(message, 504) from None

    async def has_drained(self, seconds: float) -> bool:
        """Whether the requests that a pause in the mode "wait" lets finish all end within `seconds`."""
        try:
            await self.call(AwaitDrain(), seconds=seconds)
        except RequestError:
            return False
        return True

    async def continue_generation(self) -> None:
        async with self.weights.settled():
            await self.call(Continue())

    async def release_memory(self, tags: Iterable[str] | None = None) -> None:
        parts = _parts(tags)
        await self._calls.run_exclusively(lambda: self._calls.ask(SetReleased(self.released | parts)))

    async def resume_memory(self, tags: Iterable[str] | None = None) -> None:
        parts = _parts(tags)
        await self._calls.run_exclusively(lambda: self._calls.ask(SetReleased(self.released - parts)))

    async def flush_cache(self, timeout: float = 0.0) -> None:
        """Waits up to `timeout` seconds for a moment when no request is running or waiting."""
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
            wanted = self._changed_settings() | {name: getattr(checked, name) for name in settings}
            return len(await self._calls.ask(Configure(wanted)))

        return await self._calls.run_exclusively(configure)

    async def loads(self, seconds: float = QUICK_SECONDS) -> list[Load]:
        return await self.call(GetLoad(), seconds)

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
        return [path for paths in await self.call(StopProfile()) for path in paths]

    def _changed_settings(self) -> dict[str, Any]:
        latest = self.state.latest.get(Configure.state_key)
        return latest.settings if isinstance(latest, Configure) else {}


def _parts(tags: Iterable[str] | None) -> frozenset[MemoryPart]:
    named = list(tags or _TAGS)
    if not all(tag in _TAGS for tag in named):
        raise RequestError(f"tags must be a list of {', '.join(_TAGS)}.", param="tags")
    return frozenset(part for part in _PARTS if part in named)


def _checked_timeout(timeout: float) -> float:
    if not 0 <= timeout <= SLOW_SECONDS:
        raise RequestError(f"timeout must be from 0 to {SLOW_SECONDS:g} seconds.", param="timeout")
    return timeout
