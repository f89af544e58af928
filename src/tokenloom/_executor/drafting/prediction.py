"""Follows a reply through its request's prediction, and finds the place again after an edit.

The place depends on the tokens alone, so what counts as predicted is the same under any load.
"""

from bisect import bisect_right
from typing import NamedTuple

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
_LEAST_CHANCE = 0.02

# A short replacement may be a renaming, and is then made again wherever the same tokens come.
_MOST_REPLACED = 8
_SEEN_ONCE_CHANCE, _SEEN_AGAIN_CHANCE = 0.5, 0.95


class _Replacement(NamedTuple):
    old: list[int]
    new: list[int]
    chance: float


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
        self._since_left: list[int] = []  # the reply's tokens
        self._replacements: dict[int, _Replacement] = {}  # by their first old token

    def take(self, tokens: list[int]) -> list[int]:
        """Follow the reply's next tokens. Returns the indexes of those that were expected.

        Each token of the prediction counts once, however often the reply repeats it.
        """
        expected = []
        for index, token in enumerate(tokens):
            self._recent = self._recent[1 - _SEARCHES[0][0] :] + chr(token)
            self._since_left.append(token)
            cursor = self._cursor
            if cursor >= len(self._tokens):
                self._find_place()
                continue
            is_hit = self._tokens[cursor] == token
            if self._replacement_at(cursor) is None:
                self._counts[bisect_right(_GRADE_RUNS, self._run) - 1].add(is_hit, 1, _MEMORY)
            elif is_hit:
                del self._replacements[token]
            if not is_hit:
                self._find_place()
                continue
            if not self._is_used[cursor]:
                self._is_used[cursor] = True
                expected.append(index)
            self._cursor, self._run = cursor + 1, self._run + 1
            if self._run >= _SETTLED_RUN or cursor == self._left_at:
                if len(self._since_left) >= self._run:
                    self._note_replacement()
                self._left_at, self._since_left = cursor + 1, []
        return expected

    def draft(self, depth: int) -> Draft:
        if self._run < _SETTLED_RUN:
            depth = min(depth, _UNSETTLED_DEPTH)
        by_grade = [counts.chance for counts in self._counts]
        tokens: list[int] = []
        chances: list[float] = []
        cursor, chance = self._cursor, 1.0
        while len(tokens) < depth and cursor < len(self._tokens) and chance > _LEAST_CHANCE:
            if replacement := self._replacement_at(cursor):
                chance *= replacement.chance
                tokens += replacement.new
                chances += [chance] * len(replacement.new)
                cursor += len(replacement.old)
            else:
                chance *= by_grade[bisect_right(_GRADE_RUNS, self._run + len(tokens)) - 1]
                tokens.append(self._tokens[cursor])
                chances.append(chance)
                cursor += 1
        return Draft(tokens[:depth], None, chances[:depth])

    def _replacement_at(self, cursor: int) -> _Replacement | None:
        found = self._replacements.get(self._tokens[cursor])
        return found if found and self._tokens[cursor : cursor + len(found.old)] == found.old else None

    def _note_replacement(self) -> None:
        """The present run has just settled the place."""
        end, new = self._cursor - self._run, self._since_left[: -self._run]
        if 0 < end - self._left_at <= _MOST_REPLACED and len(new) <= _MOST_REPLACED:
            old = self._tokens[self._left_at : end]
            is_known = self._replacements.get(old[0], ())[:2] == (old, new)
            chance = _SEEN_AGAIN_CHANCE if is_known else _SEEN_ONCE_CHANCE
            self._replacements[old[0]] = _Replacement(old, new, chance)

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
        self._cursor, self._run = left_at + (len(self._since_left) == 1 and left_at > 0), 0
