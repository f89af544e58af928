"""Fills a step with whole inputs, for a model whose tokens all attend to each other."""

from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.settings import Settings

_MOST_PASSED = 16  # inputs too long for what is left, before the step is called full; bounds a step's work


class WholeBudget:
    """Stands in for `PromptBudget`. The first input always runs, even if it is longer than the budget."""

    def __init__(self, settings: Settings) -> None:
        self._left = settings.prompt_budget
        self._counts: dict[Sequence, int] = {}
        self._passed = 0

    @property
    def room(self) -> int:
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
