"""Lets the workers of several models split the cores while more than one of them has work.

Each has a byte in a file that all map, and sets it while it is busy. Before a step it takes its part of the
cores, and its other threads sleep. No worker ever waits for another, so a long or stuck step holds up nobody.
"""

import mmap

from tokenloom._backends.cpu import _core, machine
from tokenloom._protocol.placement import Placement


class CoreSharing:
    """A worker starts out busy, since loading takes the cores too."""

    def __init__(self, placement: Placement) -> None:
        self._flags: mmap.mmap | None = None
        self._slot = placement.busy_slot
        self._seen = b""
        self._limit = 0
        if placement.busy_file is not None:
            try:
                with open(placement.busy_file, "r+b") as file:
                    self._flags = mmap.mmap(file.fileno(), 0)
            except OSError:  # a cleaner of temporary files has taken it, which costs only speed
                return
            self._cores = machine.usable_threads() * placement.replicas_here  # it sees only its own part
            self.work()

    def work(self) -> None:
        if (flags := self._flags) is None:
            return
        flags[self._slot] = 1
        if (busy := flags[:]) != self._seen:
            self._seen = busy
            limit = share_of(self._cores, busy.count(1), busy.count(1, 0, self._slot))
            if limit != self._limit:
                self._limit = limit
                _core.limit_threads(limit)

    def rest(self) -> None:
        if self._flags is not None:
            self._flags[self._slot] = 0


def share_of(cores: int, busy: int, rank: int) -> int:
    """The threads for the busy worker with this `rank` among them, or 0 for no limit."""
    return 0 if busy < 2 else max(cores * (rank + 1) // busy - cores * rank // busy, 1)
