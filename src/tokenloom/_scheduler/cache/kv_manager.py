"""Moves KV pages between the pool, the prefix cache and sequences."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable

from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import PageCopy
from tokenloom._scheduler.cache.page_pool import PagePool
from tokenloom._scheduler.cache.prefix_cache import MISS, Hit, PrefixCache, Watcher
from tokenloom._scheduler.sequence import Sequence

# While memory is plentiful a sequence takes its pages in runs, so that sequences which decode side by
# side do not interleave page by page.
_LOOKAHEAD_TOKENS = 4 * PAGE_TOKENS


def pages_for(token_count: int) -> int:
    return -(-token_count // PAGE_TOKENS)


class KVManager:
    """Every page has one owner: the pool, a node of the cache, a sequence, or the step that borrowed it.

    Nothing else changes a sequence's `pages` and `path`. It gets them in `attach`, and loses them in
    `release`, whether it ends, is retracted or has been sent to a peer. This class has only the full group,
    and `GroupedKVManager` adds the others.
    """

    def __init__(self, page_count: int, cache_prefixes: bool) -> None:
        self.caches_prefixes = cache_prefixes
        self.has_groups = False
        self.block_pages = 1  # that a decoding sequence takes for every `PAGE_TOKENS`
        self.chunk_tokens = sys.maxsize  # the most that a sequence reads in a step
        self._pool = PagePool(page_count)
        self._cache = PrefixCache(self._pool)
        self.has_loans = False  # drafts have pages that `end_loans` takes back
        self._extended: list[tuple[Sequence, int]] = []  # with the page count before
        self._borrowed: list[int] = []

    @property
    def available(self) -> int:
        """Pages that are free or evictable."""
        return self._pool.free_count + self._cache.evictable_count

    def watch(self, watcher: Watcher) -> None:
        self._cache.watcher = watcher

    def page_counts(self) -> tuple[int, int, int]:
        """All pages, those that sequences use, and those that only the cache holds."""
        return self._pool.page_count, self._pool.page_count - self.available, self._cache.evictable_count

    def match(self, sequence: Sequence) -> Hit:
        if not self.caches_prefixes:
            return MISS
        return self._cache.match(sequence.salt, sequence.tokens, sequence.reuse_limit)

    def cost(self, sequence: Sequence, hit: Hit) -> int:
        """How far reading the sequence's known tokens must lower `available`."""
        return pages_for(len(sequence.tokens)) - sum(1 for node in hit.shared if node.users)

    def promised(self, sequence: Sequence) -> int:
        """What a sequence that is yet to decode has not taken of its `cost`."""
        return 0

    def held_count(self, sequence: Sequence) -> int:
        """The most that `release` can add to `available`."""
        return len(sequence.pages)

    def filled(self, decoding: list[Sequence]) -> list[Sequence]:
        """Those that must `grow` before their next token."""
        filled = []
        for sequence in decoding:
            if sequence.computed == len(sequence.pages) * PAGE_TOKENS:
                filled.append(sequence)
        return filled

    def attach(self, sequence: Sequence, hit: Hit) -> list[PageCopy]:
        """Give pages to a sequence that has none. Returns the copies that it needs.

        A source is not protected from eviction: a step makes its copies, in order, before it writes.
        """
        sequence.path = self._cache.acquire(hit)
        sequence.pages = [node.page for node in hit.shared]
        sequence.computed = hit.token_count
        self.grow(sequence, len(sequence.tokens))
        target = sequence.pages[len(hit.shared)]
        if hit.partial is None or hit.partial.page == target:
            return []
        return [PageCopy(hit.partial.page, target)]

    def growth(self, sequence: Sequence, token_count: int) -> int:
        """The pages that `grow` needs."""
        return pages_for(token_count) - len(sequence.pages)

    def grow(self, sequence: Sequence, token_count: int) -> None:
        """Cover that many of the sequence's known tokens. The caller has checked `available`."""
        ahead = min(token_count + _LOOKAHEAD_TOKENS, sequence.max_length - 1)
        count = pages_for(max(token_count, ahead)) - len(sequence.pages)
        if self.available - count < self._pool.page_count // 2:
            count = self.growth(sequence, token_count)
        sequence.pages += self._take(count)

    def extend(self, sequence: Sequence, token_count: int, reserve: int) -> bool:
        """Cover `token_count` tokens until `end_loans`, if that leaves `reserve` pages available."""
        held = len(sequence.pages)
        if (count := pages_for(token_count) - held) + reserve > self.available:
            return False
        self.has_loans = True
        self._extended.append((sequence, held))
        sequence.pages += self._take(count)
        return True

    def borrow(self, count: int, reserve: int) -> list[int]:
        """Pages until `end_loans`, or none if that would not leave `reserve` available."""
        if count + reserve > self.available:
            return []
        self.has_loans = True
        pages = self._take(count)
        self._borrowed += pages
        return pages

    def end_loans(self) -> None:
        """An extended sequence keeps the pages that its accepted tokens have reached."""
        self._give_back(self._borrowed)
        for sequence, held in reversed(self._extended):
            kept = max(held, pages_for(sequence.computed))
            self._give_back(sequence.pages[kept:])
            del sequence.pages[kept:]
        self._borrowed, self._extended, self.has_loans = [], [], False

    def plan_snapshots(self, sequence: Sequence, end: int, waiting: Iterable[Sequence], reserve: int) -> None:
        """Have the chunk up to `end` keep its state where that pays, as far as it leaves `reserve` pages."""

    def offered_state(self, sequence: Sequence, position: int) -> list[int]:
        """The pages of the state at `position`, if the sequence has kept it for a decode worker."""
        return []

    def vacant_pages(self, sequence: Sequence, count: int) -> list[int]:
        """Where at most `count` pages from outside go. The first may replace one that was partly cached."""
        first = sequence.computed // PAGE_TOKENS
        return sequence.pages[first : min(first + count, sequence.reuse_limit // PAGE_TOKENS)]

    def fill(self, sequence: Sequence, count: int) -> int:
        """That many vacant pages have been written. Returns the number of tokens gained."""
        before = sequence.computed
        sequence.computed = (before // PAGE_TOKENS + count) * PAGE_TOKENS
        self.publish(sequence)
        return sequence.computed - before

    def vacant_states(self, sequence: Sequence, reserve: int) -> list[list[int]]:
        """Where the state after the filled pages goes: the sequence's own, and perhaps a snapshot."""
        return []

    def fill_state(self, sequence: Sequence) -> int:
        """The vacant states have been written. Returns the number of tokens gained."""
        return 0

    def lacks_state(self, sequence: Sequence) -> bool:
        """Whether the sequence cannot go on from the pages that it has been filled with."""
        return False

    def publish(self, sequence: Sequence) -> None:
        """Let other sequences reuse what this one has computed."""
        if self.caches_prefixes:
            self._cache.extend(
                sequence.path, sequence.salt, sequence.tokens, sequence.computed, sequence.pages
            )

    def release(self, sequence: Sequence) -> None:
        """Take all pages from the sequence. Its KV stays cached until the pages are needed."""
        self.publish(sequence)
        self._release_pages(sequence)

    def flush(self) -> None:
        self._cache.clear()

    def audit_idle(self) -> None:
        """With no sequence running every page is available. Takes constant time."""
        if self.available != self._pool.page_count:
            raise AssertionError(f"{self.available} of {self._pool.page_count} KV pages are free when idle")

    def audit(self, running: Collection[Sequence]) -> None:
        """Check the owner of every page and the users of every node. Walks the whole cache."""
        nodes = list(self._cache.nodes())
        owned, unused = self._other_pages(running)
        owned += self._pool.free_pages() + [node.page for node in nodes]
        for sequence in running:
            owned += sequence.pages[len(sequence.path) :]
            if [node.page for node in sequence.path] != sequence.pages[: len(sequence.path)]:
                raise AssertionError(f"the pages of sequence {sequence.id} differ from its cached path")
        if sorted(owned) != list(range(self._pool.page_count)):
            raise AssertionError("a KV page has no owner or several")
        users = Counter(node for sequence in running for node in sequence.path)
        if any(node.users != users[node] for node in nodes):
            raise AssertionError("a cached page miscounts its users")
        if len(nodes) - len(users) + unused != self._cache.evictable_count:
            raise AssertionError("the evictable pages are not the unused ones")

    def _other_pages(self, running: Collection[Sequence]) -> tuple[list[int], int]:
        """For `audit`: the owned pages of the other groups, and how many of them are evictable."""
        return [], 0

    def _release_pages(self, sequence: Sequence) -> None:
        self._cache.release(sequence.path)
        self._give_back(sequence.pages[len(sequence.path) :])
        sequence.path, sequence.pages, sequence.computed = [], [], 0

    def _take(self, count: int) -> list[int]:
        """The caller has checked `available`."""
        self._cache.evict(max(count - self._pool.free_count, 0))
        return self._pool.take(count)

    def _give_back(self, pages: list[int]) -> None:
        for page in pages:
            self._pool.give_back(page)
