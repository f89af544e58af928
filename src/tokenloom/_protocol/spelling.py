"""Finds the name that a user meant."""

from collections.abc import Iterable


def suggestion(typed: str, known: Iterable[str], likeness: float = 0.72) -> str:
    """A question with which to end a refusal, or nothing if no name is close."""
    from difflib import get_close_matches

    names = {_plain(name): name for name in known}
    word = _plain(typed[:100])
    begun = sorted((name for name in names if len(word) > 2 and name.startswith(word)), key=len)
    close = begun or get_close_matches(word, names, n=1, cutoff=likeness)
    return f"; did you mean {names[close[0]]!r}?" if close else ""


def _plain(name: str) -> str:
    return name.lower().replace("_", "-").lstrip("-")
