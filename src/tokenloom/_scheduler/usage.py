"""A snapshot of the scheduler, for reports of load."""

from typing import NamedTuple


class Usage(NamedTuple):
    running: int
    max_running: int
    waiting: int
    retracted: int  # of the waiting
    waiting_tokens: int
    waiting_uncached_tokens: int
    page_count: int
    used_pages: int
    cached_pages: int  # that no sequence uses
    cache_hit_rate: float
