"""Turns a reply's tokens into text as they arrive, and finds stop strings and the end of reasoning."""

from codecs import utf_8_decode

from tokenloom._frontend.tokenizer import Tokenizer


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


class StopStrings:
    """Holds back text that may become a stop string.

    The match that ends first wins, and of those the longest, so the result does not depend on how the
    text was divided into tokens.
    """

    __slots__ = ("_held", "_keep_match", "_stops", "matched")

    def __init__(self, stops: list[str], keep_match: bool) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show. Add nothing more once `matched` is set."""
        window = self._held + text
        if may_stop and (match := self._first_match(window)):
            end, start = match
            self.matched, self._held = window[start:end], ""
            return window[: end if self._keep_match else start]
        safe = min(_start_of_partial_match(window, stop) for stop in self._stops)
        self._held = window[safe:]
        return window[:safe]

    def flush(self) -> str:
        """The held text, for a reply that ends without a match."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, window: str) -> tuple[int, int] | None:
        """The end and start of the winning match among those that end in the new text."""
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := window.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        return min(matches, default=None)


def _start_of_partial_match(window: str, stop: str) -> int:
    start = window.find(stop[0], max(0, len(window) - len(stop) + 1))
    while start >= 0 and not stop.startswith(window[start:]):
        start = window.find(stop[0], start + 1)
    return start if start >= 0 else len(window)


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
