"""Chooses a rank for each sequence. Every rank gives the same bits, so a choice affects only speed."""

from collections import OrderedDict
from itertools import count

from tokenloom._cluster.prefixes import SentPrefixes, page_keys
from tokenloom._cluster.rank import Rank
from tokenloom._cluster.stream import Stream
from tokenloom._protocol.config import EngineConfig

_MOST_SESSIONS = 1 << 16
# A shorter hit is a template or a system prompt, which every rank will soon have.
_LEAST_SHARE_CACHED = 0.25
# Reading a token again costs more than waiting for one: it also delays others, and evicts.
_MISS_WEIGHT = 4
# No hit keeps a sequence on a rank that has so many times the sequences of another, and so many more.
_IMBALANCE_RATIO, _IMBALANCE_COUNT = 1.5, 4


class Router:
    def __init__(self, config: EngineConfig, ranks: list[Rank]) -> None:
        self._method = "cache_aware" if config.load_balance_method == "auto" else config.load_balance_method
        self._has_choice = len(ranks) > 1
        self._sessions: OrderedDict[str, int] = OrderedDict()
        self._turns = count(1)
        self._last_turn = {rank.index: 0 for rank in ranks}
        self._prefixes = {rank.index: SentPrefixes(rank.info.max_total_tokens) for rank in ranks}
        self._follows_prefixes = self._method == "cache_aware" and not config.disable_radix_cache
        self._latest: tuple[int, int] | None = None  # a sequence's id, and its rank

    def choose(self, stream: Stream, ranks: list[Rank]) -> Rank:
        """One of `ranks`, which are those that can take it."""
        if not self._has_choice:
            return ranks[0]
        submit = stream.submit
        keys = page_keys(submit) if self._follows_prefixes else []
        wanted = self._wanted(stream)
        rank = next((rank for rank in ranks if rank.index == wanted), None)
        if rank is None:
            rank = self._best(ranks, keys, len(submit.prompt))
            self._last_turn[rank.index] = next(self._turns)
        prefixes = self._prefixes[rank.index]
        stream.unread_tokens = len(submit.prompt) - prefixes.cached_tokens(keys)
        prefixes.add(keys)
        self._latest = stream.id, rank.index
        if submit.session is not None:
            self._sessions[submit.session] = rank.index
            self._sessions.move_to_end(submit.session)
            if len(self._sessions) > _MOST_SESSIONS:
                self._sessions.popitem(last=False)
        return rank

    def forget_cache(self, rank: Rank) -> None:
        if prefixes := self._prefixes.get(rank.index):
            prefixes.clear()

    def _wanted(self, stream: Stream) -> int | None:
        submit = stream.submit
        if submit.rank is not None:
            return submit.rank
        if submit.session is not None:
            return self._sessions.get(submit.session)
        if submit.sampling.sample_index and self._latest and self._latest[0] == stream.id - 1:
            return self._latest[1]  # the samples of a prompt read it once
        return None

    def _best(self, ranks: list[Rank], keys: list[int], length: int) -> Rank:
        """Ties go to the rank that has waited longest for a turn."""
        ranks = sorted(ranks, key=lambda rank: self._last_turn[rank.index])
        if self._method == "round_robin":
            return ranks[0]
        if self._method == "total_requests":
            return min(ranks, key=lambda rank: len(rank.streams))
        if self._method == "total_tokens":
            return min(ranks, key=lambda rank: rank.prompt_tokens)

        def cost(rank: Rank) -> tuple[int, int, int]:
            prefixes = self._prefixes[rank.index]
            cached = prefixes.cached_tokens(keys)
            missing = length - cached if cached >= _LEAST_SHARE_CACHED * length else length
            return _MISS_WEIGHT * missing + rank.unread_tokens, len(rank.streams), len(prefixes)

        most = _IMBALANCE_RATIO * min(len(rank.streams) for rank in ranks) + _IMBALANCE_COUNT
        return min((rank for rank in ranks if len(rank.streams) <= most), key=cost)
