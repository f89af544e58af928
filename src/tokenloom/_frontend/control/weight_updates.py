"""Replaces the weights in two phases: every replica prepares, and only then does any commit."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tokenloom._frontend.control.calls import Calls
from tokenloom._frontend.control.tensor_staging import RawTensor, TensorStaging
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import (
    CheckTensors,
    CommitWeights,
    DiscardWeights,
    GetTensorDigests,
    PrepareWeights,
    WeightsInfo,
)
from tokenloom._protocol.errors import RequestError, StartupError

_MAX_VERSION_CHARACTERS = 256


@dataclass
class _Update:
    files: dict[str, str] = field(default_factory=dict)  # the staged file of each tensor, by name
    version: str | None = None
    abort: bool = False


@dataclass
class _Deferred:
    """Tensors that came during a pause. The weights have their version already."""

    earlier_version: str
    files: dict[str, str] = field(default_factory=dict)


class WeightUpdates:
    """The weights that serve are a checkpoint's, overlaid with the tensors that have been sent since.

    An update returns the number of requests that it interrupted. After a refusal nothing has changed.
    Tensors that come during a pause are only checked, and are all loaded at once before it ends.
    """

    def __init__(self, calls: Calls, config: EngineConfig) -> None:
        self.folder_version = config.weight_version  # the version of the checkpoint without any overlay
        self._calls = calls
        self._workers_are_remote = config.ray_address is not None
        self._staging = TensorStaging()
        self._overlays: dict[str, str] = {}  # the staged file of each tensor that serves
        self._collected: _Update | None = None
        self._deferred: _Deferred | None = None
        self._settling = 0  # callers that need the weights loaded, such as to end the pause
        self._snapshot: tuple[str, dict[str, str]] | None = None  # an identity, and its tensors' digests
        self._unsent: set[str] = set()  # the tensors that have not been sent since `expect_all`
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

    @property
    def is_deferring(self) -> bool:
        return self._deferred is not None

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
            self._unsent.clear()
            if self._deferred is not None:
                self._staging.remove(self._deferred.files.values())
                self._deferred = None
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
                take = self._defer if self._may_defer() else self._apply
                return await take(_Update(files, version, abort))
            self._collected = _Update(
                self._joined(collected.files, files), version or collected.version, abort or collected.abort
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

    @contextlib.asynccontextmanager
    async def settled(self) -> AsyncIterator[None]:
        """Loads the tensors that a pause has put off, and puts off no more until the block ends."""
        self._settling += 1
        try:
            if self._deferred is not None:
                await self._calls.run_exclusively(self._load_deferred)
            yield
        finally:
            self._settling -= 1

    async def take_snapshot(self) -> None:
        digests = await self._tensor_digests()
        self._snapshot = self.identity, digests

    async def expect_all(self) -> None:
        """`compare` then fails until every tensor has been sent again. The weights stay as they are."""
        self._unsent = set(await self._tensor_digests())

    async def compare(self) -> None:
        """Raises `RequestError` unless the weights are those of the snapshot."""
        if self._snapshot is None:
            raise RequestError("There is no snapshot to compare with.", 409)
        now, (identity, then) = await self._tensor_digests(), self._snapshot
        changed = [name for name in now if now[name] != then.get(name)]
        for names, fault in (self._unsent, "were not sent"), (changed, "differ from the snapshot"):
            if names:
                raise RequestError(
                    f"{len(names)} tensors {fault}, among them {', '.join(sorted(names)[:8])}."
                )
        if self.identity != identity:
            raise RequestError("The weights or their config differ from the snapshot.")

    def close(self) -> None:
        self._staging.close()

    def _restart_collecting(self) -> None:
        if self._collected is not None:
            self._staging.remove(self._collected.files.values())
        self._collected = _Update()

    async def _tensor_digests(self) -> dict[str, str]:
        async with self.settled():
            answers: list[dict[str, str]] = await self._calls.run_exclusively(
                lambda: self._calls.ask(GetTensorDigests())
            )
        return answers[0]

    def _joined(self, earlier: dict[str, str], later: dict[str, str]) -> dict[str, str]:
        self._staging.remove(earlier[name] for name in later if name in earlier)
        return earlier | later

    def _may_defer(self) -> bool:
        """Only while no step runs, since no reply may come from other weights than its version names."""
        is_stopped = self._calls.state.paused not in (None, "wait")
        return is_stopped and not (self._settling or self._workers_are_remote)

    async def _defer(self, update: _Update) -> int:
        # At once, so that a call which ends the pause meanwhile waits for this one.
        deferred = self._deferred = self._deferred or _Deferred(self.version)
        try:
            await self._calls.ask(CheckTensors(update.files, tuple(deferred.files.values())))
            await self._calls.ask(
                CommitWeights(update.version or self._next_version(), self.identity, update.abort)
            )
        except RequestError:
            self._staging.remove(update.files.values())
            self._deferred = deferred if deferred.files else None
            raise
        deferred.files = self._joined(deferred.files, update.files)
        return 0

    async def _load_deferred(self) -> None:
        if (deferred := self._deferred) is None:
            return
        try:
            await self._load(_Update(deferred.files, self.version))
        except RequestError as error:
            await self._calls.ask(CommitWeights(deferred.earlier_version, self.identity))
            message = f"The tensors that were sent during the pause are refused, and it goes on. {error}"
            raise RequestError(message, error.status) from None
        finally:
            self._deferred = None

    async def _apply(self, update: _Update) -> int:
        try:
            await self._load_deferred()
        except RequestError:
            self._staging.remove(update.files.values())
            raise
        return await self._load(update)

    async def _load(self, update: _Update) -> int:
        overlays = self._overlays | update.files
        prepare = PrepareWeights(self.folder, tuple(overlays.values()), tuple(update.files))
        try:
            if self._workers_are_remote:
                raise RequestError(
                    "Tensors cannot be sent to workers under --ray-address: update from a checkpoint instead."
                )
            count = await self._replace(prepare, overlays, update.version, update.abort)
        except RequestError:
            self._staging.remove(update.files.values())
            raise
        self._unsent -= update.files.keys()
        return count

    def _next_version(self) -> str:
        return f"update-{next(self._numbers)}"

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
        commit = CommitWeights(version or self._next_version(), identity, abort)
        answers: list[WeightsInfo] = await self._calls.ask(commit)
        self._staging.remove(set(self._overlays.values()) - set(overlays.values()))
        self._overlays = overlays
        return sum(answer.retracted for answer in answers)


def _check_version(version: str | None) -> None:
    if version is not None and not (0 < len(version) <= _MAX_VERSION_CHARACTERS and version.isprintable()):
        message = f"A weight version must be 1 to {_MAX_VERSION_CHARACTERS} printable characters."
        raise RequestError(message, param="weight_version")
