"""Finds marker strings in text that arrives in pieces."""

import re
from collections.abc import Collection


class Markers:
    """A set of markers, none of which contains another."""

    def __init__(self, markers: Collection[str]) -> None:
        self.pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
        self._longest = max(map(len, self._beginnings), default=0)

    def split_undecided(self, text: str) -> tuple[str, str]:
        """Splits off the longest end of `text` that later text could turn into a marker."""
        for start in range(max(0, len(text) - self._longest), len(text)):
            if text[start:] in self._beginnings:
                return text[:start], text[start:]
        return text, ""


class MarkerRemover:
    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._undecided = ""

    def feed(self, text: str, final: bool) -> str:
        *kept, rest = self._markers.pattern.split(self._undecided + text)
        rest, self._undecided = (rest, "") if final else self._markers.split_undecided(rest)
        return "".join(kept) + rest
