"""The models that a server offers, and which of them a request means."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from tokenloom._frontend.frontend import Frontend
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.footprint import ModelTask

ANY_NAME = "*"
LATEST = ":latest"  # Ollama's clients add it to a name that has no tag
_NO_NAMES = (None, "", "default", "unknown")  # a router writes the last when its client named none
_MOST_NAMES_SHOWN = 20


class _HasFrontend(Protocol):
    @property
    def frontend(self) -> Frontend: ...


ServiceT = TypeVar("ServiceT", bound=_HasFrontend)


@dataclass(eq=False)
class Offered(Generic[ServiceT]):
    """One model, whether or not it is loaded."""

    config: EngineConfig
    task: ModelTask = "generate"
    context_length: int = 0
    memory_bytes: int = 0  # its part of the memory budget while it is loaded; 0 if there is no budget
    service: ServiceT | None = None  # while it is loaded
    is_loading: bool = False
    failure: str | None = None  # why it did not load, or stopped
    leaves_at: float | None = None  # by `time.time`, if it stays idle

    @property
    def name(self) -> str:
        return self.config.served_model_name or self.config.model_path

    @property
    def state(self) -> str:
        if self.service is not None:
            return self.service.frontend.health.state
        return "loading" if self.is_loading else "failed" if self.failure else "unloaded"

    @property
    def adapters(self) -> dict[str, str]:
        """Their paths by name. A model that is not loaded has those that it will load with."""
        if self.service is not None:
            return {name: adapter.path for name, adapter in self.service.frontend.adapters.loaded.items()}
        entries = [entry.partition("=") for entry in self.config.lora_paths]
        return {name: path or name for name, _, path in entries}

    def adapter_named(self, name: str) -> str | None:
        if self.service is not None:
            return self.service.frontend.adapters.named_by(name)
        names = [name, *(name.removeprefix(f"{base}:") for base in (self.name, *self.config.model_aliases))]
        return next((own for own in names if own in self.adapters), None)


def is_named(config: EngineConfig, name: str) -> bool:
    return name in (config.served_model_name, config.model_path, *config.model_aliases)


def not_served(name: str, names: list[str]) -> RequestError:
    shown = ", ".join(map(repr, names[:_MOST_NAMES_SHOWN])) or "no model"
    more = " and more" if len(names) > _MOST_NAMES_SHOWN else ""
    return RequestError(
        f"The model {name!r} is not served here: this server has {shown}{more}.", 404, "model"
    )


class Models(Generic[ServiceT]):
    """These all stay loaded. `OnDemand` loads and unloads them."""

    is_single = True  # so every call is for the one model, whatever it names

    def __init__(self, slow_reader_timeout: float) -> None:
        self.offered: list[Offered[ServiceT]] = []
        self.slow_reader_timeout = slow_reader_timeout
        self.draining = False
        self.failure: str | None = None  # why the server can never serve again
        self.watchers: list[Callable[[], None]] = []  # each is called when a state may have changed

    @classmethod
    def of(cls, service: ServiceT) -> Self:
        frontend = service.frontend
        pooler = frontend.info.pooler
        models = cls(frontend.config.slow_reader_timeout)
        task: ModelTask = pooler.task if pooler else "generate"
        models.offered.append(Offered(frontend.config, task, frontend.info.context_length, service=service))

        def on_change() -> None:
            if not models.draining:
                models.failure = frontend.health.failure
            models.announce()

        frontend.health.watchers.append(on_change)
        return models

    @property
    def frontends(self) -> list[Frontend]:
        """Those of the models that are loaded."""
        return [model.service.frontend for model in self.offered if model.service]

    async def refresh(self) -> None:
        """Brings `offered` up to date with the disk."""

    async def find(self, name: str | None, task: ModelTask = "generate") -> Offered[ServiceT]:
        """Without a name, the first model for the task, or else the first, which may refuse it."""
        if not (self._named(name) or (name in _NO_NAMES and self.offered)):
            await self.refresh()
        return self._named(name) or self._best(self._willing(name), task)

    def loaded(self, name: str | None = None) -> ServiceT:
        """For a call that only asks how a model is, and so must neither load it nor keep it loaded."""
        if (found := self._named(name)) is None:
            if not (running := [model for model in self._willing(name) if model.service]):
                raise RequestError("No model is loaded: one loads at its first request.", 409, "model")
            found = self._best(running, "generate")
        if found.service is None:
            reason = found.failure or "It loads at its first request."
            raise RequestError(f"The model {found.name!r} is not loaded. {reason}", 409, "model")
        return found.service

    @asynccontextmanager
    async def use(self, model: Offered[ServiceT]) -> AsyncIterator[ServiceT]:
        """The model stays loaded until the block ends."""
        assert model.service is not None
        yield model.service

    def keep_for(self, model: Offered[ServiceT], seconds: float) -> None:
        """How long a loaded model may be idle before it leaves, in place of `--keep-alive`."""

    def require_ready(self) -> None:
        """Raises a `RequestError` with the reason unless some model can take work."""
        self.frontends[0].health.require_ready()

    @property
    def is_ready(self) -> bool:
        try:
            self.require_ready()
        except RequestError:
            return False
        return True

    def drain(self) -> None:
        self.draining = True
        for frontend in self.frontends:
            frontend.health.drain()
        self.announce()

    def shut_down(self, reason: str) -> None:
        for frontend in self.frontends:
            frontend.shut_down(reason)

    def announce(self) -> None:
        for watcher in list(self.watchers):
            watcher()

    def _willing(self, name: str | None) -> list[Offered[ServiceT]]:
        """Those that may answer to a name which none of them has."""
        willing = [one for one in self.offered if name in _NO_NAMES or ANY_NAME in one.config.model_aliases]
        if not willing:
            raise not_served(name or "default", [model.name for model in self.offered])
        return willing

    def _named(self, name: str | None) -> Offered[ServiceT] | None:
        for spelling in dict.fromkeys([name, name.removesuffix(LATEST)]) if name else ():
            named = [model for model in self.offered if model.name == spelling]
            named = named or [model for model in self.offered if is_named(model.config, spelling)]
            if named := named or [model for model in self.offered if model.adapter_named(spelling)]:
                return named[0]
        return None

    @staticmethod
    def _best(models: list[Offered[ServiceT]], task: ModelTask) -> Offered[ServiceT]:
        def misfit(model: Offered[ServiceT]) -> tuple[bool, bool, bool]:
            has_labels = task == "classify" and model.task == "rerank"  # a cross-encoder classifies too
            return model.task != task and not has_labels, model.failure is not None, model.task != task

        return min(models, key=misfit)
