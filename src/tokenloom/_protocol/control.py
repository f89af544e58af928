"""Commands that a `Call` takes to every worker, and their answers.

A command states where to be, not what to change, so repeating one does no harm.
"""

from typing import Annotated, Any, Literal

import msgspec

PauseMode = Literal["abort", "wait", "retract", "in_place"]
MemoryPart = Literal["weights", "kv_cache"]

LIVE_SETTINGS = (
    "max_running_requests",
    "chunked_prefill_size",
    "schedule_policy",
    "max_num_partial_prefills",
    "max_long_partial_prefills",
    "long_prefill_token_threshold",
    "max_queued_requests",
    "queue_timeout",
)
"""The fields of `EngineConfig` that can change while requests run."""


class Command(msgspec.Struct, tag=True, frozen=True, omit_defaults=True):
    """A feature derives its own commands from this, and gives the worker's `Commands` a handler for each."""


class FlushCache(Command, frozen=True):
    pass


class Pause(Command, frozen=True):
    """New requests wait. `mode` says what becomes of the others."""

    mode: PauseMode


class AwaitDrain(Command, frozen=True):
    """Answered once the requests that were under way at the pause have ended."""


class Continue(Command, frozen=True):
    pass


class Configure(Command, frozen=True):
    settings: dict[str, Any]  # all of `LIVE_SETTINGS` that differ from those at the start


class SetReleased(Command, frozen=True):
    """These parts are given back to the system, and the others held. Answered with a `WeightsInfo`."""

    parts: frozenset[MemoryPart]


class PrepareWeights(Command, frozen=True):
    """Load and check weights beside those that serve. Answered with their identity."""

    folder: str
    overlays: tuple[str, ...] = ()  # safetensors files whose tensors replace the folder's
    # If given, only these tensors change: the files of the rest must be as they were when loaded.
    changed: tuple[str, ...] | None = None


class CommitWeights(Command, frozen=True):
    """Serve the prepared weights, if there are any, and name them. Answered with a `WeightsInfo`."""

    version: str
    identity: str  # of the weights that `version` names; any others are served under another version
    abort: bool = False  # end the requests under way, which are otherwise recomputed


class DiscardWeights(Command, frozen=True):
    """Drop the prepared weights, if there are any."""


class WeightsInfo(msgspec.Struct):
    version: str
    identity: str  # changes with any file that the weights are read from
    retracted: int = 0  # requests that the command interrupted


class RefuseRooms(Command, frozen=True):
    """The prefill legs of these rooms were refused before they reached a worker."""

    rooms: list[int]
    message: str
    status: int


class GetLoad(Command, frozen=True):
    """Answered with a `Load`."""


class Load(msgspec.Struct, kw_only=True):
    """One replica's work and memory, under SGLang's names."""

    dp_rank: int = 0
    num_running_reqs: int
    num_waiting_reqs: int  # the sum of `queues`
    num_waiting_uncached_tokens: int
    num_used_tokens: int  # in the pages of running requests
    num_total_tokens: int  # the same, plus the tokens of waiting requests
    num_cached_tokens: int  # in pages that only the prefix cache holds
    max_total_num_tokens: int
    max_running_requests: int
    token_usage: float
    utilization: float
    gen_throughput: float  # tokens a second, lately
    cache_hit_rate: float  # of all prompt tokens so far
    memory: dict[str, int | float]  # weight_gb, kv_cache_gb, graph_gb, token_capacity
    queues: dict[str, int]  # waiting, grammar, paused, retracted
    speculative: dict[str, float] | None = None  # accept_length, accept_rate
    lora: dict[str, int | float] | None = None  # slots_used, slots_total, utilization
    disaggregation: dict[str, Any] | None = None
    hicache: dict[str, int | float] | None = None


class LoadAdapter(Command, frozen=True):
    """Carries the files themselves, so that a worker needs no access to them, now or after a restart."""

    digest: str
    config: str  # adapter_config.json
    weights: bytes  # adapter_model.safetensors


class UnloadAdapter(Command, frozen=True):
    """Answered once the last request that has the adapter has ended, or the adapter is loaded again."""

    digest: str


_Name = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}\Z")]  # part of a file's name


class StartProfile(Command, frozen=True, forbid_unknown_fields=True):
    output_dir: str
    profile_id: _Name
    profile_prefix: _Name | None = None
    activities: tuple[str, ...] = ("CPU",)
    start_step: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0  # steps to let pass first
    num_steps: Annotated[int, msgspec.Meta(ge=1, le=2**62)] | None = None
    profile_by_stage: bool = False
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Command, frozen=True):
    """Answered with the paths of the files, also if the profile has ended by itself."""
