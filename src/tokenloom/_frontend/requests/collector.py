"""Keeps Python's garbage collector from walking large requests, which stops every stream meanwhile."""

import asyncio
import gc
from time import monotonic

from tokenloom._heap import resident_bytes

_MOST_WALKED_BYTES = 32 << 20  # of requests: about 25 ms of walking
_CHECK_SECONDS = 0.25  # by then, the objects of a call that ended are gone
_LONGEST_PAUSE_SECONDS = 600.0


class Collector:
    """Pauses collection while requests hold much. It is for a process that does nothing but serve.

    Requests are freed without it. Lest a cycle that we do not know of keep them, it runs anyway when the
    process has grown by more than the budget.
    """

    def __init__(self) -> None:
        self._is_paused = self._holds_much = self._held_much = False
        self._budget = self._most_resident = 0
        self._due = 0.0

    def note(self, held: int, budget: int) -> None:
        self._holds_much, self._budget = held > _MOST_WALKED_BYTES, budget
        self._held_much |= self._holds_much
        if self._holds_much and not self._is_paused:
            self._is_paused = True
            gc.disable()
            self._most_resident = (resident_bytes() or 0) + budget
            self._due = monotonic() + _LONGEST_PAUSE_SECONDS
            self._check()

    def _check(self) -> None:
        if not self._held_much:
            self._is_paused = False
            gc.enable()
            return
        self._held_much = self._holds_much
        if (resident_bytes() or 0) > self._most_resident or monotonic() > self._due:
            gc.collect()
            # What is left is no garbage, so it must not cause the next collection.
            self._most_resident = max(self._most_resident, (resident_bytes() or 0) + self._budget // 4)
            self._due = monotonic() + _LONGEST_PAUSE_SECONDS
        asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)
