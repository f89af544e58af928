"""The scheduler's share of the configuration, checked and with its defaults filled in."""

import sys
from typing import NamedTuple

from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.settings import (
    DEFAULT_CHUNK_TOKENS,
    DEFAULT_LONG_PARTIAL_PREFILLS,
    DEFAULT_LONG_PROMPT_TOKENS,
)

_NO_LIMIT = sys.maxsize
_MINIMUMS = {
    "max_running_requests": 1,
    "max_num_partial_prefills": 1,
    "max_long_partial_prefills": 1,
    "long_prefill_token_threshold": 0,
    "max_queued_requests": 0,
}


class Settings(NamedTuple):
    policy: str
    cache_prefixes: bool
    max_running: int
    prompt_budget: int
    max_partial: int
    max_long_partial: int
    long_threshold: int
    max_queued: int
    queue_timeout: float | None
    paces_prompts: bool = False  # while streams run, a step reads as many tokens as keep them smooth
    whole_prompts: bool = False
    max_adapters: int | None = None

    @property
    def siblings(self) -> int:
        """How many samples of one prompt start together, and keep their places against another call."""
        return max(self.max_running // 8, 1)

    def for_encoder(self) -> "Settings":
        """An encoder keeps no KV, so each prompt is read in one step, and its pages are only counted."""
        return self._replace(cache_prefixes=False, whole_prompts=True)

    @classmethod
    def from_config(cls, config: EngineConfig) -> "Settings":
        _check(config)
        chunk = config.chunked_prefill_size
        return cls(
            policy=config.schedule_policy,
            cache_prefixes=not config.disable_radix_cache,
            max_running=config.max_running_requests,
            prompt_budget=_NO_LIMIT if chunk == -1 else chunk or DEFAULT_CHUNK_TOKENS,
            paces_prompts=chunk is None,
            max_partial=config.max_num_partial_prefills or _NO_LIMIT,
            # Long prompts read side by side would all finish late; one at a time, only the last does.
            max_long_partial=config.max_long_partial_prefills or DEFAULT_LONG_PARTIAL_PREFILLS,
            long_threshold=config.long_prefill_token_threshold or DEFAULT_LONG_PROMPT_TOKENS,
            max_queued=_NO_LIMIT if config.max_queued_requests is None else config.max_queued_requests,
            queue_timeout=config.queue_timeout,
            max_adapters=config.max_loras_per_batch,
        )


def _check(config: EngineConfig) -> None:
    for name, minimum in _MINIMUMS.items():
        value = getattr(config, name)
        if value is not None and value < minimum:
            raise StartupError(f"{name} must be at least {minimum}, not {value}.")
    if (chunk := config.chunked_prefill_size) is not None and chunk < 1 and chunk != -1:
        raise StartupError(f"chunked_prefill_size must be at least 1, or -1 for no limit, not {chunk}.")
    if config.queue_timeout is not None and not config.queue_timeout > 0:
        raise StartupError(f"queue_timeout must be above 0 seconds, not {config.queue_timeout}.")
    partial, long_partial = config.max_num_partial_prefills, config.max_long_partial_prefills
    if partial is not None and long_partial is not None and long_partial > partial:
        raise StartupError(
            f"max_long_partial_prefills ({long_partial}) cannot exceed max_num_partial_prefills ({partial})."
        )
