"""Chooses a replica for each sequence. Every replica gives the same bits, so a choice affects only speed."""

from collections import OrderedDict
from itertools import count, takewhile

from tokenloom._cluster.replica import Replica
from tokenloom._cluster.sequence import TrackedSequence
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.worker import Submit

_MOST_SESSIONS = 1 << 16
# A shorter hit is a template or a system prompt, which every replica will soon have.
_LEAST_SHARE_CACHED = 0.25
# Reading a token again costs more than waiting for one: it also delays others, and evicts.
_MISS_WEIGHT = 4
# A replica is passed over, whatever it has cached, if its sequences outnumber this ratio times those of the
# quietest replica, plus this count.
_IMBALANCE_RATIO, _IMBALANCE_COUNT = 1.5, 4


class Router:
    def __init__(self, config: EngineConfig, replicas: list[Replica]) -> None:
        self._method = "cache_aware" if config.load_balance_method == "auto" else config.load_balance_method
        self._has_choice = len(replicas) > 1
        self._sessions: OrderedDict[str, int] = OrderedDict()
        self._turns = count(1)
        self._last_turn = {replica.index: 0 for replica in replicas}
        self._prefixes = {replica.index: _SentPrefixes(replica.info.max_total_tokens) for replica in replicas}
        self._follows_prefixes = self._method == "cache_aware" and not config.disable_radix_cache
        self._latest: tuple[int, int] | None = None  # a sequence's id, and its replica

    def choose(self, sequence: TrackedSequence, replicas: list[Replica]) -> Replica:
        """Returns one of `replicas`, which are those that can take the sequence."""
        if not self._has_choice:
            return replicas[0]
        submit = sequence.submit
        keys = _page_keys(submit) if self._follows_prefixes else []
        wanted = self._wanted(sequence)
        replica = next((replica for replica in replicas if replica.index == wanted), None)
        if replica is None:
            replica = self._best(replicas, keys, len(submit.prompt))
            self._last_turn[replica.index] = next(self._turns)
        prefixes = self._prefixes[replica.index]
        sequence.unread_tokens = len(submit.prompt) - prefixes.cached_tokens(keys)
        prefixes.add(keys)
        self._latest = sequence.id, replica.index
        if submit.session is not None:
            self._sessions[submit.session] = replica.index
            self._sessions.move_to_end(submit.session)
            if len(self._sessions) > _MOST_SESSIONS:
                self._sessions.popitem(last=False)
        return replica

    def forget_cache(self, replica: Replica) -> None:
        if prefixes := self._prefixes.get(replica.index):
            prefixes.clear()

    def _wanted(self, sequence: TrackedSequence) -> int | None:
        submit = sequence.submit
        if submit.replica is not None:
            return submit.replica
        if submit.session is not None:
            return self._sessions.get(submit.session)
        if submit.sampling.sample_index and self._latest and self._latest[0] == sequence.id - 1:
            return self._latest[1]  # the samples of a prompt read it once
        return None

    def _best(self, replicas: list[Replica], keys: list[int], length: int) -> Replica:
        """Ties go to the replica that has waited longest for a turn."""
        replicas = sorted(replicas, key=lambda replica: self._last_turn[replica.index])
        if self._method == "round_robin":
            return replicas[0]
        if self._method == "total_requests":
            return min(replicas, key=lambda replica: len(replica.sequences))
        if self._method == "total_tokens":
            return min(replicas, key=lambda replica: replica.prompt_tokens)

        def cost(replica: Replica) -> tuple[int, int, int]:
            prefixes = self._prefixes[replica.index]
            cached = prefixes.cached_tokens(keys)
            missing = length - cached if cached >= _LEAST_SHARE_CACHED * length else length
            return _MISS_WEIGHT * missing + replica.unread_tokens, len(replica.sequences), len(prefixes)

        most = _IMBALANCE_RATIO * min(len(replica.sequences) for replica in replicas) + _IMBALANCE_COUNT
        return min((replica for replica in replicas if len(replica.sequences) <= most), key=cost)


def _page_keys(submit: Submit) -> list[int]:
    """Returns a hash for each whole page of the prompt. Each also covers the pages before it."""
    first_tile = None if submit.tiles is None else submit.tiles.digests[0]  # all images have the same ids
    key, prompt = hash((submit.adapter, submit.cache_salt, first_tile, submit.input_embeds)), submit.prompt
    keys = []
    for end in range(PAGE_TOKENS, len(prompt) + 1, PAGE_TOKENS):
        key = hash((key, *prompt[end - PAGE_TOKENS : end]))
        keys.append(key)
    return keys


class _SentPrefixes:
    """A guess at what a replica has cached, from the prompts that were sent to it.

    It forgets as a worker does: the longest unused prompt goes first, beginning at its end.
    """

    def __init__(self, pool_tokens: int) -> None:
        self._capacity = pool_tokens // PAGE_TOKENS
        self._pages: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._pages)

    def cached_tokens(self, keys: list[int]) -> int:
        return PAGE_TOKENS * len(list(takewhile(self._pages.__contains__, keys)))

    def add(self, keys: list[int]) -> None:
        pages = self._pages
        for key in reversed(keys):
            pages[key] = None
            pages.move_to_end(key)
        while len(pages) > self._capacity:
            pages.popitem(last=False)

    def clear(self) -> None:
        self._pages.clear()
