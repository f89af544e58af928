"""Replaces the weights in two phases: every replica prepares, and only then does any commit."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tokenloom._frontend.control.calls import Calls
from tokenloom._frontend.control.tensor_staging import RawTensor, TensorStaging
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import CommitWeights, DiscardWeights, PrepareWeights, WeightsInfo
from tokenloom._protocol.errors import RequestError, StartupError

_MAX_VERSION_CHARACTERS = 256


@dataclass
class _Update:
    files: dict[str, str] = field(default_factory=dict)  # the staged file of each tensor, by name
    version: str | None = None
    abort: bool = False


class WeightUpdates:
    """The weights that serve are a checkpoint's, overlaid with the tensors that have been sent since.

    An update returns the number of requests that it interrupted. After a refusal nothing has changed.
    """

    def __init__(self, calls: Calls, config: EngineConfig) -> None:
        self.folder_version = config.weight_version  # the version of the checkpoint without any overlay
        self._calls = calls
        self._workers_are_remote = config.ray_address is not None
        self._staging = TensorStaging()
        self._overlays: dict[str, str] = {}  # the staged file of each tensor that serves
        self._collected: _Update | None = None
        self._numbers = itertools.count(1)

    @property
    def folder(self) -> str:
        return self._calls.state.source.folder

    @property
    def version(self) -> str:
        return self._calls.state.weight_version

    @property
    def identity(self) -> str:
        return self._calls.state.weights_identity

    @property
    def is_collecting(self) -> bool:
        return self._collected is not None

    async def from_disk(
        self,
        locate: Callable[[], Path],
        version: str | None = None,
        abort: bool = False,
        before_commit: Callable[[], Awaitable[None]] | None = None,
    ) -> int:
        """`locate` gives the folder. It runs on a thread, since it may download."""
        _check_version(version)

        async def update() -> int:
            try:
                folder = str(await asyncio.to_thread(locate))
            except StartupError as error:
                raise RequestError(str(error), param="model_path") from None
            count = await self._replace(PrepareWeights(folder), {}, version, abort, before_commit)
            self.folder_version = self.version
            if self._collected is not None:  # or `end` would lay older tensors over these weights
                self._restart_collecting()
            return count

        return await self._calls.run_exclusively(update)

    async def from_tensors(
        self, tensors: Iterable[RawTensor], version: str | None = None, abort: bool = False
    ) -> int:
        """Between `begin` and `end` they are only stored. `tensors` is read on a thread."""
        _check_version(version)

        async def update() -> int:
            files = await asyncio.to_thread(self._staging.write, tensors)
            if not files:
                raise RequestError("The update holds no tensor.")
            collected = self._collected
            if collected is None:
                return await self._apply(_Update(files, version, abort))
            self._staging.remove(collected.files[name] for name in files if name in collected.files)
            self._collected = _Update(
                collected.files | files, version or collected.version, abort or collected.abort
            )
            return 0

        return await self._calls.run_exclusively(update)

    async def begin(self) -> None:
        """Tensors of an update that was begun and never ended are dropped."""

        async def restart() -> None:
            self._restart_collecting()

        await self._calls.run_exclusively(restart)

    async def end(self) -> int:
        async def update() -> int:
            collected, self._collected = self._collected, None
            if collected is None:
                raise RequestError("No weight update has begun.", 409)
            return await self._apply(collected) if collected.files else 0

        return await self._calls.run_exclusively(update)

    async def rename(self, version: str, abort: bool = True) -> None:
        _check_version(version)
        await self._calls.run_exclusively(
            lambda: self._calls.ask(CommitWeights(version, self.identity, abort))
        )

    def close(self) -> None:
        self._staging.close()

    def _restart_collecting(self) -> None:
        if self._collected is not None:
            self._staging.remove(self._collected.files.values())
        self._collected = _Update()

    async def _apply(self, update: _Update) -> int:
        overlays = self._overlays | update.files
        prepare = PrepareWeights(self.folder, tuple(overlays.values()), tuple(update.files))
        try:
            if self._workers_are_remote:
                raise RequestError(
                    "Tensors cannot be sent to workers under --ray-address: update from a checkpoint instead."
                )
            return await self._replace(prepare, overlays, update.version, update.abort)
        except RequestError:
            self._staging.remove(update.files.values())
            raise

    async def _replace(
        self,
        prepare: PrepareWeights,
        overlays: dict[str, str],
        version: str | None,
        abort: bool,
        before_commit: Callable[[], Awaitable[None]] | None = None,
    ) -> int:
        try:
            identity, *others = await self._calls.ask(prepare)
            if any(other != identity for other in others):
                raise RequestError("The checkpoint's files changed while they were read.", 409)
            if before_commit is not None:
                await before_commit()
        except RequestError:
            with contextlib.suppress(RequestError):
                await self._calls.ask(DiscardWeights())  # another replica may have succeeded
            raise
        commit = CommitWeights(version or f"update-{next(self._numbers)}", identity, abort)
        answers: list[WeightsInfo] = await self._calls.ask(commit)
        self._staging.remove(set(self._overlays.values()) - set(overlays.values()))
        self._overlays = overlays
        return sum(answer.retracted for answer in answers)


def _check_version(version: str | None) -> None:
    if version is not None and not (0 < len(version) <= _MAX_VERSION_CHARACTERS and version.isprintable()):
        message = f"A weight version must be 1 to {_MAX_VERSION_CHARACTERS} printable characters."
        raise RequestError(message, param="weight_version")
