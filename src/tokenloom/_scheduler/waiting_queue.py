"""The sequences that hold no pages, and the order in which they are offered a place."""

from bisect import insort
from collections.abc import Callable, Container, Iterator

from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.shares import Share, Shares

MAX_TIMES_PASSED = 16
"""After this many admissions ahead of it, a key's oldest sequence goes first and cannot be preempted."""

PREFIX_RANKED = 64  # only the oldest are matched against the cache, which bounds a step's work


def is_overdue(sequence: Sequence) -> bool:
    return sequence.times_passed >= MAX_TIMES_PASSED


class WaitingQueue:
    def __init__(self, policy: str, cached_length: Callable[[Sequence], int], shares: Shares) -> None:
        self.sequences: list[Sequence] = []  # oldest first
        self.policy = policy
        self._cached_length = cached_length
        self._shares = shares
        self._by_caller: dict[Share, list[Sequence]] = {}  # likewise

    def add(self, sequence: Sequence) -> None:
        for line in (self.sequences, self._by_caller.setdefault(sequence.member.caller, [])):
            insort(line, sequence, key=lambda waiting: waiting.arrival)

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        line = self._by_caller[sequence.member.caller]
        line.remove(sequence)
        if not line:
            del self._by_caller[sequence.member.caller]

    def admit(self, sequence: Sequence) -> None:
        member = sequence.member
        oldest = self._by_caller[member.caller][0]
        if oldest.arrival < sequence.arrival:
            oldest.times_passed += 1
        self.remove(sequence)
        member.count_running(1)
        member.caller.turn = self._shares.next_turn()
        member.call.started += sequence.started_at is None

    def ranked(self, siblings: int, passed_over: Container[Share]) -> Iterator[Sequence]:
        """Each time, the next of the key that has fewest running. `passed_over` may grow meanwhile.

        So many `siblings`, the samples of one prompt, go together, since they share its pages.
        """
        lines = {caller: self._ranked_within(caller, siblings, passed_over) for caller in self._by_caller}
        while callers := [caller for caller in lines if caller not in passed_over]:
            caller = min(callers, key=lambda caller: (caller.running, caller.turn))
            if (sequence := next(lines[caller], None)) is None:
                del lines[caller]
            else:
                yield sequence

    def unstarted_since(self, moment: float) -> list[Sequence]:
        """Those that were submitted before `moment` and have not had a step. Failover exempts one."""
        found = []
        for sequence in self.sequences:
            if sequence.submitted_at >= moment:
                break
            if sequence.started_at is None and not sequence.has_moved:
                found.append(sequence)
        return found

    def _ranked_within(
        self, caller: Share, siblings: int, passed_over: Container[Share]
    ) -> Iterator[Sequence]:
        """A snapshot by priority, then with the calls taking turns, and then in the policy's order."""
        line = self._by_caller[caller]
        overdue = line[:1] if is_overdue(line[0]) else []
        rest = line[len(overdue) :]
        if self.policy == "lpm" and len(rest) > 1:
            rest[:PREFIX_RANKED] = sorted(rest[:PREFIX_RANKED], key=self._cached_length, reverse=True)
        rest.sort(key=lambda sequence: -sequence.priority)
        calls = dict.fromkeys([sequence.member.call for sequence in line], 0)

        def place(sequence: Sequence) -> tuple[int, int, bool, int]:
            call = sequence.member.call
            ahead = calls[call] - sequence.sample_index % siblings
            calls[call] += 1
            running, started = call.running + ahead, 0 if sequence.retractions else call.started + ahead
            return -sequence.priority, running if running > 0 else 0, call.is_crowd, started

        if overdue and not overdue[0].member.call.running:  # or else its call does not starve
            yield overdue.pop()
        for sequence in sorted(overdue + rest, key=place) if len(calls) > 1 else overdue + rest:
            if sequence.member.call not in passed_over:
                yield sequence
