"""One sequence as the scheduler sees it."""

from bisect import bisect_right

from tokenloom._protocol.cache_groups import GroupPages
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.disaggregation import pairing_of
from tokenloom._protocol.images import Tiles
from tokenloom._protocol.pairing import Fetched
from tokenloom._protocol.worker import Submit, Timings
from tokenloom._scheduler.cache.digests import embedding_key, next_digest, root_digest
from tokenloom._scheduler.cache.prefix_cache import Node
from tokenloom._scheduler.shares import Membership


class TileRuns:
    """Where a prompt's image tiles lie. One costs as much as hundreds of tokens, so a step has one."""

    __slots__ = ("_ends", "_starts", "longest_uncut")

    def __init__(self, tiles: Tiles) -> None:
        runs = tiles.runs()
        self._starts, self._ends = tiles.starts, [run.stop for run in runs]
        self.longest_uncut = max(map(len, runs)) if tiles.are_mutual else 0  # a chunk must take so many

    def left_at(self, position: int) -> int:
        """How many of a tile's positions there are from this one on. 0 if it is in none."""
        index = bisect_right(self._starts, position)
        return max(self._ends[index - 1] - position, 0) if index else 0

    def next_start(self, position: int, default: int) -> int:
        index = bisect_right(self._starts, position)
        return self._starts[index] if index < len(self._starts) else default


def _keys_with_tiles(prompt: list[int], tiles: Tiles) -> list[int]:
    """All images have the same ids, so a negative digest of its pixels stands for each tile's."""
    keys = list(prompt)
    for run, digest in zip(tiles.runs(), tiles.digests, strict=True):
        keys[run.start : run.stop] = [~int.from_bytes(digest)] * len(run)
    return keys


class Sequence:
    """Known tokens and a count of how many are computed. Every step narrows the gap."""

    __slots__ = (
        "adapter",
        "arrival",
        "arrival_step",
        "bootstrap_room",
        "cached_tokens",
        "computed",
        "digests",
        "fetched",
        "first_output_at",
        "groups",
        "has_moved",
        "id",
        "is_claimed",
        "is_long",
        "is_offered",
        "is_pooled",
        "last_turn",
        "max_length",
        "may_be_supplied",
        "member",
        "pages",
        "path",
        "priority",
        "prompt_reuse_limit",
        "retractions",
        "salt",
        "sample_index",
        "started_at",
        "stop_tokens",
        "submitted_at",
        "tiles",
        "times_passed",
        "tokens",
    )

    def __init__(
        self, request: Submit, member: Membership, arrival: int, submitted_at: float, step: int
    ) -> None:
        self.id = request.id
        self.arrival = arrival
        self.arrival_step = step
        self.last_turn = 0  # the latest step in which it decoded as one of a crowd
        self.member = member
        self.priority = request.priority
        self.adapter = request.adapter
        self.salt = _cache_partition(request)
        self.tokens = _prompt_keys(request)
        self.tiles = None if request.tiles is None else TileRuns(request.tiles)
        self.max_length = len(request.prompt) + request.max_new_tokens
        self.prompt_reuse_limit = _prompt_reuse_limit(request)
        self.stop_tokens = request.stop_token_ids
        self.is_pooled = request.pooling is not None

        self.computed = 0
        self.pages: list[int] = []  # only `KVManager` changes these three
        self.groups: GroupPages | None = None
        self.path: list[Node] = []  # the cache owns `pages[: len(path)]`, the sequence the rest
        self.is_long = False

        self.sample_index = request.sampling.sample_index
        pairing = pairing_of(request)
        self.bootstrap_room = pairing and pairing.room
        # Its pages outlive it, for a decode worker; once one is fetching them, they are claimed.
        self.is_offered = pairing is not None and pairing.host is None and not self.is_later_sample
        self.is_claimed = False
        self.may_be_supplied = True
        self.digests: list[bytes] = []
        self.fetched: Fetched | None = None

        self.times_passed = 0
        self.retractions = 0
        self.cached_tokens = 0
        self.submitted_at = submitted_at
        self.started_at: float | None = None
        self.first_output_at: float | None = None
        self.has_moved = request.reply is not None  # from a worker that ended, perhaps before any token
        if request.reply:
            self.tokens += request.reply
            self.started_at = self.first_output_at = submitted_at

    @property
    def has_pages(self) -> bool:
        return bool(self.pages)

    @property
    def is_later_sample(self) -> bool:
        return self.sample_index > 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def readable(self) -> int:
        """How many pending tokens one chunk may take: it ends before an image tile."""
        if self.tiles is None:
            return self.pending
        return self.tiles.next_start(self.computed, len(self.tokens)) - self.computed

    @property
    def reuse_limit(self) -> int:
        """How many tokens may come from the cache. The last is always run, for its logits."""
        return self.prompt_reuse_limit if self.first_output_at is None else len(self.tokens) - 1

    def digest(self, page_index: int) -> bytes:
        """Names a whole page by the salt and all tokens up to its end."""
        digests = self.digests
        for start in range(len(digests) * PAGE_TOKENS, (page_index + 1) * PAGE_TOKENS, PAGE_TOKENS):
            before = digests[-1] if digests else root_digest(self.salt)
            digests.append(next_digest(before, self.tokens[start : start + PAGE_TOKENS]))
        return digests[page_index]

    def timings(self, now: float) -> Timings:
        started = now if self.started_at is None else self.started_at
        first_output = now if self.first_output_at is None else self.first_output_at
        return Timings(started - self.submitted_at, first_output - started, now - first_output)


def _cache_partition(request: Submit) -> str | None:
    """Only requests that agree on this share KV. No choice of salt leads into another adapter's."""
    if request.adapter is None and request.cache_salt is None:
        return None
    return f"{request.adapter or ''}:{request.cache_salt or ''}"


def _prompt_keys(request: Submit) -> list[int]:
    """The prompt, with a key standing for each image tile's position and each supplied embedding."""
    if request.tiles is not None:
        return _keys_with_tiles(request.prompt, request.tiles)
    if request.input_embeds is None:
        return list(request.prompt)
    embeds = memoryview(request.input_embeds)
    row_bytes = len(embeds) // len(request.prompt)
    return [embedding_key(embeds[start : start + row_bytes]) for start in range(0, len(embeds), row_bytes)]


def _prompt_reuse_limit(request: Submit) -> int:
    """The cache holds KV only, so positions whose logits or states are wanted must be run."""
    if request.pooling is not None:
        return request.pooling.start
    if request.hidden_states == "all":
        return 0
    last = len(request.prompt) - 1
    if request.logprobs is None or request.logprobs.prompt_start is None:
        return last
    return min(request.logprobs.prompt_start, last)
