"""A loaded model as the executor sees it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

MAX_LOGIT_ROWS = 256
"""The most rows that one `logits` call takes, which bounds its memory."""


class Span(NamedTuple):
    """One sequence's share of a step. A step's rows are its spans' tokens, in order."""

    tokens: list[int]
    start: int  # position of the first token; the KV before it is already in `pages`
    pages: list[int]  # covers at least start + len(tokens) tokens
    embeds: Floats | None = None  # replaces the embeddings of the first len(embeds) tokens
    supplied: Floats | None = None  # one row for each token, if the model's graph has `supplied`


class Draw(NamedTuple):
    """How to pick one token. The pick is a pure function of these fields and the logits."""

    row: int  # of the logits
    temperature: float  # 0 is greedy
    top_k: int  # -1 keeps all
    top_p: float
    min_p: float
    seed: int
    sample_index: int
    position: int  # of the token being picked


class Runner(Protocol):
    def forward(self, spans: Sequence[Span], outputs: list[int]) -> None:
        """Run one step and write its KV. `outputs` lists, ascending, the rows whose result is wanted.

        Plain tuples in `Span`'s field order do as well as `Span`s, and so for `Draw`.
        """

    def logits(self, first: int, count: int) -> Floats:
        """Logits of the last step's `outputs[first : first + count]`: writable, valid until the next call."""

    def hidden_states(self, first: int, count: int) -> Floats:
        """A copy of the final, normalised states of the last step's `outputs[first : first + count]`."""

    def raw_states(self, first: int, count: int) -> Floats:
        """As `hidden_states`, before the final norm."""

    def retained(self, pages: list[int], start: int, count: int) -> Floats:
        """A copy of what the graph's `retain` kept for `count` positions of a sequence, from `start` on."""

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        """Pick a token for each draw; -1 where a row has a NaN or +inf, or nothing but -inf."""

    def log_normalizers(self, logits: Floats, rows: list[int]) -> list[float]:
        """Log-sum-exp of each row. A logprob is the logit minus this, subtracted in float32."""

    def copy_page(self, source: int, target: int) -> None:
        """Copy one KV page, so that a sequence can go on from a page that is only partly shared."""
