"""Serves a catalog's models in one memory budget: each loads when it is wanted, and leaves for another."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import gc
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

from tokenloom._cluster.process import WorkerProcess
from tokenloom._cluster.worker import SILENT_SECONDS
from tokenloom._frontend.frontend import Frontend
from tokenloom._heap import trim_heap
from tokenloom._protocol.desired_state import DesiredState
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._serving.catalog import Catalog, Listing
from tokenloom._serving.launch import Launch
from tokenloom._serving.models import Models, Offered, ServiceT
from tokenloom._serving.residency import Residency, Resident

_log = logging.getLogger("tokenloom")

_RETRY_SECONDS = 10.0  # a load that has failed is not tried again sooner, since it pushes other models out
_BUSY_SLOTS = 1024
_DRAINING = "The server is draining: it finishes its requests and takes no more."


@dataclass(eq=False, kw_only=True)
class _Model(Resident, Generic[ServiceT]):
    offered: Offered[ServiceT]
    listing: Listing
    waiters: list[asyncio.Future[ServiceT]] = field(default_factory=list)
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    failed_at: float = 0.0
    launch: Launch | None = None
    busy_slots: list[int] = field(default_factory=list)


class OnDemand(Models[ServiceT]):
    """Make it on the event loop, await `start`, and in the end await `close`."""

    is_single = False

    def __init__(
        self,
        catalog: Catalog,
        keep_alive: float | None,
        open_service: Callable[[Frontend], Awaitable[ServiceT]],
    ) -> None:
        configs = [catalog.shared, *(listing.config for listing in catalog.listings)]
        super().__init__(max(config.slow_reader_timeout for config in configs))
        self._catalog = catalog
        self._open_service = open_service
        self._residency = Residency(catalog.budget, keep_alive)
        self._models: dict[Offered[ServiceT], _Model[ServiceT]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._scanning, self._scanned_at = asyncio.Lock(), 0.0
        try:
            self._busy_file = tempfile.NamedTemporaryFile(prefix="tokenloom-", suffix=".busy", buffering=0)  # noqa: SIM115
            self._busy_file.write(bytes(_BUSY_SLOTS))  # a hole on a full disk would kill who maps it
        except OSError as error:
            raise StartupError(f"Cannot write a temporary file: {error.strerror}; set TMPDIR.") from None
        for listing in catalog.listings:
            self._add(listing)

    async def start(self) -> None:
        """Loads the models that were named, as far as they fit. Raises `StartupError` if none can serve."""
        room = self._catalog.budget
        for model in list(self._models.values())[: self._catalog.named_count]:
            if 0 < model.size <= room:
                room -= model.size
                model.phase = "loading"
                self._spawn(self._load(model))
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._note_if_hopeless()
        if self.failure:
            raise StartupError(self.failure)

    async def close(self) -> None:
        self.drain()
        self.shut_down("The server is shutting down.")
        for model in self._models.values():
            if model.launch and model.phase == "loading":
                model.launch.kill()
        while self._tasks:
            await asyncio.wait(self._tasks)
        await asyncio.gather(*(self._stop_workers(model) for model in self._models.values()))
        self._busy_file.close()

    async def refresh(self) -> None:
        asked_at = time.monotonic()
        async with self._scanning:
            if self._catalog.folder is None or self._scanned_at > asked_at:
                return
            started = time.monotonic()
            present = await asyncio.to_thread(self._catalog.scan)
            paths = {each.config.model_path for each in present}
            for gone in self.offered[self._catalog.named_count :]:
                if gone.config.model_path not in paths and self._models[gone].phase == "out":
                    self._remove(self._models[gone])
            taken = {each.name for each in self.offered}  # a later commit waits until the loaded one has left
            new = [each for each in present if each.name not in taken]
            for listing in await asyncio.to_thread(self._catalog.read, new) if new else ():
                self._add(listing)
            self._scanned_at = started

    @contextlib.asynccontextmanager
    async def use(self, model: Offered[ServiceT]) -> AsyncIterator[ServiceT]:
        own = self._models[model]
        if model.service is not None and self._residency.may_enter(own):
            service, own.users, model.leaves_at = model.service, own.users + 1, None
        else:
            service = await self._wait_for(own)
        try:
            yield service
        finally:
            self._release(own)

    def keep_for(self, model: Offered[ServiceT], seconds: float) -> None:
        if model.service is not None:
            self._models[model].keep_alive = seconds
            self._advance()

    def require_ready(self) -> None:
        if self.failure is not None or self.draining:
            raise RequestError(self.failure or _DRAINING, 503)

    def drain(self) -> None:
        super().drain()
        for model in self._models.values():
            self._refuse(model, _DRAINING)

    def _add(self, listing: Listing) -> None:
        model: _Model[ServiceT] = _Model(offered=Offered(listing.config), listing=listing)
        self._models[model.offered] = model
        self._residency.residents.append(model)
        self.offered.append(model.offered)
        self._describe(model, listing)

    def _remove(self, model: _Model[ServiceT]) -> None:
        self._refuse(model, f"The model {model.offered.name!r} is no longer in the server's folder.")
        self._residency.residents.remove(model)
        self.offered.remove(model.offered)
        del self._models[model.offered]

    def _describe(self, model: _Model[ServiceT], listing: Listing) -> None:
        offered, model.listing = model.offered, listing
        offered.config, offered.failure = listing.config, None
        offered.memory_bytes = model.size = listing.memory_bytes
        if listing.footprint:
            offered.task, offered.context_length = listing.footprint.task, listing.footprint.context_length
        if listing.problem:
            self._fail(model, listing.problem)

    async def _wait_for(self, model: _Model[ServiceT]) -> ServiceT:
        """Returns with the caller counted among the model's users."""
        offered = model.offered
        async with model.reading:
            is_waiting_out = offered.failure and time.monotonic() < model.failed_at + _RETRY_SECONDS
            if model.phase == "out" and not (model.waiters or is_waiting_out):
                (listing,) = await asyncio.to_thread(self._catalog.read, [model.listing])
                self._describe(model, listing)
                self._note_if_hopeless()
                self.announce()
        self.require_ready()
        if offered.failure or offered not in self._models:
            raise RequestError(_cannot_load(offered), 503, "model")
        waiter: asyncio.Future[ServiceT] = asyncio.get_running_loop().create_future()
        if not model.waiters:
            self._residency.wanted.append(model)
        model.waiters.append(waiter)
        self._advance()
        try:
            await asyncio.wait([waiter], timeout=offered.config.queue_timeout)
            if not waiter.done():
                raise RequestError(f"The model {offered.name!r} did not load within --queue-timeout.", 503)
        except BaseException:
            if not waiter.done():
                model.waiters.remove(waiter)
                if not model.waiters:
                    self._residency.wanted.remove(model)
                self._advance()
            elif waiter.exception() is None:
                self._release(model)
            raise
        return waiter.result()

    def _release(self, model: _Model[ServiceT]) -> None:
        model.users -= 1
        model.last_used = time.monotonic()
        if not model.users:
            self._advance()

    def _advance(self) -> None:
        """Call it after any change."""
        if self._timer is not None:
            self._timer.cancel()
        if self.draining:
            return
        now = time.monotonic()
        moves = self._residency.advance(now)
        for model in self._models.values():
            if model in moves.unload:
                service, model.offered.service = model.offered.service, None
                assert service is not None
                service.frontend.shut_down(f"The model {model.offered.name!r} was unloaded.")
                service.frontend.monitor.close()
                self._spawn(self._unload(model))
            elif model in moves.load:
                self._spawn(self._load(model))
            elif model in moves.refuse:
                message = "the memory is held by models that are paused, asleep or changed, and so must stay"
                self._refuse(model, f"There is no room for the model {model.offered.name!r}: {message}.")
            elif self._residency.may_enter(model):
                self._admit(model)
            expiry = self._residency.expiry(model)
            model.offered.leaves_at = None if expiry is None else time.time() + expiry - now
        if moves.again_at is not None:
            self._timer = asyncio.get_running_loop().call_later(
                moves.again_at - now, self._advance, context=contextvars.Context()
            )

    def _admit(self, model: _Model[ServiceT]) -> None:
        assert model.offered.service is not None
        for waiter in self._take_waiters(model):
            model.users += 1
            waiter.set_result(model.offered.service)

    def _refuse(self, model: _Model[ServiceT], reason: str) -> None:
        for waiter in self._take_waiters(model):
            waiter.set_exception(RequestError(reason, 503, "model"))

    def _take_waiters(self, model: _Model[ServiceT]) -> list[asyncio.Future[ServiceT]]:
        waiters, model.waiters = model.waiters, []
        if waiters:
            self._residency.wanted.remove(model)
        return waiters

    async def _load(self, model: _Model[ServiceT]) -> None:
        offered, started = model.offered, time.monotonic()
        offered.is_loading = True
        try:
            offered.service = await self._start_workers(model)
        except Exception as error:
            if not isinstance(error, StartupError):
                _log.exception("Loading the model %r failed unexpectedly.", offered.name)
            await self._stop_workers(model)
            model.phase = "out"
            if not self.draining:
                self._fail(model, str(error))
        else:
            frontend = offered.service.frontend
            model.phase, model.last_used = "in", time.monotonic()
            model.is_pinned = partial(_is_changed, frontend, frontend.control.state)
            frontend.health.watchers.append(partial(self._on_health, model))
            _log.info(
                "Loaded %r in %.1f s, with up to %.2f GB.",
                offered.name,
                model.last_used - started,
                model.size / 1e9,
            )
            if self.draining:
                frontend.shut_down(_DRAINING)
            self._admit(model)  # now, or it could leave again before it has served
        offered.is_loading = False
        self._note_if_hopeless()
        self.announce()
        self._advance()

    async def _start_workers(self, model: _Model[ServiceT]) -> ServiceT:
        config = model.offered.config
        taken = {slot for other in self._models.values() for slot in other.busy_slots}
        model.busy_slots = [slot for slot in range(_BUSY_SLOTS) if slot not in taken][: config.dp_size]
        if self.draining:
            raise StartupError(_DRAINING)
        if len(model.busy_slots) < config.dp_size:
            raise StartupError(f"A server runs at most {_BUSY_SLOTS} workers.")
        process = WorkerProcess()
        try:
            launch = model.launch = Launch(process, config, self._busy_file.name, model.busy_slots)
        except BaseException:
            process.stop()
            raise
        overdue = asyncio.get_running_loop().call_later(SILENT_SECONDS, launch.kill)
        try:
            await asyncio.to_thread(launch.wait)
        finally:
            overdue.cancel()
        frontend = launch.frontend()
        try:
            return await self._open_service(frontend)
        except BaseException:
            frontend.shut_down("The model could not be loaded.")
            frontend.monitor.close()
            raise

    async def _unload(self, model: _Model[ServiceT]) -> None:
        model.is_pinned = lambda: False
        await self._stop_workers(model)
        gc.collect()  # the frontend's parts refer to one another, and one of them is a large tokenizer
        trim_heap()
        model.phase = "out"
        _log.info("Unloaded %r.", model.offered.name)
        self.announce()
        self._advance()

    async def _stop_workers(self, model: _Model[ServiceT]) -> None:
        launch, model.launch = model.launch, None
        if launch is not None:
            await asyncio.to_thread(launch.close)
        for slot in model.busy_slots:
            self._busy_file.seek(slot)
            self._busy_file.write(b"\0")
        model.busy_slots = []

    def _on_health(self, model: _Model[ServiceT]) -> None:
        """A model whose workers cannot be restarted gives up its memory. A later request loads it afresh."""
        service = model.offered.service
        if (
            service
            and (reason := service.frontend.health.failure)
            and not (self.draining or model.must_leave)
        ):
            model.must_leave = True
            self._fail(model, reason)
            self._note_if_hopeless()
            asyncio.get_running_loop().call_soon(self._advance)
        self.announce()

    def _fail(self, model: _Model[ServiceT], reason: str) -> None:
        model.offered.failure, model.failed_at = reason, time.monotonic()
        _log.error("%s", _cannot_load(model.offered))
        self._refuse(model, _cannot_load(model.offered))

    def _note_if_hopeless(self) -> None:
        """A folder may yet get a model that works."""
        if self._catalog.folder is None and all(model.failure for model in self.offered):
            self.failure = f"No model can be served. {self.offered[0].failure}"

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Outside the context of the call that happened to cause it."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _is_changed(frontend: Frontend, at_start: DesiredState) -> bool:
    control = frontend.control
    is_updating = control.busy or control.weights.is_collecting or control.weights.is_deferring
    return is_updating or control.trainers.is_joined or control.state != at_start


def _cannot_load(model: Offered[Any]) -> str:
    return f"The model {model.name!r} cannot be served. {model.failure or 'Its files are gone.'}"
