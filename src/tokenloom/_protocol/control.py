"""The commands that a `Call` takes to every worker, and their answers.

A command states where to be, not what to change, so repeating one does no harm.
"""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

PauseMode = Literal["abort", "wait", "retract", "in_place"]
MemoryPart = Literal["weights", "kv_cache"]
_FileNamePart = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}\Z")]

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


class WeightsInfo(msgspec.Struct):
    version: str
    identity: str  # a hash of their content and their config
    retracted: int = 0  # the number of requests that the command interrupted
    has_tower: bool = True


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


class Command(msgspec.Struct, tag=True, frozen=True, omit_defaults=True):
    """A subclass's fields go to the workers. The traits below tell the cluster how to treat it."""

    answer_type: ClassVar[Any] = Any
    """The type of each replica's answer."""

    succeeds_if: ClassVar[Literal["all", "any", "any_with_same_weights"]] = "all"
    """Which replicas must accept the command.

    The last choice is for a command that cannot be undone and is answered with a `WeightsInfo`. A replica
    that refuses it, or that ends up with other weights than the rest, is restarted.
    """

    waits_for_requests: ClassVar[bool] = False
    """Whether it is answered only when requests have ended, so that a late answer is no fault."""

    waits_for_moved_replies: ClassVar[bool] = False
    """Whether it is asked again while any reply is unfinished, since a reply can move between replicas."""

    waits_for_restarts: ClassVar[bool] = False
    """Whether it is held back while a restarted worker is being brought to the desired state."""

    delays_steps: ClassVar[bool] = False
    """Whether a worker may take so long over it that the watchdog must allow for the silence."""

    empties_cache: ClassVar[bool] = False
    """Whether the router must forget which prefixes each replica has."""

    @property
    def state_key(self) -> str | None:
        """The part of the desired state that the command sets, or None if it has no lasting effect.

        A restarted worker is sent the last successful command with each key.
        """
        return None

    @property
    def aborts_requests(self) -> bool:
        """Whether it ends the requests that are under way."""
        return False

    @property
    def wanted_identity(self) -> str | None:
        """The weights to keep if replicas disagree. By default they are those of the first to accept."""
        return None


class FlushCache(Command, frozen=True):
    empties_cache = True


class Pause(Command, frozen=True):
    """Makes new requests wait. `mode` says what becomes of the others."""

    mode: PauseMode

    state_key = "pause"

    @property
    def aborts_requests(self) -> bool:
        return self.mode == "abort"


class AwaitDrain(Command, frozen=True):
    """Is answered once the requests that were under way at the pause have ended."""

    waits_for_requests = True
    waits_for_moved_replies = True


class Continue(Command, frozen=True):
    state_key = "pause"


class Configure(Command, frozen=True):
    settings: dict[str, Any]  # all of `LIVE_SETTINGS` that differ from those at the start

    state_key = "settings"


class SetReleased(Command, frozen=True):
    """Gives these parts of the memory back to the system, and takes up the others again."""

    parts: frozenset[MemoryPart]

    state_key = "memory"
    answer_type = WeightsInfo
    succeeds_if = "any_with_same_weights"
    delays_steps = True
    empties_cache = True


class PrepareWeights(Command, frozen=True):
    """Loads and checks new weights beside those that serve, and is answered with their identity."""

    folder: str
    overlays: tuple[str, ...] = ()  # safetensors files whose tensors replace the folder's
    # If this is given, only these tensors change, and the files of the rest must be as they were.
    changed: tuple[str, ...] | None = None

    state_key = "weights"
    answer_type = str
    delays_steps = True
    # A restarted worker reads weights no faster than the others, so it could never overtake a run of updates.
    waits_for_restarts = True


class CheckTensors(Command, frozen=True):
    """Checks tensors that a later `PrepareWeights` will bring, and loads nothing."""

    files: dict[str, str]  # by the tensor's name
    earlier: tuple[str, ...] = ()  # the files of those that have been checked already

    delays_steps = True


class GetTensorDigests(Command, frozen=True):
    """Is answered with a digest of each tensor in use, by name."""

    answer_type = dict[str, str]


class CommitWeights(Command, frozen=True):
    """Serves the prepared weights, if there are any, and names the weights that serve."""

    version: str
    identity: str  # of the weights that `version` names; any others are served under another version
    abort: bool = False  # end the requests under way, which are otherwise recomputed

    state_key = "weights"
    answer_type = WeightsInfo
    succeeds_if = "any_with_same_weights"
    delays_steps = True
    empties_cache = True

    @property
    def aborts_requests(self) -> bool:
        return self.abort

    @property
    def wanted_identity(self) -> str:
        return self.identity


class DiscardWeights(Command, frozen=True):
    """Drops the prepared weights, if there are any."""

    state_key = "weights"
    delays_steps = True


class _AdapterCommand(Command, frozen=True):
    digest: str  # a worker knows an adapter only by the digest of its content

    @property
    def state_key(self) -> str:
        return f"adapter:{self.digest}"


class LoadAdapter(_AdapterCommand, frozen=True):
    """Carries the files themselves, so that a worker needs no access to them, now or after a restart."""

    config: str  # adapter_config.json
    weights: bytes  # adapter_model.safetensors


class UnloadAdapter(_AdapterCommand, frozen=True):
    """Is answered once the last request that has the adapter has ended, or the adapter is loaded again."""

    waits_for_requests = True


class RefuseRooms(Command, frozen=True):
    """Says that the prefill requests for these bootstrap rooms were refused before they reached a worker."""

    rooms: list[int]
    message: str
    status: int


class GetLoad(Command, frozen=True):
    answer_type = Load


class StartProfile(Command, frozen=True, forbid_unknown_fields=True):
    output_dir: str
    profile_id: _FileNamePart
    profile_prefix: _FileNamePart | None = None
    activities: tuple[str, ...] = ("CPU",)
    start_step: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0  # steps to let pass first
    num_steps: Annotated[int, msgspec.Meta(ge=1, le=2**62)] | None = None
    profile_by_stage: bool = False
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Command, frozen=True):
    """Is answered with the paths of the files, even if the profile has ended by itself."""

    answer_type = list[str]
    succeeds_if = "any"  # a restarted worker has no profile to stop
