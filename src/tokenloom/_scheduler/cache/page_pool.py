"""The KV pages that nobody owns."""

from heapq import heappop, heappush


class PagePool:
    """Hands out the lowest free ids: neighbours are contiguous, and pages never used cost no memory."""

    def __init__(self, page_count: int) -> None:
        self.page_count = page_count
        self._returned: list[int] = []  # a heap; every id in it is below `_first_unused`
        self._first_unused = 0

    @property
    def free_count(self) -> int:
        return len(self._returned) + self.page_count - self._first_unused

    def take(self, count: int) -> list[int]:
        """Return `count` ascending ids. The caller has checked `free_count`."""
        pages = [heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        first = self._first_unused
        self._first_unused += count - len(pages)
        pages.extend(range(first, self._first_unused))
        return pages

    def give_back(self, page: int) -> None:
        heappush(self._returned, page)

    def free_pages(self) -> list[int]:
        return [*self._returned, *range(self._first_unused, self.page_count)]
