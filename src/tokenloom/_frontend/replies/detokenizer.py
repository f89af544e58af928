"""Turns a reply's tokens into text as they arrive, and finds the end of reasoning."""

from codecs import utf_8_decode

from tokenloom._checkpoints.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only. One that the reply never completes is left out."""

    __slots__ = ("_partial_character", "_skipped_ids", "_token_bytes")

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped_ids = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._partial_character = b""

    def add(self, token: int) -> str:
        if token in self._skipped_ids:
            return ""
        data = self._partial_character + self._token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        self._partial_character = data[used:]
        return text


class ReasoningTokenCounter:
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
