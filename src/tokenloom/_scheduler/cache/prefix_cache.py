"""A radix tree of computed KV, one node a page, matched to the token."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._scheduler.cache.digests import next_digest, root_digest
from tokenloom._scheduler.cache.page_pool import PagePool

Key = tuple[int, ...]


class Branch:
    __slots__ = ("block", "children", "digest", "snapshots", "sorted_keys")

    def __init__(self) -> None:
        self.digest = b""  # of the salt and the whole prefix; only for a watcher, and for whole pages
        self.children: dict[Key, Node] = {}
        self.sorted_keys: list[Key] = []
        self.block: Attachment | None = None  # a node's tokens in the window group
        self.snapshots: dict[Key, Attachment] | None = None  # by `Attachment.tail`

    def closest_child(self, key: Key) -> tuple["Node | None", int]:
        """The child that shares the longest prefix with `key`, and that length.

        It is a neighbour of `key` in sorted order, so a wide branch is never scanned.
        """
        best, best_length = None, 0
        place = bisect_left(self.sorted_keys, key)
        for neighbour in self.sorted_keys[max(place - 1, 0) : place + 1]:
            length = 0
            for ours, theirs in zip(key, neighbour, strict=False):
                if ours != theirs:
                    break
                length += 1
            if length > best_length:
                best, best_length = self.children[neighbour], length
        return best, best_length


class _Root(Branch):
    __slots__ = ("salt",)

    def __init__(self, salt: str | None) -> None:
        super().__init__()
        self.salt = salt


class Node(Branch):
    """Owns one page. A node that is not full is a leaf, and only the sequence that wrote it may use it."""

    __slots__ = ("key", "page", "parent", "users")

    def __init__(self, parent: Branch, key: Key, page: int) -> None:
        super().__init__()
        self.parent = parent
        self.key = key
        self.page = page
        self.users = 1


class Attachment:
    """Pages of the window or the state group that the tree owns. They may be evicted before their node."""

    __slots__ = ("owner", "pages", "tail", "users")

    def __init__(self, owner: Branch, tail: Key | None, pages: list[int]) -> None:
        self.owner = owner
        self.tail = tail  # None for a block. A snapshot is the state after its owner and these few tokens
        self.pages = pages
        self.users = 1


class Hit(NamedTuple):
    """What the cache holds of a prompt. Valid until the cache next changes."""

    token_count: int
    shared: list[Node]  # whole pages, used in place
    partial: Node | None  # the page that holds the remaining tokens, to be copied
    snapshot: Attachment | None = None  # the state at `token_count`, to be copied
    matched: int = 0  # with several groups, the tokens that the full group has


MISS = Hit(0, [], None)


class Watcher(Protocol):
    """Follows the cache's whole pages. It may read them during a call, and must not call back."""

    def cached(self, node: Node) -> None:
        """The node is new, and keeps its contents until it is evicted."""

    def released(self, path: list[Node]) -> None:
        """A sequence has stopped using these."""

    def evicting(self, nodes: list[Node]) -> None:
        """Their pages or blocks are about to be reused, in this order."""

    def snapshot_cached(self, node: Node) -> None:
        """The node has a new snapshot of the state at its end."""

    def snapshots_evicting(self, nodes: list[Node]) -> None:
        """The pages of those snapshots are about to be reused."""

    def cleared(self) -> None:
        """Every node is gone, and is not to be brought back."""


class PrefixCache:
    """A sequence uses a path from a root; nodes that no path includes are evicted, least recent first."""

    def __init__(self, pool: PagePool) -> None:
        self.watcher: Watcher | None = None
        self._pool = pool
        self._roots: dict[str | None, _Root] = {}
        # Paths are released from the leaf up, so the first entry never has children.
        self._unused: OrderedDict[Any, None] = OrderedDict()  # nodes, and in a subclass attachments

    @property
    def evictable_count(self) -> int:
        return len(self._unused)

    def match(self, salt: str | None, tokens: list[int], limit: int) -> Hit:
        """Find the longest cached prefix of `tokens[:limit]`. Changes nothing."""
        branch: Branch | None = self._roots.get(salt)
        if branch is None:
            return MISS
        shared: list[Node] = []
        start = 0
        while True:
            key = tuple(tokens[start : min(start + PAGE_TOKENS, limit)])
            child = branch.children.get(key) if len(key) == PAGE_TOKENS else None
            if child is None:
                partial, length = branch.closest_child(key)
                return Hit(start + length, shared, partial)
            shared.append(child)
            branch = child
            start += PAGE_TOKENS

    def acquire(self, hit: Hit) -> list[Node]:
        """Protect the hit's whole pages from eviction, and return them as a path."""
        for node in hit.shared:
            self._use(node)
        if hit.partial is not None and not hit.partial.users:
            self._unused.move_to_end(hit.partial)
        return list(hit.shared)

    def extend(
        self, path: list[Node], salt: str | None, tokens: list[int], computed: int, pages: list[int]
    ) -> None:
        """Lengthen `path` over `tokens[:computed]`, taking over the entries of `pages` that hold them.

        Where the tree already has a whole page, `pages` is pointed at it and the duplicate is freed.
        """
        if path and len(path[-1].key) < PAGE_TOKENS:
            self._unlink(path.pop())
        for start in range(len(path) * PAGE_TOKENS, computed, PAGE_TOKENS):
            parent = path[-1] if path else self._root(salt)
            key = tuple(tokens[start : min(start + PAGE_TOKENS, computed)])
            index = len(path)
            closest, length = parent.closest_child(key)
            if closest is not None and length == PAGE_TOKENS:
                self._use(closest)
                self._pool.give_back(pages[index])
                pages[index] = closest.page
                path.append(closest)
                continue
            if length == len(key) and self._has_tail(parent, key):
                continue
            node = parent.children[key] = Node(parent, key, pages[index])
            insort(parent.sorted_keys, key)
            path.append(node)
            if self.watcher is not None and len(key) == PAGE_TOKENS:
                node.digest = next_digest(parent.digest or root_digest(salt), key)
                self.watcher.cached(node)
            if closest is not None and length == len(closest.key) and not closest.users:
                self._drop(closest)  # the new page holds all that this one did

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.users -= 1
            if not node.users:
                self._unused[node] = None
        if self.watcher is not None:
            self.watcher.released([node for node in path if node.digest])

    def evict(self, count: int) -> None:
        """Free `count` pages, at most `evictable_count`."""
        nodes = list(islice(self._unused, count))
        if self.watcher is not None and nodes:
            self.watcher.evicting([node for node in nodes if node.digest])
        for node in nodes:
            self._drop(node)

    def clear(self) -> None:
        """No node may be in use."""
        for node in list(self._unused):
            self._drop(node)
        if self.watcher is not None:
            self.watcher.cleared()

    def nodes(self) -> Iterator[Node]:
        branches: list[Branch] = list(self._roots.values())
        while branches:
            children = branches.pop().children.values()
            branches.extend(children)
            yield from children

    def _root(self, salt: str | None) -> _Root:
        return self._roots.setdefault(salt, _Root(salt))

    def _has_tail(self, parent: Branch, key: Key) -> bool:
        """Whether the children that begin with `key` make a node for it needless. There is one."""
        return True

    def _use(self, node: Node) -> None:
        if not node.users:
            del self._unused[node]
        node.users += 1

    def _drop(self, node: Node) -> None:
        del self._unused[node]
        self._unlink(node)
        self._pool.give_back(node.page)

    def _unlink(self, node: Node) -> None:
        parent = node.parent
        del parent.children[node.key]
        del parent.sorted_keys[bisect_left(parent.sorted_keys, node.key)]
        self._forget_if_empty(parent)

    def _forget_if_empty(self, branch: Branch) -> None:
        if isinstance(branch, _Root) and not branch.children and not branch.snapshots:
            del self._roots[branch.salt]
