"""Closes a thought that has used up its budget."""

import numpy as np

from tokenloom._backends.runner import Floats
from tokenloom._executor.sampling.grammar_mask import GrammarMask
from tokenloom._protocol.sampling import ThinkingBudget

_OTHER_TEXT = b"\xff"  # stands for a token that is no part of a marker


class ThoughtCloser:
    """A `LogitEdit` that depends only on the reply's tokens. It must come after every other."""

    def __init__(self, budget: ThinkingBudget, grammar: GrammarMask | None) -> None:
        self._budget = budget
        self._grammar = grammar
        self._is_open = budget.is_open
        self._is_over = False
        self._tokens_left = budget.tokens
        self._text = b""  # the latest, as far as a marker may have begun in it
        self._closing_count = 0  # how many of the closing tokens the reply ends with

    def apply(self, logits: Floats) -> None:
        if self._is_over or not self._is_open or self._tokens_left > 0:
            return
        token = self._budget.closing[self._closing_count]
        # A grammar may first need the rest of a character.
        if self._grammar is None or self._grammar.admits(token):
            logits.fill(-np.inf)
            logits[token] = 0

    def accept(self, token: int) -> None:
        if self._is_over:
            return
        budget = self._budget
        text = self._text + budget.spellings.get(token, _OTHER_TEXT)
        if self._is_open:
            self._tokens_left -= 1
            if token == budget.closing[self._closing_count]:
                self._closing_count += 1
            else:
                self._closing_count = int(token == budget.closing[0])
        elif (text := text.lstrip()).startswith(budget.opener):
            self._is_open, text = True, text.removeprefix(budget.opener)
        else:
            self._text, self._is_over = text, not budget.opener.startswith(text)
            return
        self._is_over = budget.closer in text or self._closing_count == len(budget.closing)
        self._text = text[-len(budget.closer) :]
