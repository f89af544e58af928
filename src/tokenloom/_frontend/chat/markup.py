"""Markup is the text that a format puts around names and values. Private characters mark its slots."""

import re
from collections.abc import Collection, Sequence

NAME, KEY, TYPE, ID, INDEX, WORD = SLOTS = "\uf8f0\uf8f1\uf8f2\uf8f3\uf8f4\uf8f5"

TAG = re.compile(rf"<[^<>\s={SLOTS}]+>|\[/?[A-Z][A-Z_ ]+\]|◁[^◁▷]+▷")
_PIECE = re.compile(rf"{TAG.pattern}|[^\W_]+|.", re.DOTALL)


def pieces(markup: str) -> list[str]:
    """Tags, words and single characters, so that what two texts share never ends inside a tag."""
    return _PIECE.findall(markup)


def shared_start(*texts: str) -> str:
    return "".join(_shared([pieces(text) for text in texts]))


def shared_end(*texts: str) -> str:
    return "".join(reversed(_shared([pieces(text)[::-1] for text in texts])))


def _shared(lists: Sequence[list[str]]) -> list[str]:
    shared = []
    for first, *others in zip(*lists, strict=False):
        if any(other != first for other in others):
            break
        shared.append(first)
    return shared


def before_slots(markup: str) -> str:
    return re.split(f"[{SLOTS}]", markup)[0]


def fill(markup: str, values: dict[str, str]) -> str:
    return markup.translate({ord(slot): values.get(slot, "") for slot in SLOTS})


class Markers:
    """A set of markers. Where one begins another, the longer one counts."""

    def __init__(self, markers: Collection[str]) -> None:
        longest_first = sorted(markers, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
        self._longest = max(map(len, self._beginnings), default=0)

    def undecided_from(self, text: str, start: int = 0) -> int:
        """Where the longest end of `text` begins that later text could turn into a marker."""
        for at in range(max(start, len(text) - self._longest), len(text)):
            if text[at:] in self._beginnings:
                return at
        return len(text)
