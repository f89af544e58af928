"""How a choice ended and what the reply cost: the parts that both kinds of completion share."""

from typing import Any

import msgspec

from tokenloom._api.openai.options import Options
from tokenloom._protocol.generation import Delta
from tokenloom._protocol.worker import Timings


class Outcome(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The base of every kind of choice. Its optional fields are set once the choice has ended."""

    index: int
    finish_reason: str | None
    matched_stop: int | str | None = None
    seed: int | None = None
    weight_version: str | None = None
    dp_rank: int | None = None
    timings: Timings | None = None
    hidden_states: list[float] | None = None
    receipt: dict[str, Any] | None = None
    token_ids: list[int] | None = None  # on request, and in a stream those that are new

    def conclude(self, delta: Delta) -> None:
        if delta.finish is not None:
            self.finish_reason = delta.finish.type
            self.matched_stop = delta.finish.matched
            self.seed = delta.seed
            self.weight_version = delta.weight_version
            self.dp_rank = delta.dp_rank
            self.timings = delta.timings
            self.receipt = delta.receipt
            self.hidden_states = list(delta.hidden_states[-1]) if delta.hidden_states else None


class Metadata(msgspec.Struct):
    weight_version: str  # of the first choice or input


class PromptTokensDetails(msgspec.Struct):
    cached_tokens: int


class CompletionTokensDetails(msgspec.Struct, omit_defaults=True):
    reasoning_tokens: int | None = None
    accepted_prediction_tokens: int | None = None
    rejected_prediction_tokens: int | None = None


class Usage(msgspec.Struct, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails | None = None


class UsageCounter:
    """A prompt counts once, however many samples it has."""

    def __init__(self, options: Options) -> None:
        wanted = options.stream_options
        self.in_last_event = bool(wanted and wanted.include_usage)
        self.in_every_event = bool(wanted and wanted.continuous_usage_stats)
        self._samples = options.n
        self._seen_prompts: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        self._reasoning_tokens: dict[int, int] = {}  # by reply
        self._has_prediction = options.prediction is not None
        self._accepted = self._rejected = 0

    def add(self, delta: Delta, reasoning_tokens: int | None = None) -> None:
        """A chat gives the reply's `reasoning_tokens` so far."""
        if reasoning_tokens is not None:
            self._reasoning_tokens[delta.index] = reasoning_tokens
        if delta.prediction is not None:
            self._accepted += delta.prediction.accepted
            self._rejected += delta.prediction.rejected
        self._completion_tokens += len(delta.tokens)
        prompt = delta.index // self._samples
        if prompt not in self._seen_prompts:
            self._seen_prompts.add(prompt)
            self._prompt_tokens += len(delta.prompt_ids)
            self._cached_tokens += delta.cached_tokens

    def total(self) -> Usage:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        usage = Usage(prompt, completion, prompt + completion, PromptTokensDetails(self._cached_tokens))
        if self._reasoning_tokens or self._has_prediction:
            usage.completion_tokens_details = CompletionTokensDetails(
                sum(self._reasoning_tokens.values()) if self._reasoning_tokens else None,
                *((self._accepted, self._rejected) if self._has_prediction else ()),
            )
        return usage
