"""Moves the pages of a model with a window or a state between the pool, the prefix cache and sequences."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice

from tokenloom._protocol.cache_groups import NO_PAGE, CacheGroups, GroupPages
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import PageCopy
from tokenloom._scheduler.cache import snapshots
from tokenloom._scheduler.cache.grouped_cache import GroupedCache, first_block
from tokenloom._scheduler.cache.kv_manager import KVManager, pages_for
from tokenloom._scheduler.cache.prefix_cache import MISS, Attachment, Hit
from tokenloom._scheduler.sequence import Sequence

_RENEWED_SNAPSHOTS = 2  # a prompt's last, which the next turn wants however long the reply took


@dataclass(slots=True)
class _Holding:
    """A sequence's pages beside the full group. Its blocks lie in `window`, and the cache owns its path's."""

    window: list[int]
    state: list[int]
    passed: int  # blocks that it has let go of
    resumed_at: int  # the position whose state came from elsewhere
    fork: int  # where it leaves what the cache had
    guesses: list[int]
    lacks_state: bool = False  # pages have come from outside, and the state after them has not
    latest: list[Attachment] = field(default_factory=list)  # snapshots, which may have been evicted since
    offered_at: int = 0  # the position of `offered`, a state that is kept for a decode worker
    offered: list[int] = field(default_factory=list)


class GroupedKVManager(KVManager):
    """A sequence has all its pages of the full group from the start, and blocks only as it comes to them."""

    _cache: GroupedCache

    def __init__(self, page_count: int, cache_prefixes: bool, groups: CacheGroups) -> None:
        super().__init__(page_count, cache_prefixes)
        self.has_groups = True
        self.block_pages = 1 + groups.window_pages
        self._cache = GroupedCache(self._pool, groups)
        self._window, self._width, self._state_pages = groups.window, groups.window_pages, groups.state_pages
        self._holdings: dict[Sequence, _Holding] = {}

    def match(self, sequence: Sequence) -> Hit:
        if not self.caches_prefixes:
            return MISS
        limit = (self._offer_position(sequence) if self._state_pages else 0) or sequence.reuse_limit
        return self._cache.resumable(sequence.salt, sequence.tokens, limit, self._reach(sequence))

    def cost(self, sequence: Sequence, hit: Hit) -> int:
        seen = hit.shared[self._first_block(sequence, hit.token_count) :]
        blocks = self._most_blocks(sequence, hit.token_count)
        blocks -= sum(1 for node in seen if node.block and node.block.users)
        # Others may want the snapshot too, so only a sequence that has nobody to wait for may use it up.
        states = 2 if hit.snapshot and self._holdings else 1
        return super().cost(sequence, hit) + blocks * self._width + states * self._state_pages

    def promised(self, sequence: Sequence) -> int:
        holding = self._holdings[sequence]
        blocks = holding.passed + self._most_blocks(sequence, sequence.computed)
        return max(blocks * self._width - len(holding.window), 0)

    def held_count(self, sequence: Sequence) -> int:
        holding = self._holdings[sequence]
        window = len(holding.window) - holding.passed * self._width
        return len(sequence.pages) + window + len(holding.state) + len(holding.offered)

    def filled(self, decoding: list[Sequence]) -> list[Sequence]:
        if self._width:
            for sequence in decoding:
                if self._first_block(sequence, sequence.computed) > self._holdings[sequence].passed:
                    self.publish(sequence)
        return super().filled(decoding)

    def attach(self, sequence: Sequence, hit: Hit) -> list[PageCopy]:
        passed = self._first_block(sequence, hit.token_count) if self._width else 0
        sequence.path, sequence.computed = self._cache.acquire(hit), hit.token_count
        window = [NO_PAGE] * (passed * self._width)
        for node in hit.shared[passed:]:
            if node.block:
                self._cache.use(node.block)
                window += node.block.pages
        partial = (
            [hit.partial.page, *(hit.partial.block.pages if hit.partial.block else ())] if hit.partial else []
        )
        sources = partial + (hit.snapshot.pages if hit.snapshot else [])
        count = pages_for(len(sequence.tokens)) - len(hit.shared) + len(partial[1:]) + self._state_pages
        taken = self._take(count)

        # A source that has just been evicted stays where it is, or one copy might overwrite another's.
        in_place = set(sources).intersection(taken)
        fresh = (page for page in taken if page not in in_place)
        targets = [source if source in in_place else next(fresh) for source in sources]
        window += targets[1 : len(partial)]
        state = targets[len(partial) :] or list(islice(fresh, self._state_pages))
        sequence.pages = [*(node.page for node in hit.shared), *targets[: bool(partial)], *fresh]
        sequence.groups = GroupPages(window, state)

        keeps_states = self._state_pages and self.caches_prefixes
        guesses = snapshots.guesses(sequence, self._cache.watcher is not None) if keeps_states else []
        holding = _Holding(window, state, passed, hit.token_count, hit.matched, guesses)
        holding.latest += [hit.snapshot] if hit.snapshot else []
        self._holdings[sequence] = holding
        return [PageCopy(*pair) for pair in zip(sources, targets, strict=True) if pair[0] != pair[1]]

    def growth(self, sequence: Sequence, token_count: int) -> int:
        blocks = pages_for(token_count)
        window = blocks * self._width - len(self._holdings[sequence].window)
        return max(blocks - len(sequence.pages), 0) + max(window, 0)

    def grow(self, sequence: Sequence, token_count: int) -> None:
        taken = self._take(self.growth(sequence, token_count))
        full = max(pages_for(token_count) - len(sequence.pages), 0)
        sequence.pages += taken[:full]
        self._holdings[sequence].window += taken[full:]

    def extend(self, sequence: Sequence, token_count: int, reserve: int) -> bool:
        if self.growth(sequence, token_count) + reserve > self.available:
            return False
        self.has_loans = True
        self._extended.append((sequence, len(sequence.pages)))
        self.grow(sequence, token_count)
        return True

    def end_loans(self) -> None:
        extended = self._extended
        super().end_loans()
        for sequence, _ in extended:
            window, kept = self._holdings[sequence].window, len(sequence.pages) * self._width
            self._give_back(window[kept:])
            del window[kept:]

    def plan_snapshots(self, sequence: Sequence, end: int, waiting: Iterable[Sequence], reserve: int) -> None:
        if not self._state_pages:
            return
        holding, start, size = self._holdings[sequence], sequence.computed, self._state_pages
        taken: dict[int, list[int]] = {}
        offer = self._offer_position(sequence)
        if offer and start <= offer <= end and not holding.offered and self.available - reserve >= size:
            holding.offered_at, holding.offered = offer, self._take(size)
            taken[offer] = holding.offered
        forks = self._forks(sequence, end, waiting)
        for position in (*forks, *reversed(holding.guesses)):
            # A guess leaves room for the snapshot that was used last.
            room = size if position in forks else 2 * size
            if start < position <= end and position not in taken and self.available - reserve >= room:
                taken[position] = self._take(size)
        sequence.groups = GroupPages(holding.window, holding.state, tuple(sorted(taken.items())))

    def offered_state(self, sequence: Sequence, position: int) -> list[int]:
        holding = self._holdings.get(sequence)
        return holding.offered if holding and holding.offered_at == position else []

    def vacant_pages(self, sequence: Sequence, count: int) -> list[int]:
        if self._width:
            holding, first = self._holdings[sequence], sequence.computed // PAGE_TOKENS
            reachable = (len(holding.window) + self.available) // self._width
            count = min(count, reachable - first, pages_for(self.chunk_tokens))
        pages = super().vacant_pages(sequence, count)
        self.grow(sequence, (sequence.computed // PAGE_TOKENS + len(pages)) * PAGE_TOKENS)
        return pages

    def fill(self, sequence: Sequence, count: int) -> int:
        gained = super().fill(sequence, count)
        self._holdings[sequence].lacks_state = bool(self._state_pages)
        return 0 if self._state_pages else gained

    def vacant_states(self, sequence: Sequence, reserve: int) -> list[list[int]]:
        holding = self._holdings[sequence]
        if not self.caches_prefixes or self.available - reserve < self._state_pages:
            return [holding.state]
        pages = self._take(self._state_pages)
        sequence.groups = GroupPages(holding.window, holding.state, ((sequence.computed, pages),))
        return [holding.state, pages]

    def fill_state(self, sequence: Sequence) -> int:
        self.publish(sequence)
        holding = self._holdings[sequence]
        gained = sequence.computed - holding.resumed_at
        holding.resumed_at, holding.lacks_state = sequence.computed, False
        return gained

    def lacks_state(self, sequence: Sequence) -> bool:
        return self._holdings[sequence].lacks_state

    def publish(self, sequence: Sequence) -> None:
        """Also lets go of the blocks that the window has passed."""
        holding, path, width = self._holdings[sequence], sequence.path, self._width
        if path and len(path[-1].key) < PAGE_TOKENS:
            path[-1].block, first_new = None, len(path) - 1  # the node is made anew
        else:
            first_new = len(path)
        super().publish(sequence)
        if width:
            for index in range(first_new, len(path)):
                block = slice(index * width, (index + 1) * width)
                holding.window[block] = self._cache.share_block(path[index], holding.window[block])
            self._pass_blocks(sequence, self._first_block(sequence, sequence.computed))
        if sequence.groups and sequence.groups.snapshots:
            for position, pages in sequence.groups.snapshots:
                if pages is not holding.offered:
                    holding.latest.append(self._add_snapshot(sequence, position, pages))
            sequence.groups = GroupPages(holding.window, holding.state)

    def release(self, sequence: Sequence) -> None:
        """The sequence's own state becomes a snapshot, so a reply's end costs no copy."""
        self.publish(sequence)
        holding = self._holdings[sequence]
        has_advanced = sequence.computed > holding.resumed_at and not holding.lacks_state
        states = [(holding.offered_at, holding.offered), (sequence.computed * has_advanced, holding.state)]
        for position, pages in states:
            if pages and position and self.caches_prefixes:
                self._add_snapshot(sequence, position, pages)
            else:
                self._give_back(pages)
        # What lies further on is evicted sooner, so that a hit shortens before it vanishes.
        self._cache.touch(reversed(holding.latest[-_RENEWED_SNAPSHOTS:]))
        if self._width:
            self._pass_blocks(sequence, len(holding.window) // self._width)
            limit = sequence.prompt_reuse_limit
            at_prompt_end = slice(first_block(limit - 2 * PAGE_TOKENS, self._window), pages_for(limit))
            self._cache.touch(node.block for node in reversed(sequence.path[at_prompt_end]))
        del self._holdings[sequence]
        sequence.groups = None
        self._release_pages(sequence)

    def _other_pages(self, running: Collection[Sequence]) -> tuple[list[int], int]:
        attachments = list(self._cache.attachments())
        owned = [page for attachment in attachments for page in attachment.pages]
        users: Counter[Attachment | None] = Counter()
        for sequence in running:
            holding, width = self._holdings[sequence], self._width
            blocks = [node.block for node in sequence.path[holding.passed :]] if width else []
            users.update(blocks)
            shared = [NO_PAGE] * (holding.passed * width)
            shared += [page for block in blocks if block for page in block.pages]
            if None in blocks or holding.window[: len(shared)] != shared:
                raise AssertionError(f"the blocks of sequence {sequence.id} differ from its cached path")
            owned += holding.window[len(shared) :] + holding.state + holding.offered
        if any(attachment.users != users[attachment] for attachment in attachments):
            raise AssertionError("a cached block or snapshot miscounts its users")
        return owned, sum(len(attachment.pages) for attachment in attachments if not attachment.users)

    def _reach(self, sequence: Sequence) -> int:
        """A decode worker may ask for any of an offered sequence's blocks."""
        return sys.maxsize if sequence.is_offered else self._window

    def _first_block(self, sequence: Sequence, position: int) -> int:
        return first_block(position, self._reach(sequence))

    def _most_blocks(self, sequence: Sequence, position: int) -> int:
        """That the sequence holds at once while it reads on from `position`."""
        left = pages_for(len(sequence.tokens)) - self._first_block(sequence, position)
        chunk = max(self.chunk_tokens, sequence.tiles.longest_uncut if sequence.tiles else 0)
        return min(left, pages_for(self._reach(sequence) - 1 + chunk) + 1)

    def _offer_position(self, sequence: Sequence) -> int:
        """Only whole pages travel, so a decode worker wants the state after the last. 0 if none does."""
        is_wanted = sequence.is_offered and sequence.first_output_at is None
        return sequence.reuse_limit // PAGE_TOKENS * PAGE_TOKENS if is_wanted else 0

    def _forks(self, sequence: Sequence, end: int, waiting: Iterable[Sequence]) -> list[int]:
        if not self.caches_prefixes:
            return []
        holding, kept = self._holdings[sequence], []
        found = snapshots.forks(sequence, end, waiting) | {holding.fork}
        if self._cache.watcher is not None:  # only a snapshot between pages can go to a tier
            found = {each if each in holding.guesses else each - each % PAGE_TOKENS for each in found}
        last = holding.resumed_at
        for position in sorted(found):
            if position >= last + snapshots.LEAST_GAIN or position == sequence.prompt_reuse_limit:
                kept.append(last := position)
        return kept

    def _add_snapshot(self, sequence: Sequence, position: int, pages: list[int]) -> Attachment:
        whole = position // PAGE_TOKENS
        tail = tuple(sequence.tokens[whole * PAGE_TOKENS : position])
        return self._cache.add_snapshot(sequence.path[:whole], sequence.salt, tail, pages)

    def _pass_blocks(self, sequence: Sequence, count: int) -> None:
        """Let go of the first `count` blocks. Those of the sequence's path stay cached."""
        holding, path, width = self._holdings[sequence], sequence.path, self._width
        for index in reversed(range(holding.passed, count)):
            pages = slice(index * width, (index + 1) * width)
            if index < len(path) and (block := path[index].block):
                self._cache.stop_using(block)
            else:
                self._give_back(holding.window[pages])
            holding.window[pages] = [NO_PAGE] * width
        holding.passed = max(holding.passed, count)
