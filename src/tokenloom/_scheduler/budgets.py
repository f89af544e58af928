"""Divides one step's prompt tokens between the sequences that have some to read."""

from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.settings import Settings

_MOST_PASSED = 16  # inputs too long for what is left, before the step is called full; bounds a step's work


class PromptBudget:
    """Short prompts are served in order. Long ones split what is left, and half is kept for them."""

    def __init__(self, settings: Settings, reading: list[Sequence]) -> None:
        self._settings = settings
        self._left = settings.prompt_budget
        self._counts: dict[Sequence, int] = {}
        self._sharing: list[Sequence] = []
        self._partial: list[Sequence] = []  # will still have tokens pending after this step
        # Long prompts first, so that their half is set aside before the short ones are served.
        for sequence in sorted(reading, key=self._shares, reverse=True):
            self.add(sequence)

    @property
    def free_tokens(self) -> int:
        """Tokens that the next short prompt may take."""
        kept = (self._settings.prompt_budget + 1) // 2 if self._sharing else 0
        return max(self._left - kept, 0)

    def allows(self, pending: int, is_long: bool) -> bool:
        """Whether a prompt may start: it ends in this step, or one more may be left partly read."""
        if pending <= self.free_tokens:
            return True
        if len(self._partial) >= self._settings.max_partial:
            return False
        long_count = sum(sequence.is_long for sequence in self._partial)
        return not is_long or long_count < self._settings.max_long_partial

    def add(self, sequence: Sequence) -> None:
        count = 0
        if self._shares(sequence):
            self._sharing.append(sequence)
        else:
            count = min(sequence.readable, self.free_tokens)
        self._counts[sequence] = count
        self._left -= count
        if count < sequence.pending:
            self._partial.append(sequence)

    def discard(self, sequence: Sequence) -> None:
        self._left += self._counts.pop(sequence, 0)
        for group in (self._sharing, self._partial):
            if sequence in group:
                group.remove(sequence)

    def close(self) -> list[tuple[Sequence, int]]:
        """Each sequence that has tokens in this step, with their count."""
        for index, sequence in enumerate(self._sharing):
            share, extra = divmod(self._left, len(self._sharing))
            self._counts[sequence] = min(share + (index < extra), sequence.readable)
        return [(sequence, count) for sequence, count in self._counts.items() if count]

    def _shares(self, sequence: Sequence) -> bool:
        # The last piece of a long prompt is served as a short one: its first token is one step away.
        return sequence.is_long and sequence.pending > self._settings.prompt_budget


class WholeBudget:
    """For an encoder, which reads inputs whole. The first always runs, even if it exceeds the budget."""

    def __init__(self, settings: Settings) -> None:
        self._left = settings.prompt_budget
        self._counts: dict[Sequence, int] = {}
        self._passed = 0

    @property
    def free_tokens(self) -> int:
        return max(self._left, 0) if self._passed < _MOST_PASSED else 0

    def allows(self, pending: int, is_long: bool) -> bool:
        if pending <= self._left or not self._counts:
            return True
        self._passed += 1
        return False

    def add(self, sequence: Sequence) -> None:
        self._counts[sequence] = sequence.pending
        self._left -= sequence.pending

    def discard(self, sequence: Sequence) -> None:
        self._left += self._counts.pop(sequence, 0)

    def close(self) -> list[tuple[Sequence, int]]:
        return list(self._counts.items())


def fit_tiles(reads: list[tuple[Sequence, int]]) -> list[tuple[Sequence, int]]:
    """A step encodes one image tile at most."""
    counts, tile_is_taken = dict(reads), False
    for sequence in sorted((s for s in counts if s.tiles), key=lambda sequence: sequence.arrival):
        if (tiles := sequence.tiles) and (left := tiles.left_at(sequence.computed)):
            # A chunk may start among tokens that see each other, since the cached ones have seen the
            # rest. It may not end there, whatever the budget.
            counts[sequence] = 0 if tile_is_taken else max(counts[sequence], min(left, tiles.longest_uncut))
            tile_is_taken = True
    return [(sequence, count) for sequence, count in counts.items() if count]


class Budgets:
    """One for each key's crowds and one for its other calls, so that none waits behind another's prompts.

    The pacer then cuts the step down to one budget. An encoder's inputs cannot be cut, so they all share one.
    """

    def __init__(self, settings: Settings, reading: list[Sequence]) -> None:
        self._settings = settings
        lanes: dict[object, list[Sequence]] = {}
        for sequence in reading:
            lanes.setdefault(self._lane(sequence), []).append(sequence)
        self._budgets = {lane: self._new(sequences) for lane, sequences in lanes.items()}

    def of(self, sequence: Sequence) -> PromptBudget | WholeBudget:
        if (lane := self._lane(sequence)) not in self._budgets:
            self._budgets[lane] = self._new([])
        return self._budgets[lane]

    def close(self) -> list[tuple[Sequence, int]]:
        return [read for budget in self._budgets.values() for read in budget.close()]

    def _lane(self, sequence: Sequence) -> object:
        member = sequence.member
        return None if self._settings.whole_prompts else (member.caller, member.call.is_crowd)

    def _new(self, reading: list[Sequence]) -> PromptBudget | WholeBudget:
        settings = self._settings
        return WholeBudget(settings) if settings.whole_prompts else PromptBudget(settings, reading)
