"""The names of LoRA adapters. Workers and the prefix cache go by an adapter's content alone."""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tokenloom._files import read_text
from tokenloom._frontend.control.operations import Control
from tokenloom._frontend.requests.checks import check_name
from tokenloom._frontend.requests.limits import MAX_ADAPTER_BYTES
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import LoadAdapter, UnloadAdapter
from tokenloom._protocol.errors import RequestError, StartupError


class Adapter(NamedTuple):
    path: str  # as it was given
    digest: str


class Adapters:
    def __init__(self, config: EngineConfig, control: Control) -> None:
        self.loaded: dict[str, Adapter] = {}
        self._config = config
        self._control = control
        self._find_folder: Callable[[str], Path] = Path
        self._base_names = {config.served_model_name, config.model_path, "default", *config.model_aliases}
        self._base_prefixes = tuple(f"{base}:" for base in self._base_names if base)
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, find_folder: Callable[[str], Path]) -> None:
        """Loads `lora_paths`, or raises `StartupError`. `find_folder` may download, so runs on a thread."""
        self._find_folder = find_folder
        for name, path in _adapters_in(self._config):
            if name in self.loaded:
                raise StartupError(f"--lora-paths names {name!r} twice.")
            try:
                await self.load(name, path)
            except RequestError as error:
                raise StartupError(f"The adapter {name!r} cannot be loaded. {error}") from None

    async def load(self, name: str, path: str) -> None:
        """Replaces any adapter of that name, which a refusal leaves in place."""
        check_name(name, "lora_name")
        if not path:
            raise RequestError("lora_path is empty.", param="lora_path")
        if name in self._base_names:
            raise RequestError(f"lora_name {name!r} is a name of the base model.", param="lora_name")
        command = await asyncio.to_thread(self._read, path)
        async with self._changing:
            replaced = self.loaded.get(name)
            try:
                await self._control.call(command)
                self.loaded[name] = Adapter(path, command.digest)
            finally:  # a caller that left, or one replica's refusal, must not leave a nameless adapter
                self._unload_unless_named(command.digest)
            if replaced:
                self._unload_unless_named(replaced.digest)

    async def unload(self, name: str) -> None:
        """The requests that have the adapter finish with it."""
        async with self._changing:
            if name not in self.loaded:
                raise RequestError(f"No adapter named {name!r} is loaded.", param="lora_name")
            self._unload_unless_named(self.loaded.pop(name).digest)

    def digest_of(self, lora_path: str | None) -> str | None:
        """Returns the digest of the adapter that a request's `lora_path` names."""
        if not lora_path:
            return None
        if lora_path not in self.loaded:
            message = f"lora_path {lora_path!r} is not the name of a loaded adapter; see /v1/models."
            raise RequestError(message, param="lora_path")
        return self.loaded[lora_path].digest

    def named_by(self, model: str) -> str | None:
        """Returns the adapter that a request's `model` chooses, as NAME or BASE:NAME."""
        names = [model, *map(model.removeprefix, self._base_prefixes)]
        return next((name for name in names if name in self.loaded), None)

    def choose(self, model: str | None, lora_path: str | None) -> str | None:
        """Returns the `lora_path` of a request that may also name its adapter in `model`."""
        named = self.named_by(model) if model else None
        if named and lora_path and named != lora_path:
            message = f"model chooses the adapter {named!r}, but lora_path chooses {lora_path!r}."
            raise RequestError(message, param="lora_path")
        if model and not named and model not in self._base_names and model.startswith(self._base_prefixes):
            raise RequestError(f"The model {model!r} names no loaded adapter; see /v1/models.", 404, "model")
        return named or lora_path

    def _read(self, path: str) -> LoadAdapter:
        try:
            folder = self._find_folder(path)
            config_file, weights_file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
            for file in (config_file, weights_file):
                if not file.is_file():
                    raise StartupError(f"{folder} has no {file.name}.")
                if file.stat().st_size > MAX_ADAPTER_BYTES:
                    raise StartupError(f"{file} is larger than {MAX_ADAPTER_BYTES >> 30} GiB.")
            config, weights = read_text(config_file), weights_file.read_bytes()
        except StartupError as error:
            raise RequestError(str(error), param="lora_path") from None
        except (OSError, ValueError) as error:
            raise RequestError(f"Cannot read the adapter {path!r}: {error}.", param="lora_path") from None
        digest = hashlib.sha256(hashlib.sha256(config.encode()).digest())
        digest.update(weights)
        return LoadAdapter(digest.hexdigest()[:32], config, weights)

    def _unload_unless_named(self, digest: str) -> None:
        async def unload() -> None:
            with contextlib.suppress(RequestError):  # the worker goes on waiting if we do not
                await self._control.call(UnloadAdapter(digest))

        if all(adapter.digest != digest for adapter in self.loaded.values()):
            task = asyncio.create_task(unload())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)


def _adapters_in(config: EngineConfig) -> Iterator[tuple[str, str]]:
    if isinstance(config.lora_paths, dict):
        yield from config.lora_paths.items()
        return
    for entry in config.lora_paths:
        name, has_name, path = entry.partition("=")
        yield name, path if has_name else name
