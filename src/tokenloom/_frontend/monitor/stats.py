"""The server's numbers, as plain data for whatever shows them."""

import contextlib
import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from time import monotonic

from tokenloom._frontend.callers import Caller
from tokenloom._frontend.control.operations import Control
from tokenloom._protocol.control import Load
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import DraftCounts

_BOUNDS = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 1.5, 2, 3, 5, 7)]
_LOAD_SECONDS = 1.0


class Histogram:
    """`counts[i]` is of values above `bounds[i - 1]` and up to `bounds[i]`. The last count has no bound."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, total: float, count: int = 1) -> None:
        """Takes `count` equal values that add up to `total`."""
        self.counts[bisect_left(self.bounds, total / count)] += count
        self.sum += total


@dataclass(slots=True)
class ReplicaTotals:
    """What one replica has sent. `first_tokens` came at a reply's start, and `later_tokens` after it."""

    replies: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    later_tokens: int = 0
    later_token_seconds: float = 0.0


@dataclass(slots=True)
class KeyTotals:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class Stats:
    """Totals since the start, over all replicas. Each of a request's `n` replies counts as a request."""

    def __init__(self, control: Control) -> None:
        self.requests = 0  # that have ended
        self.aborted_requests = 0
        self.retractions = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.host_cached_tokens = 0
        self.transferred_tokens = 0
        self.generated_tokens = 0
        self.first_token_seconds = Histogram(_BOUNDS)
        self.inter_token_seconds = Histogram(_BOUNDS[:24])
        self.request_seconds = Histogram(_BOUNDS)
        self.queue_seconds = Histogram(_BOUNDS)
        self.by_replica: defaultdict[int, ReplicaTotals] = defaultdict(ReplicaTotals)
        self.by_key: dict[Caller, KeyTotals] = {}  # the named ones, from their first request on
        self._control = control
        self._loads: list[Load] = []

    async def loads(self) -> list[Load]:
        """Each replica's gauges: the last ones known, if a long step or a fault keeps the answer."""
        with contextlib.suppress(RequestError):
            self._loads = await self._control.loads(_LOAD_SECONDS)
        return self._loads


_log = logging.getLogger("tokenloom")

_SECONDS_BETWEEN_LINES = 60


class DraftTotals:
    def __init__(self) -> None:
        self.counts = DraftCounts(0, [])
        self._logged = self.counts
        self._logged_at = monotonic()

    def add(self, counts: DraftCounts) -> None:
        pairs = zip_longest(self.counts.histogram, counts.histogram, fillvalue=0)
        self.counts = DraftCounts(self.counts.drafted + counts.drafted, [old + new for old, new in pairs])
        if monotonic() - self._logged_at >= _SECONDS_BETWEEN_LINES:
            self.log()

    def log(self) -> None:
        """Says nothing unless something has been drafted since the last line."""
        counts = self.counts
        if counts.drafted > self._logged.drafted:
            self._logged, self._logged_at = counts, monotonic()
            _log.info(
                "Speculation so far: %d of %d drafted tokens accepted, %.2f tokens a step over %d steps.",
                *(counts.accepted, counts.drafted, counts.accept_length, counts.steps),
            )
