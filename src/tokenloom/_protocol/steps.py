"""A step as the scheduler plans it and the executor runs it."""

from typing import NamedTuple

import msgspec

from tokenloom._protocol.cache_groups import GroupPages


class PageCopy(NamedTuple):
    source: int
    target: int


# Every step makes these, and a struct takes a fraction of a named tuple's time to make.
class Chunk(msgspec.Struct, gc=False):
    """One sequence's share of a step."""

    id: int
    tokens: list[int]
    start: int  # position of the first token
    pages: list[int]  # the scheduler's own list: read-only, and valid until the step is committed
    groups: GroupPages | None = None  # likewise; in decoding, its window has a block for each of `pages`


class Plan(msgspec.Struct, gc=False):
    copies: list[PageCopy]  # to be made in order, before any chunk is run
    chunks: list[Chunk]
