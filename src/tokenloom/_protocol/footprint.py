"""What a model's headers tell: its kind, and the memory that serving it takes."""

from bisect import bisect_right
from typing import Literal

import msgspec

from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig

ModelTask = Literal["generate", "embed", "classify", "rerank"]

SERVER_BYTES = 45_000_000  # the serving process, before it has any model
# The prefix cache grows until the pool is full, so by default it leaves most memory to other work.
KV_SHARE_OF_FREE_MEMORY = 0.4
# A pool that is sized in tokens gets further states, or its sequences would run one at a time.
LEAST_FURTHER_STATES, _MOST_FURTHER_STATES = 3, 32
_BLOCKS_FOR_EACH_STATE = 8


def further_states(blocks: int) -> int:
    return min(LEAST_FURTHER_STATES + blocks // _BLOCKS_FOR_EACH_STATE, _MOST_FURTHER_STATES)


class Footprint(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes count every replica, and the model's part of the serving process."""

    task: ModelTask
    context_length: int
    takes_images: bool
    weight_bytes: int
    process_bytes: int  # the interpreters and the tokenizer
    step_bytes: int  # the most that a step adds: its rows and logits
    block_bytes: int  # of the KV pool, for each `PAGE_TOKENS`
    state_bytes: int

    def bytes_for(self, pool_tokens: int) -> int:
        """The most that the model takes with this `max_total_tokens`."""
        blocks = -(-pool_tokens // PAGE_TOKENS)
        pool = blocks * self.block_bytes + (1 + further_states(blocks)) * self.state_bytes
        return self.weight_bytes + self.process_bytes + self.step_bytes + pool

    def tokens_in(self, size: float, most: int) -> int:
        """The largest pool of up to `most` tokens with which the model fits in `size` bytes, or 0."""
        return bisect_right(range(1, most + 1), size, key=self.bytes_for)


class SurveyQuery(msgspec.Struct):
    config: EngineConfig
    shared: list[str]  # the settings that were given for all models, and may not suit this one


class SurveyAnswer(msgspec.Struct):
    config: EngineConfig  # without the shared settings that do not suit
    footprint: Footprint | None = None
    problem: str | None = None  # why there is none
