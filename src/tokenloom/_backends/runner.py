"""A loaded model as the executor sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom._graph.weights import Floats as Floats
from tokenloom._protocol.cache_groups import Group, GroupPages

MAX_LOGIT_ROWS = 256
"""The most rows that one `logits` call takes, which bounds its memory."""


class Span(NamedTuple):
    """One sequence's share of a step. A step's rows are its spans' tokens, in order."""

    tokens: list[int]
    start: int  # position of the first token; the KV before it is already in `pages`
    pages: list[int]  # covers at least start + len(tokens) tokens
    embeds: Floats | None = None  # replaces the embeddings of the first len(embeds) tokens
    supplied: Floats | None = None  # one row for each token, if the model's graph has `Supplied`
    adapter: int = 0  # a number given to `add_adapter`; 0 is none
    second_segment: int | None = None  # the first position in segment 1, for `Lookup`
    groups: GroupPages | None = None  # needed if the back end's `cache_groups` has a window or a state
    # These two are for a `Rope` with axes. The first tokens have their positions in rows of three columns.
    rope_positions: NDArray[np.int32] | None = None
    rope_shift: int = 0  # added to the position of each other token, on every axis
    mutual_rows: int = 0  # so many first tokens see each other, in layers whose `Attend` is `mutual`


class LowRank(NamedTuple):
    """Adds `up @ (down @ x)` to a projection of `x`, before any activation."""

    down: Floats  # rank by inputs
    up: Floats  # outputs by rank, with the adapter's scale multiplied in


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

    def accept(self, rows: Sequence[tuple[int, int]]) -> None:
        """Advance states over drafts: each pair is the first row of a span of the last step, and a count.

        The spans had `is_draft`. Their states end as if that many of their tokens had been run without it.
        """

    def logits(self, first: int, count: int) -> Floats:
        """Logits of the last step's `outputs[first : first + count]`: writable, valid until the next call.

        They may stay on a device until a row is indexed, so take only the rows that the host needs.
        """

    def hidden_states(self, first: int, count: int) -> Floats:
        """A copy of the final, normalised states of the last step's `outputs[first : first + count]`."""

    def raw_states(self, first: int, count: int) -> Floats:
        """As `hidden_states`, before the final norm."""

    def retained(self, pages: list[int], start: int, count: int) -> Floats:
        """A copy of what the graph's `Retain` kept for `count` positions of a sequence, from `start` on."""

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        """Pick a token for each draw; -1 where a row has a NaN or +inf, or nothing but -inf."""

    def log_normalizers(self, logits: Floats, rows: list[int]) -> list[float]:
        """Log-sum-exp of each row. A logprob is the logit minus this, subtracted in float32."""

    def copy_page(self, source: int, target: int) -> None:
        """Copy one page of any group, so that a sequence can go on from what it only partly shares."""

    def read_pages(self, pages: list[int], group: Group = "full") -> NDArray[np.uint8]:
        """A copy of what the pages hold, with no padding. It suits any runner of equal model and numerics.

        A row is one page of the full group, one block of the window group, or one state.
        """

    def write_pages(self, pages: list[int], rows: NDArray[np.uint8], group: Group = "full") -> None:
        """Fill pages from what `read_pages` gave."""

    def release_kv(self) -> None:
        """Give the memory of the pages, and of a step's rows, back to the system. Later steps take it anew.

        The weights go back when the last reference to the runner and its back end does.
        """

    def adapter_targets(self) -> Mapping[str, tuple[int, int]]:
        """The outputs and inputs of each projection that an adapter may change, by `Projection.name`."""

    def add_adapter(self, number: int, deltas: Mapping[str, LowRank]) -> None:
        """`deltas` are keyed by `Projection.name`, and the caller has checked them against the model."""

    def remove_adapter(self, number: int) -> None: ...

    def take_timings(self) -> dict[str, float]:
        """Seconds spent in each kind of op since the last call. The first call turns the timing on."""

    def stop_timings(self) -> None: ...


class QueueingRunner(Runner, Protocol):
    """Its work runs on a device, in the order of the calls, while the host goes on."""

    def take_kv(self) -> None:
        """Take the pages' memory now. Otherwise the next step does, and cannot go on if it is gone."""

    def launch(
        self, spans: Sequence[Span], outputs: list[int], draws: Sequence[Draw]
    ) -> Callable[[], list[int]]:
        """Queue `forward`, and `sample` with a draw for each output. The result waits for the tokens.

        In `spans`, the token `~i` stands for pick i of the launch before.
        """
