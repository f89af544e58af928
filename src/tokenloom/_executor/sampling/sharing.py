"""Lets the replies of one call share what is made from their options, which may be large."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_Source = TypeVar("_Source")
_Made = TypeVar("_Made")


def shared(make: Callable[[_Source], _Made]) -> Callable[[_Source], _Made]:
    """Remembers only the latest result, since such replies come one after another. Nobody may change it."""
    latest: tuple[_Source, _Made] | None = None

    def get(source: _Source) -> _Made:
        nonlocal latest
        found = latest
        if found is None or not (found[0] is source or found[0] == source):
            found = latest = source, make(source)
        return found[1]

    return get


@shared
def token_set(tokens: list[int]) -> frozenset[int]:
    return frozenset(tokens)


@shared
def token_array(tokens: list[int]) -> NDArray[np.intp]:
    return np.array(tokens, np.intp)
