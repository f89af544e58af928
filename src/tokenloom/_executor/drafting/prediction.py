"""Follows a reply through its request's prediction, and finds the place again after an edit.

The place depends on the tokens alone, so what counts as predicted is the same under any load.
"""

from bisect import bisect_right

from tokenloom._executor.drafting.costs import Acceptance
from tokenloom._executor.drafting.interface import Draft
from tokenloom._executor.drafting.ngram import as_text

MAX_DEPTH = 127  # a step of this many rows is about as efficient as a prompt's

# The reply's last so many tokens are looked for within so many of where it left the prediction. A short
# match is more likely to be chance the further away it is.
_SEARCHES = ((12, 1 << 30), (4, 4096), (2, 256), (1, 24))
_SETTLED_RUN = 8  # a shorter run may be a phrase that new text shares with another place
_UNSETTLED_DEPTH = 11  # enough to settle it

# A token's chance goes by the run of matching tokens before it. These are the shortest run of each grade,
# and the grade's counts before the request has any of its own.
_GRADE_RUNS = (0, 1, 2, 4, 8)
_FIRST_COUNTS = ((1.2, 3.0), (2.4, 4.0), (4.8, 6.0), (11.3, 12.0), (99.3, 100.0))
_MEMORY = 0.998


class PredictionFollower:
    def __init__(self, prediction: list[int]) -> None:
        self._tokens = prediction
        self._text = as_text(prediction)
        self._is_used = bytearray(len(prediction))
        self._counts = [Acceptance(*counts) for counts in _FIRST_COUNTS]
        self._recent = ""  # the end of the reply
        self._cursor = 0  # of the token that is expected next
        self._run = 0
        self._left_at = 0  # the end of the last run that was surely the right place
        self._since_left = 0

    def take(self, tokens: list[int]) -> list[int]:
        """Follow the reply's next tokens. Returns the indexes of those that were expected.

        Each token of the prediction counts once, however often the reply repeats it.
        """
        expected = []
        for index, token in enumerate(tokens):
            self._recent = self._recent[1 - _SEARCHES[0][0] :] + chr(token)
            self._since_left += 1
            cursor = self._cursor
            if cursor >= len(self._tokens):
                self._find_place()
                continue
            is_hit = self._tokens[cursor] == token
            self._counts[bisect_right(_GRADE_RUNS, self._run) - 1].add(is_hit, 1, _MEMORY)
            if not is_hit:
                self._find_place()
                continue
            if not self._is_used[cursor]:
                self._is_used[cursor] = True
                expected.append(index)
            self._cursor, self._run = cursor + 1, self._run + 1
            if self._run >= _SETTLED_RUN or cursor == self._left_at:
                self._left_at, self._since_left = cursor + 1, 0
        return expected

    def draft(self, depth: int, least_chance: float) -> Draft:
        if self._run < _SETTLED_RUN:
            depth = min(depth, _UNSETTLED_DEPTH)
        by_grade = [counts.chance for counts in self._counts]
        chances, chance = [], 1.0
        for run in range(self._run, self._run + min(depth, len(self._tokens) - self._cursor)):
            chance *= by_grade[bisect_right(_GRADE_RUNS, run) - 1]
            if chance <= least_chance:
                break
            chances.append(chance)
        return Draft(self._tokens[self._cursor : self._cursor + len(chances)], None, chances)

    def _find_place(self) -> None:
        text, left_at = self._text, self._left_at
        for length, reach in _SEARCHES:
            # Before the copying begins, a lone token is most likely a part of a preamble.
            if len(self._recent) < length or (length == 1 and not left_at):
                continue
            ending = self._recent[-length:]
            start = text.find(ending, max(left_at - length + 1, 0), left_at + reach)
            if start < 0 and length > 2:
                start = text.rfind(ending, max(left_at - reach, 0), left_at)
            if start >= 0:
                self._cursor, self._run = start + length, length
                return
        # One token has taken another's place, or else the reply will go on where it left.
        self._cursor, self._run = left_at + (self._since_left == 1 and left_at > 0), 0
