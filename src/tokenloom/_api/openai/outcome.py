"""How a choice ended and what the reply cost: the parts that both kinds of completion share."""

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

    def conclude(self, delta: Delta) -> None:
        if delta.finish is not None:
            self.finish_reason = delta.finish.type
            self.matched_stop = delta.finish.matched
            self.seed = delta.seed
            self.weight_version = delta.weight_version
            self.dp_rank = delta.dp_rank
            self.timings = delta.timings
            self.hidden_states = delta.hidden_states[-1] if delta.hidden_states else None


class Metadata(msgspec.Struct):
    weight_version: str  # of the first choice or input


class PromptTokensDetails(msgspec.Struct):
    cached_tokens: int


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class UsageCounter:
    """A prompt counts once, however many samples it has."""

    def __init__(self, options: Options) -> None:
        wanted = options.stream_options
        self.in_last_event = bool(wanted and wanted.include_usage)
        self.in_every_event = bool(wanted and wanted.continuous_usage_stats)
        self._samples = options.n
        self._seen_prompts: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def add(self, delta: Delta) -> None:
        self._completion_tokens += len(delta.tokens)
        prompt = delta.index // self._samples
        if prompt not in self._seen_prompts:
            self._seen_prompts.add(prompt)
            self._prompt_tokens += len(delta.prompt_ids)
            self._cached_tokens += delta.cached_tokens

    def total(self) -> Usage:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return Usage(prompt, completion, prompt + completion, PromptTokensDetails(self._cached_tokens))
