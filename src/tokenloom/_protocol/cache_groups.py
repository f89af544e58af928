"""What a model keeps for a sequence. There are three groups, and all take equal pages from one pool.

| Group | Holds | A sequence can resume at a position if |
|---|---|---|
| full | KV for every token, a page for each block of `PAGE_TOKENS` | the pages before it are there |
| window | KV of the layers that see only the latest tokens | the blocks within `window` of it are there |
| state | What recurrent layers have summed up | a snapshot was taken exactly there |
"""

from typing import Literal, NamedTuple

Group = Literal["full", "window", "state"]

NO_PAGE = -1
"""Stands in a window's table for a block that has been freed."""


class CacheGroups(NamedTuple):
    """Every shard of a model has the same. The default is a model with only the full group."""

    window: int = 0  # the widest in the window group; a query sees keys that are less than this far
    window_pages: int = 0  # that hold one block of the window group
    state_pages: int = 0  # that hold one state
    state_bytes: int = 0  # of a state that is read out
    # For each layer that stores KV, in order: its group, and its bytes in a block that is read out.
    layers: tuple[tuple[Group, int], ...] = ()


class GroupPages(NamedTuple):
    """A span's pages in the window and state groups."""

    window: list[int]  # `window_pages` entries for each block from position 0 on, as far as the span goes
    state: list[int]  # has the state before the span's first token; a span at position 0 does not read it
    # Positions inside the span or at its end, ascending, and the pages that get the state before each.
    snapshots: tuple[tuple[int, list[int]], ...] = ()
    is_draft: bool = False  # `state` is left as it is, until `Runner.accept`; spans may then share it
