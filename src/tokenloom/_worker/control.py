"""The worker's handlers for the control commands."""

from collections.abc import Callable
from time import monotonic
from typing import Any, cast

from msgspec.structs import replace

from tokenloom._backends.runner import QueueingRunner
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.control import (
    AwaitDrain,
    CheckTensors,
    CommitWeights,
    Configure,
    Continue,
    DiscardWeights,
    FlushCache,
    GetLoad,
    GetTensorDigests,
    Load,
    MemoryPart,
    Pause,
    PauseMode,
    PrepareWeights,
    SetReleased,
    WeightsInfo,
)
from tokenloom._protocol.drafting import drafter_needs
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._scheduler.settings import Settings
from tokenloom._worker.adapters import Adapters
from tokenloom._worker.commands import Commands, Later
from tokenloom._worker.served_weights import Weights
from tokenloom._worker.stepping.stepper import Stepper

_GIB = 1 << 30


class Control:
    def __init__(
        self, config: EngineConfig, replica: int, stepper: Stepper, weights: Weights, adapters: Adapters
    ) -> None:
        self.load_sections: dict[str, Callable[[], Any]] = {}  # the fields of `Load` that features fill in
        self._config = config
        self._replica = replica
        self._stepper = stepper
        self._weights = weights
        self._adapters = adapters
        self._paused: PauseMode | None = None
        self._released: frozenset[MemoryPart] = frozenset()
        if drafter_needs(config).drafts:
            self.load_sections["speculative"] = stepper.throughput.speculation

    def register(self, commands: Commands) -> None:
        commands.on(Pause, self._pause)
        commands.on(AwaitDrain, lambda _: Later(self._is_drained))
        commands.on(Continue, self._continue)
        commands.on(SetReleased, self._set_released)
        commands.on(FlushCache, self._flush)
        commands.on(Configure, self._configure)
        commands.on(GetLoad, self._load)
        commands.on(PrepareWeights, self._prepare)
        commands.on(CommitWeights, self._weights.commit)
        commands.on(DiscardWeights, self._weights.discard)
        commands.on(CheckTensors, self._weights.check_tensors)
        commands.on(GetTensorDigests, self._weights.tensor_digests)

    def _pause(self, command: Pause) -> None:
        if command.mode == "abort":
            self._stepper.abort_under_way()
        elif command.mode == "retract":
            self._stepper.scheduler.retract_all()
        self._paused = command.mode
        self._set_gates()

    def _is_drained(self) -> bool:
        if self._paused is not None and not self._stepper.under_way:
            return True
        if self._paused != "wait" or self._released:
            raise RequestError("The wait has ended: another call keeps the engine from draining.", 409)
        return False

    def _continue(self, command: Continue) -> None:
        self._paused = None
        self._set_gates()

    def _set_gates(self) -> None:
        has_memory = not self._released
        self._stepper.set_gates(
            admits=has_memory and self._paused is None, steps=has_memory and self._paused in (None, "wait")
        )

    def _set_released(self, command: SetReleased) -> WeightsInfo:
        weights = self._weights
        if "weights" in command.parts:
            weights.release()  # and the KV, which lives in the same runners
        elif not weights.is_loaded:
            try:
                weights.reload()
            except StartupError:
                # Trainers resume the weights, update them, and then resume the KV, which tries again.
                if not command.parts:
                    raise
        elif "kv_cache" in command.parts:
            self._release_kv()
        weights.return_memory()
        self._released = command.parts
        self._set_gates()
        return weights.info()

    def _release_kv(self) -> None:
        self._stepper.scheduler.retract_all()
        self._stepper.scheduler.flush(despite_waiting=True)
        self._stepper.executor.release_kv()

    def _prepare(self, command: PrepareWeights) -> str:
        if self._config.device == "cuda" and self._weights.is_loaded:
            if self._released or self._paused not in (None, "wait"):
                self._release_kv()  # which makes room, and no KV would outlive the commit
            else:
                cast(QueueingRunner, self._stepper.executor.runner).take_kv()  # steps may run meanwhile
        return self._weights.prepare(command)

    def _flush(self, command: FlushCache) -> None:
        if not self._stepper.flush():
            raise RequestError("The cache was not flushed because requests are running or waiting.")

    def _configure(self, command: Configure) -> None:
        self._stepper.scheduler.configure(Settings.from_config(replace(self._config, **command.settings)))

    def _load(self, command: GetLoad) -> Load:
        stepper, weights = self._stepper, self._weights
        usage = stepper.scheduler.usage()
        unscheduled = sum(len(request.prompt) for request, _ in stepper.held.values())
        queues = {
            "waiting": usage.waiting - usage.retracted,
            "grammar": stepper.compiling,
            "paused": len(stepper.held),
            "retracted": usage.retracted,
        }
        # A page of any group counts as its share of the tokens that the pool is sized for.
        capacity = weights.pool.blocks * PAGE_TOKENS
        used = usage.used_pages * capacity // usage.page_count
        return Load(
            dp_rank=self._replica,
            num_running_reqs=usage.running,
            num_waiting_reqs=sum(queues.values()),
            num_waiting_uncached_tokens=usage.waiting_uncached_tokens + unscheduled,
            num_used_tokens=used,
            num_total_tokens=used + usage.waiting_tokens + unscheduled,
            num_cached_tokens=usage.cached_pages * capacity // usage.page_count,
            max_total_num_tokens=capacity,
            max_running_requests=usage.max_running,
            token_usage=used / capacity,
            utilization=max(used / capacity, min(usage.running / usage.max_running, 1.0)),
            gen_throughput=stepper.throughput.tokens_per_second(monotonic()),
            cache_hit_rate=usage.cache_hit_rate,
            memory={
                "weight_gb": weights.size / _GIB if weights.is_loaded else 0.0,
                "kv_cache_gb": 0.0 if self._released else usage.page_count * weights.page_bytes / _GIB,
                "graph_gb": 0.0,
                "token_capacity": capacity,
            },
            queues=queues,
            lora=self._adapters.usage(stepper.scheduler.sequences.values(), self._config.max_loras_per_batch),
            **{name: section() for name, section in self.load_sections.items()},
        )
