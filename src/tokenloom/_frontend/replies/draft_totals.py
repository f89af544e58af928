"""What speculation has done for all finished replies."""

import logging
from itertools import zip_longest
from time import monotonic

from tokenloom._protocol.worker import DraftCounts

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
