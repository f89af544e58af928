"""Cuts down a drafter's output weights, which are most of what a small model or a head reads for a token."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tokenloom._graph.graph import Graph
from tokenloom._graph.weights import Dtype, Weight


@dataclass(frozen=True)
class _FirstRows:
    whole: Weight
    shape: tuple[int, ...]
    dtype: Dtype
    identity: str

    def read(self) -> NDArray[np.uint8]:
        return self.whole.read()[: self.shape[0]]


def with_short_output(graph: Graph, token_count: int | None) -> Graph:
    """Scores only the first tokens, which a tokenizer's training has made the most frequent ones."""
    whole = graph.output
    if whole is None or token_count is None or token_count >= whole.shape[0]:
        return graph
    shape = (token_count, *whole.shape[1:])
    return replace(graph, output=_FirstRows(whole, shape, whole.dtype, f"{whole.identity}[:{token_count}]"))
