"""The prefix cache of a model with a window or a state: its nodes also own blocks and snapshots."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._scheduler.cache.page_pool import PagePool
from tokenloom._scheduler.cache.prefix_cache import Attachment, Branch, Hit, Key, Node, PrefixCache

_SIBLINGS_TRIED = 16  # for one that still has its block; bounds a match's work


def first_block(position: int, window: int) -> int:
    """The earliest that a query at `position` sees."""
    return max(position - window + 1, 0) // PAGE_TOKENS


class GroupedCache(PrefixCache):
    """Attachments wait for eviction in one line with the nodes, each ahead of its own node."""

    def __init__(self, pool: PagePool, groups: CacheGroups) -> None:
        super().__init__(pool)
        self._groups = groups
        self._further_pages = 0  # that the unused attachments have beyond one each

    @property
    def evictable_count(self) -> int:
        return len(self._unused) + self._further_pages

    def resumable(self, salt: str | None, tokens: list[int], limit: int, window: int) -> Hit:
        """The longest prefix of `tokens[:limit]` that every group can go on from. Changes nothing."""
        matched, shared, *_ = self.match(salt, tokens, limit)
        has_window, has_state = self._groups.window_pages, self._groups.state_pages
        # For each length of the path, the block from which on none is missing.
        missing = (index if has_window and not node.block else 0 for index, node in enumerate(shared, 1))
        intact_from = [0, *accumulate(missing, max)]
        for index in range(len(shared) if matched else -1, -1, -1):
            branch, start = shared[index - 1] if index else self._roots[salt], index * PAGE_TOKENS
            snapshots = branch.snapshots or {}
            if has_state and not snapshots:
                continue
            longest = min(matched - start, PAGE_TOKENS - 1) if has_state or index == len(shared) else 0
            for position in range(start + longest, max(start - 1, 0), -1):
                key = tuple(tokens[start:position])
                if (has_state and key not in snapshots) or intact_from[index] > first_block(position, window):
                    continue
                partial = self._holder(branch, key) if key else None
                if partial is not None or not key:
                    return Hit(position, shared[:index], partial, snapshots.get(key), matched)
        return Hit(0, [], None, None, matched)

    def acquire(self, hit: Hit) -> list[Node]:
        self.touch([hit.snapshot, hit.partial.block if hit.partial else None])
        return super().acquire(hit)

    def share_block(self, node: Node, pages: list[int]) -> list[int]:
        """Use the node's block. It takes over `pages` if it has none, and otherwise they are freed."""
        if node.block is None:
            node.block = Attachment(node, None, pages)
            if self.watcher is not None and node.digest:
                self.watcher.cached(node)
        else:
            self.use(node.block)
            self._free(pages)
        return node.block.pages

    def add_snapshot(self, path: list[Node], salt: str | None, tail: Key, pages: list[int]) -> Attachment:
        """Takes over `pages`, which have the state after the whole pages of `path` and then `tail`."""
        branch = path[-1] if path else self._root(salt)
        branch.snapshots = snapshots = branch.snapshots or {}
        if tail in snapshots:
            self._free(pages)
            self.touch([snapshots[tail]])
        else:
            snapshots[tail] = Attachment(branch, tail, pages)
            self.stop_using(snapshots[tail])
            if self.watcher is not None and path and not tail:
                self.watcher.snapshot_cached(path[-1])
        return snapshots[tail]

    def use(self, attachment: Attachment) -> None:
        if not attachment.users:
            del self._unused[attachment]
            self._further_pages -= len(attachment.pages) - 1
        attachment.users += 1

    def stop_using(self, attachment: Attachment) -> None:
        attachment.users -= 1
        if not attachment.users:
            self._unused[attachment] = None
            self._further_pages += len(attachment.pages) - 1

    def touch(self, attachments: Iterable[Attachment | None]) -> None:
        """Those that wait for eviction go to the back of the line. Their nodes must follow."""
        for attachment in attachments:
            if attachment in self._unused:
                self._unused.move_to_end(attachment)

    def evict(self, count: int) -> None:
        """Free at least `count` pages."""
        chosen: list[Node | Attachment] = []
        for entry in self._unused:
            if count <= 0:
                break
            chosen.append(entry)
            count -= 1 if isinstance(entry, Node) else len(entry.pages)
        if self.watcher is not None and chosen:
            # A page is whole only with its block, so the watcher hears of it when that goes.
            if self._groups.window_pages:
                pages = _whole_owners(chosen, None)
            else:
                pages = [entry for entry in chosen if isinstance(entry, Node) and entry.digest]
            self.watcher.evicting(pages)
            if snapshots := _whole_owners(chosen, ()):
                self.watcher.snapshots_evicting(snapshots)
        for entry in chosen:
            self._drop(entry)

    def attachments(self) -> Iterator[Attachment]:
        for branch in (*self._roots.values(), *self.nodes()):
            yield from _attachments_of(branch)

    def _holder(self, branch: Branch, key: Key) -> Node | None:
        """A child that begins with `key`, and has that much of every group but the state."""
        place = bisect_left(branch.sorted_keys, key)
        for other in branch.sorted_keys[place : place + _SIBLINGS_TRIED]:
            if other[: len(key)] != key:
                break
            if branch.children[other].block or not self._groups.window_pages:
                return branch.children[other]
        return None

    def _has_tail(self, parent: Branch, key: Key) -> bool:
        return key in parent.children or self._holder(parent, key) is not None

    def _drop(self, entry: Node | Attachment) -> None:
        if isinstance(entry, Node):
            for attachment in _attachments_of(entry):
                self._drop(attachment)
            super()._drop(entry)
            return
        self.use(entry)
        self._free(entry.pages)
        owner = entry.owner
        if entry.tail is None:
            owner.block = None
        elif owner.snapshots:
            del owner.snapshots[entry.tail]
            self._forget_if_empty(owner)

    def _free(self, pages: list[int]) -> None:
        for page in pages:
            self._pool.give_back(page)


def _attachments_of(branch: Branch) -> list[Attachment]:
    return [*([branch.block] if branch.block else ()), *(branch.snapshots or {}).values()]


def _whole_owners(entries: list[Node | Attachment], tail: Key | None) -> list[Node]:
    owners = [entry.owner for entry in entries if isinstance(entry, Attachment) and entry.tail == tail]
    return [owner for owner in owners if isinstance(owner, Node) and owner.digest]
