"""Counts the tokens of a reply's reasoning, for a router that parses the text itself."""

from tokenloom._frontend.replies.detokenizer import Detokenizer
from tokenloom._frontend.tokenizer import Tokenizer


class Thought:
    """Runs from the reply's start through the token that completes `closer`. Without one, it is empty."""

    def __init__(self, tokenizer: Tokenizer, closer: str | None) -> None:
        self._detokenizer = Detokenizer(tokenizer, False)
        self._closer = closer
        self._tail = ""
        self._count = 0

    def add(self, tokens: list[int]) -> int:
        """Returns the count so far."""
        for token in tokens:
            if self._closer is None:
                break
            self._count += 1
            self._tail = self._tail[-len(self._closer) :] + self._detokenizer.add(token)
            if self._closer in self._tail:
                self._closer = None
        return self._count
