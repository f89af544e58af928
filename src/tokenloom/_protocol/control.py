"""Commands that a `Call` takes to every worker, and their answers.

A command states where to be, not what to change, so repeating one does no harm.
"""

from typing import Any, Literal

import msgspec

PauseMode = Literal["abort", "wait", "retract", "in_place"]
MemoryPart = Literal["weights", "kv_cache"]


class Command(msgspec.Struct, tag=True, frozen=True, omit_defaults=True):
    """A feature derives its own commands from this, and gives the worker's `Commands` a handler for each."""


class FlushCache(Command, frozen=True):
    pass


class GetLoad(Command, frozen=True):
    """Answered with a `Load`."""


class Load(msgspec.Struct, kw_only=True):
    """One rank's work and memory, under SGLang's names."""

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
    cache_hit_rate: float  # of recent prompt tokens
    memory: dict[str, float]  # weight_gb, kv_cache_gb, graph_gb, token_capacity
    queues: dict[str, int]  # waiting, grammar, paused, retracted
    speculative: dict[str, float] | None = None  # accept_length, accept_rate
    lora: dict[str, float] | None = None  # slots_used, slots_total, utilization
    disaggregation: dict[str, Any] | None = None
