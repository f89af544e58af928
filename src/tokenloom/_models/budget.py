"""How much memory is left beside the weights, and how many KV pages take it."""

from bisect import bisect_right
from typing import NamedTuple

from tokenloom._backends.backend import Backend
from tokenloom._backends.runner import MAX_LOGIT_ROWS
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.drafting import drafter_needs
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.footprint import KV_SHARE_OF_FREE_MEMORY, LEAST_FURTHER_STATES, further_states

_WORKING_BYTES = 128 << 20
_SMALL_LOGITS = 16 << 20  # of those bytes; the rest are for a step's rows
_BLOCKS_BEFORE_LOGITS = 16  # a pool keeps this many even if the widest step's logits then have no room


class PoolSize(NamedTuple):
    pages: int
    blocks: int  # of `PAGE_TOKENS`, that one sequence can hold in every group at once


class Budget:
    """The first back end has the pool. Each of the others has a page for each of its blocks."""

    def __init__(
        self, backends: list[Backend], groups: CacheGroups, memory_share: float = 1.0, states: int = 1
    ) -> None:
        """Refuses if the memory beside the weights would not hold one block and the `states`."""
        self._groups = groups
        self._states = states
        self._page_bytes, *others = (backend.page_bytes() for backend in backends)
        self._other_bytes = sum(others)
        available = int(backends[0].available_bytes() * memory_share)
        weights = sum(backend.weight_bytes() for backend in backends)
        least = self._bytes(1)
        self._spare = available - weights - _WORKING_BYTES
        if self._spare < least:
            raise StartupError(
                f"Not enough memory: the model needs {_gib(weights + _WORKING_BYTES + least)} "
                f"and {_gib(available)} is available. Its weights take {_gib(weights)}."
            )

    def choose(self, config: EngineConfig, context_length: int, logit_count: int = 0) -> PoolSize:
        """`logit_count` is the number of logits in one row."""
        if config.max_total_tokens is not None:
            return self._for_tokens(config.max_total_tokens)
        one_context, sequences = -(-context_length // PAGE_TOKENS), max(config.max_running_requests, 16)
        most = (one_context + self._groups.state_pages * LEAST_FURTHER_STATES) * sequences
        # A GPU's memory is the server's own, up to `mem_fraction_static`, unless a draft model is to come.
        takes_all = config.device == "cuda" and not drafter_needs(config).loads_after_target
        share = self._spare if takes_all else int(self._spare * KV_SHARE_OF_FREE_MEMORY)
        blocks = max(self._blocks_in(share, most), self._blocks_in(self._spare, one_context))
        if config.device != "cuda":  # where `mem_fraction_static` leaves room for them
            beside_logits = self._blocks_in(self._spare + _SMALL_LOGITS - logit_bytes(logit_count), blocks)
            blocks = max(beside_logits, min(blocks, _BLOCKS_BEFORE_LOGITS))
        return PoolSize(self._pages(blocks), blocks)

    def _for_tokens(self, token_count: int) -> PoolSize:
        blocks = -(-token_count // PAGE_TOKENS)
        if (needed := self._bytes(blocks)) > self._spare:
            raise StartupError(
                f"Not enough memory: --max-total-tokens {token_count} needs {_gib(needed)} "
                f"and {_gib(self._spare)} is available beside the weights."
            )
        pages = self._pages(blocks)
        if state_pages := self._groups.state_pages:
            share = max(int(self._spare * KV_SHARE_OF_FREE_MEMORY) - needed, 0)
            fitting = share // (state_pages * self._page_bytes)
            pages += state_pages * min(further_states(blocks), fitting)
        return PoolSize(pages, blocks)

    def _pages(self, blocks: int) -> int:
        return blocks * (1 + self._groups.window_pages) + self._states * self._groups.state_pages

    def _bytes(self, blocks: int) -> int:
        return self._pages(blocks) * self._page_bytes + blocks * self._other_bytes

    def _blocks_in(self, size: int, most: int) -> int:
        return bisect_right(range(1, most + 1), size, key=self._bytes)


def logit_bytes(logit_count: int) -> int:
    """The most that a step's logits take."""
    return MAX_LOGIT_ROWS * logit_count * 4


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
