"""The KV of a drafter whose entries cannot follow the target's pages through the prefix cache.

Each sequence has pages of its own, which can be rebuilt at any time.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from tokenloom._backends.runner import Runner
from tokenloom._protocol.config import PAGE_TOKENS


@dataclass
class OwnCache:
    pages: list[int] = field(default_factory=list)
    filled: int = 0  # entries made from known tokens; those after them are guesses


class OwnPages:
    def __init__(self, runner: Runner, page_count: int) -> None:
        self._runner = runner
        self._free = list(range(page_count - 1, -1, -1))  # a stack, so that little memory is ever touched
        self._caches: dict[int, OwnCache] = {}
        self._forked: list[int] = []

    def reserve(self, sequence_id: int, entry_count: int, in_use: Container[int]) -> OwnCache | None:
        """A request's cache with pages for so many entries. Caches that are not `in_use` make way."""
        cache = self._caches.setdefault(sequence_id, OwnCache())
        lacking = -(-entry_count // PAGE_TOKENS) - len(cache.pages)
        if lacking > len(self._free):
            idle = [other for other in self._caches if other not in in_use]
            if lacking > len(self._free) + sum(len(self._caches[other].pages) for other in idle):
                return None
            while lacking > len(self._free):
                self.release(idle.pop())
        cache.pages += [self._free.pop() for _ in range(lacking)]
        return cache

    def release(self, sequence_id: int) -> None:
        if cache := self._caches.pop(sequence_id, None):
            self._free += cache.pages

    def release_all(self) -> None:
        for sequence_id in list(self._caches):
            self.release(sequence_id)

    def fork(self, pages: list[int], position: int) -> list[int] | None:
        """Pages that hold the same entries before `position`, and are the caller's own from there on."""
        shared = position // PAGE_TOKENS
        if len(pages) - shared > len(self._free):
            return None
        own = [self._free.pop() for _ in pages[shared:]]
        self._forked += own
        if position % PAGE_TOKENS:
            self._runner.copy_page(pages[shared], own[0])
        return pages[:shared] + own

    def release_forks(self) -> None:
        self._free += self._forked
        self._forked.clear()
