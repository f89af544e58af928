"""Joins the sources and destinations of pages to the scheduler. All of it runs on the step's thread."""

from collections.abc import Callable
from time import monotonic

from tokenloom._models.loader import LoadedModel
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.control import RefuseRooms
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.placement import Placement
from tokenloom._protocol.worker import Finish, Submit
from tokenloom._scheduler.sequence import Sequence
from tokenloom._worker.commands import Commands
from tokenloom._worker.control import Control
from tokenloom._worker.pages.incoming import Buffer, IncomingPages
from tokenloom._worker.pages.pool import Pool
from tokenloom._worker.pages.split.decode import DecodeSide
from tokenloom._worker.pages.split.prefill import PrefillSide
from tokenloom._worker.pages.tiers.tier import Tier
from tokenloom._worker.served_weights import Weights
from tokenloom._worker.stepping.stepper import Stepper
from tokenloom._worker.wake_timer import WakeTimer

_EXIT_SECONDS = 5.0


class PageTransfers:
    """The scheduler's `Supplier` and the stepper's `Transfers`."""

    def __init__(
        self,
        config: EngineConfig,
        placement: Placement,
        model: LoadedModel,
        stepper: Stepper,
        weights: Weights,
        wake: Callable[[], None],
    ) -> None:
        mode = config.disaggregation_mode
        if model.pooler and mode != "null":
            raise StartupError("disaggregation_mode needs a model that generates text.")
        if model.pooler and not model.pooler.is_causal:
            raise StartupError(
                "enable_hierarchical_cache needs a model that keeps KV, and an encoder does not."
            )
        self._stepper = stepper
        self._scheduler = stepper.scheduler
        self._wake = wake
        self._timer = WakeTimer(wake)
        self._pool = pool = Pool(config, model.numerics, stepper, weights)
        self._incoming: dict[int, IncomingPages] = {}
        self._measured = stepper.last_chunks
        self._settled_at = 0.0
        buffer = Buffer(pool.batch_pages, wake)
        self._prefill = (
            PrefillSide(config, placement.replica, pool, stepper, wake) if mode == "prefill" else None
        )
        self._decode = DecodeSide(config, pool, buffer) if mode == "decode" else None
        self._side = self._prefill or self._decode
        pool_pages = model.page_count // (1 + model.groups.window_pages)
        self._tier = (
            Tier(config, pool, pool_pages, buffer, wake, placement.is_restart)
            if config.enable_hierarchical_cache
            else None
        )
        self._storage = self._tier.storage if self._tier else None

    @property
    def port(self) -> int | None:
        return self._prefill.listener.port if self._prefill else None

    def register(self, commands: Commands, control: Control) -> None:
        self._stepper.transfers = self._scheduler.exchange.supplier = self
        if self._prefill:
            commands.on(RefuseRooms, self._prefill.refuse)
        if self._side:
            control.load_sections["disaggregation"] = self._side.load
        if self._tier:
            self._scheduler.watch(self._tier)
            control.load_sections["hicache"] = self._tier.load

    def submitted(self, request: Submit) -> None:
        if self._side:
            self._side.submitted(request)

    def ended(self, sequence_id: int, finish: Finish) -> None:
        if self._side:
            self._side.ended(sequence_id, finish)

    def may_supply(self, sequence: Sequence, first_page: int) -> bool:
        if self._decode and self._decode.may_supply(sequence):
            return True
        return self._tier is not None and self._tier.may_supply(sequence, first_page)

    def start(self, sequence: Sequence, first_page: int) -> None:
        if self._decode and self._decode.may_supply(sequence):
            self._incoming[sequence.id] = self._decode.start(sequence, first_page)
        elif self._tier:
            self._incoming[sequence.id] = self._tier.start(sequence, first_page)

    def cancel(self, sequence: Sequence) -> None:
        if (incoming := self._incoming.pop(sequence.id, None)) is not None:
            incoming.cancel()
            if self._decode and not incoming.is_cached:
                self._decode.interrupted(sequence.id)

    def flush(self) -> None:
        if self._storage:
            self._storage.clear()

    def finish(self) -> None:
        """The worker is about to exit. From any thread."""
        if self._storage:
            self._storage.drain(_EXIT_SECONDS)

    def settle(self) -> None:
        now = monotonic()
        if self._tier and (chunks := self._stepper.last_chunks) is not self._measured:
            self._measured = chunks
            rows = [len(chunk.tokens) for chunk in chunks]
            if max(rows, default=0) >= PAGE_TOKENS:  # a step that read a prompt
                self._tier.costs.compute.add(now - self._settled_at, sum(rows) / PAGE_TOKENS)
        if self._incoming:
            self._take_pages(now)
        if self._prefill:
            self._prefill.settle(now)
        if self._storage:
            self._storage.save()
        self._settled_at = monotonic()

    def _take_pages(self, now: float) -> None:
        spare = self._pool.batch_pages
        for sequence_id, incoming in list(self._incoming.items()):
            is_closed = incoming.is_closed  # read first: its pages came before it
            if spare and len(incoming):
                if not (written := self._write(sequence_id, incoming, spare)):
                    self._conclude(sequence_id, incoming, "this worker has no memory for its pages")
                    continue
                spare -= written
            if len(incoming):
                self._wake()
            elif is_closed or incoming.deadline <= now:
                if is_closed and incoming.state is not None:
                    for pages in self._scheduler.vacant_states(sequence_id):
                        self._pool.write_state(pages, incoming.state)
                    self._scheduler.fill_state(sequence_id, incoming.is_cached)
                self._conclude(
                    sequence_id, incoming, incoming.shortfall if is_closed else "it did not answer in time"
                )
        if self._incoming:
            self._timer.wake_by(min(incoming.deadline for incoming in self._incoming.values()))

    def _write(self, sequence_id: int, incoming: IncomingPages, limit: int) -> int:
        exchange = self._scheduler.exchange
        if not (pages := exchange.vacant_pages(sequence_id, min(limit, len(incoming)))):
            return 0
        sequence = exchange.receiving[sequence_id]
        contents, started = incoming.take(len(pages)), monotonic()
        window = self._pool.window_of(sequence, sequence.computed // PAGE_TOKENS, len(pages))
        self._pool.write(pages, window, contents)
        if self._tier:
            self._tier.costs.write.add(monotonic() - started, len(contents))
        if self._decode and not incoming.is_cached:
            self._decode.count(len(contents))
        self._scheduler.fill(sequence_id, len(contents), incoming.is_cached)
        return len(contents)

    def _conclude(self, sequence_id: int, incoming: IncomingPages, shortfall: str | None) -> None:
        self._incoming.pop(sequence_id).cancel()
        if self._decode and not incoming.is_cached:
            self._decode.finished(sequence_id, shortfall)
        if incoming.refusal is not None:
            self._stepper.fail(sequence_id, incoming.refusal)
        else:
            self._scheduler.stop_receiving(sequence_id)
