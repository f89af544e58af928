"""The sequences that hold no pages, and the order in which they are offered a place."""

from bisect import insort
from collections.abc import Callable

from tokenloom._scheduler.sequence import Sequence

MAX_TIMES_PASSED = 16
"""After this many admissions ahead of it, the oldest sequence goes first and cannot be preempted."""

PREFIX_RANKED = 64  # only the oldest are matched against the cache, which bounds a step's work


def is_overdue(sequence: Sequence) -> bool:
    return sequence.times_passed >= MAX_TIMES_PASSED


class WaitingQueue:
    def __init__(self, policy: str, cached_length: Callable[[Sequence], int]) -> None:
        self.sequences: list[Sequence] = []  # oldest first
        self.policy = policy
        self._cached_length = cached_length

    def add(self, sequence: Sequence) -> None:
        insort(self.sequences, sequence, key=lambda waiting: waiting.arrival)

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)

    def admit(self, sequence: Sequence) -> None:
        oldest = self.sequences[0]
        if oldest.arrival < sequence.arrival:
            oldest.times_passed += 1
        self.remove(sequence)

    def ranked(self) -> list[Sequence]:
        """A snapshot by priority, and then in the policy's order. Ties go to the older sequence."""
        overdue = self.sequences[:1] if self.sequences and is_overdue(self.sequences[0]) else []
        rest = self.sequences[len(overdue) :]
        if self.policy == "lpm" and len(rest) > 1:
            rest[:PREFIX_RANKED] = sorted(rest[:PREFIX_RANKED], key=self._cached_length, reverse=True)
        rest.sort(key=lambda sequence: -sequence.priority)
        return overdue + rest

    def unstarted_since(self, moment: float) -> list[Sequence]:
        """Those that were submitted before `moment` and have not had a step. Failover exempts one."""
        found = []
        for sequence in self.sequences:
            if sequence.submitted_at >= moment:
                break
            if sequence.started_at is None and not sequence.has_moved:
                found.append(sequence)
        return found
