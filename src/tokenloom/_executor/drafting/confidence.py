"""Turns a draft model's probabilities into chances of being accepted, and ends a chain when they are low."""

from collections.abc import Sequence
from itertools import accumulate
from math import exp
from operator import mul

from tokenloom._backends.runner import Floats
from tokenloom._executor.drafting.costs import Acceptance
from tokenloom._executor.drafting.interface import Draft, DraftRequest, Run

_GRADES = 8  # equal ranges of probability
_FIRST_WEIGHT = 8.0  # a grade's first guess counts as this many tokens
_MEMORY = 0.99


class Confidence:
    def __init__(self) -> None:
        # Drafting for SmolLM3-3B, SmolLM2-135M's best token is right about as often as it says. A sampled
        # token shares the target's randomness, and so is often right even if it is unlikely.
        middles = [(grade + 0.5) / _GRADES for grade in range(_GRADES)]
        self._counts = [
            [Acceptance(_FIRST_WEIGHT * (least + (1 - least) * middle), _FIRST_WEIGHT) for middle in middles]
            for least in (0.1, 0.3)
        ]
        self._overall = Acceptance(0.6 * _FIRST_WEIGHT, _FIRST_WEIGHT)
        self._guesses: dict[int, tuple[list[int], list[Acceptance]]] = {}  # in this step

    def weigh(self, request: DraftRequest, tokens: list[int], probabilities: list[float]) -> Draft:
        """The request's draft so far. `observe` learns from the last one."""
        by_grade = self._counts[request.draw[0] > 0]
        counts = [by_grade[min(int(each * _GRADES), _GRADES - 1)] for each in probabilities]
        self._guesses[request.id] = tokens, counts
        return Draft(tokens, None, list(accumulate([each.chance for each in counts], mul)))

    def goes_on(self, request: DraftRequest, draft: Draft) -> bool:
        """Whether one more level is likely to repay its drafting and its row."""
        depth = len(draft.tokens)
        if depth >= request.depth:
            return False
        if not (request.level_prices and draft.chances):
            return True
        return draft.chances[-1] * self._overall.chance > request.level_prices[depth]

    def observe(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if guess := self._guesses.get(run.id):
                picked = [*run.tokens[1:], run.next_token]
                for token, counts, right in zip(*guess, picked, strict=False):
                    counts.add(token == right, 1, _MEMORY)
                    self._overall.add(token == right, 1, _MEMORY)
                    if token != right:
                        break
        self._guesses.clear()


def probability(logits: Floats, normalizer: float, token: int) -> float:
    return exp(min(float(logits[token]) - normalizer, 0.0))
