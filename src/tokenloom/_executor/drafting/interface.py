"""What the executor asks of a drafter. A draft changes a reply's speed and never its tokens.

A step calls `copy_page` for each of its copies, then `propose` if it wants drafts, then runs the
target, then calls `observe`. Lists that a drafter is handed are read-only and valid during the call.

Page ids are the target's, of its full group. A drafter with a model may mirror those pages in its own pool,
so that prefix-cache hits, chunking and retraction need nothing more of it. At any time a page may pass to
another sequence, and then changes as `copy_page`, `forget_pages` and `observe` report.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from tokenloom._executor.sampling.grammar_mask import GrammarMask
from tokenloom._protocol.worker import Submit

BorrowPages = Callable[[int], list[int]]
"""Lends that many pages, of unknown contents, until the step ends. Gives none if it cannot give all."""


class DraftRequest(msgspec.Struct, gc=False):
    """A sequence that is decoding. `observe` has seen, or the cache held, all its tokens but the last."""

    id: int
    tokens: list[int]  # prompt and reply so far; zeros stand for supplied embeddings
    pages: list[int]  # cover len(tokens) + depth positions; those from len(tokens) - 1 on are scratch
    depth: int  # at least 1: the most tokens on one path of the draft
    draw: tuple[float, int, float, float, int, int]  # `Draw(row, *draw, position)` is the target's own
    least_chance: float  # a token that is less likely than this to be reached and accepted is a loss
    grammar: GrammarMask | None
    level_prices: Sequence[float] = ()  # for a model: the least chance at which each level repays its time


class Draft(msgspec.Struct, frozen=True, gc=False):
    """Guesses for the positions from `len(request.tokens)` on. Ids must be in the target's vocabulary."""

    tokens: list[int]  # may be empty
    # None for a chain. In a tree, each token's parent: an earlier index, or -1 for the last known token.
    # Siblings differ, and the likelier comes first. Every root-to-leaf path costs its length in rows.
    parents: list[int] | None = None
    # For a chain, each token's chance of being reached and accepted. It is cut to what is worth checking.
    chances: list[float] | None = None


class Run(msgspec.Struct, gc=False):
    """The rows of one sequence that the target ran and kept: a piece of a prompt, or an accepted path."""

    id: int
    tokens: list[int]  # one for each row, at least one; zeros stand for supplied embeddings
    start: int  # position of the first
    pages: list[int]
    first_row: int  # among all rows of the target's last `forward`; the others follow it
    next_token: int | None  # the token after the last row, from the prompt or just picked, if there is one


class Drafter(Protocol):
    max_depth: int  # no request asks for more

    # True if drafts cost next to nothing and heed `least_chance`. Otherwise the executor chooses `depth`
    # from the request's acceptance and the time that `propose` takes, and `least_chance` may be ignored.
    weighs_own_drafts: bool
    # Such a model's chains end where `level_prices` say, whatever the `depth`, and take turns with n-grams.
    gives_chances: bool

    def add(self, request: Submit) -> None:
        """A request has come. Its first run starts wherever the prefix cache lets it."""

    def remove(self, sequence_id: int, tokens: list[int]) -> None:
        """The request has ended with this prompt and reply; called after the `observe` of its last step."""

    def flush(self) -> None:
        """Forget all earlier requests. Any that is open has no pages."""

    def release_kv(self) -> None:
        """Give the memory of any pool back to the system. No sequence has pages."""

    def copy_page(self, source: int, target: int) -> None:
        """The target has copied a page for a sequence that shares only its beginning."""

    def forget_pages(self, pages: list[int]) -> None:
        """The target has filled these pages from a cache tier or a peer."""

    def propose(self, requests: Sequence[DraftRequest], borrow: BorrowPages) -> list[Draft]:
        """One draft for each request. A sequence may be left out of any number of steps."""

    def observe(self, runs: Sequence[Run]) -> None:
        """Follows every step, with one run for each sequence in it, before the target runs again.

        A retracted sequence comes back with runs over positions that were reported before.
        """
