"""Drafts with an EAGLE or EAGLE3 head, or with the model's own multi-token head.

The target retains each token's feature with its KV page, so features outlive chunking, come with a
prefix-cache hit and return after a retraction. The head reads them only when a draft is wanted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Draw, Floats, Span
from tokenloom._executor.drafting.interface import BorrowPages, Draft, DraftRequest, Run
from tokenloom._executor.drafting.own_pages import OwnCache, OwnPages
from tokenloom._executor.image_features import RopePlaces
from tokenloom._models.loader import LoadedModel
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import Submit

ROOT = -1

_DEFAULT_DEPTH = 5
_DEFAULT_TREE_TOKENS = 7
_CATCH_UP_ROWS = 512  # in one step of the head, which bounds its working memory
_BATCHED_ROWS = 16  # a request that lacks more entries than this catches up in steps of its own


class _Node(NamedTuple):
    token: int
    parent: int
    chance: float  # of being reached and accepted; never more than the parent's
    leads: bool  # it and all its ancestors are first guesses


class GuessTree:
    """One sequence's guesses, grown likeliest first, as in EAGLE-2.

    `least_chance` prunes side branches. Whether the first guesses pay is settled by the depth.
    """

    def __init__(self, max_tokens: int, least_chance: float) -> None:
        self._max_tokens = max_tokens
        self._least_chance = least_chance
        self._nodes: list[_Node] = []
        self._level_start = 0

    def add_children(self, parent: int, tokens: list[int], chances: list[float]) -> None:
        above = _Node(0, ROOT, 1.0, True) if parent == ROOT else self._nodes[parent]
        for order, (token, chance) in enumerate(zip(tokens, chances, strict=True)):
            node = _Node(token, parent, above.chance * min(chance, 1.0), above.leads and not order)
            if node.leads or node.chance >= self._least_chance:
                self._nodes.append(node)

    def close_level(self, width: int) -> list[tuple[int, int, int]]:
        """The newest nodes that are worth a step of the head, as (node, token, parent)."""
        first, self._level_start = self._level_start, len(self._nodes)
        # A child ranks below its parent, so the last node to make the cut can have none that does.
        best = [index for index in self._ranked()[: self._max_tokens - 1] if index >= first]
        return [(index, self._nodes[index].token, self._nodes[index].parent) for index in best[:width]]

    def draft(self) -> Draft:
        kept = sorted(self._ranked()[: self._max_tokens])
        places = {ROOT: ROOT} | {index: place for place, index in enumerate(kept)}
        parents = [places[self._nodes[index].parent] for index in kept]
        is_chain = all(parent == place - 1 for place, parent in enumerate(parents))
        return Draft([self._nodes[index].token for index in kept], None if is_chain else parents)

    def _ranked(self) -> list[int]:
        """The sort is stable, so a parent always comes before its children."""
        return sorted(range(len(self._nodes)), key=lambda index: -self._nodes[index].chance)


class _Branch(NamedTuple):
    """A node of a tree, and the span whose last row guesses its children."""

    request: DraftRequest
    tree: GuessTree
    node: int
    span: Span


class EagleDrafter:
    """The head's entry at position p is made of the feature at p and the token at p + 1."""

    weighs_own_drafts = False
    gives_chances = False

    def __init__(self, target: LoadedModel, max_depth: int, width: int, max_tokens: int) -> None:
        assert target.eagle_head is not None, "the target was loaded under other settings"
        self.max_depth = max_depth
        self._width = width
        self._max_tokens = max_tokens
        self._target = target.runner
        self._head = target.eagle_head.runner
        self._token_ids = target.eagle_head.token_ids
        self._vocab_size = target.vocab_size
        self._pages = OwnPages(self._head, target.pool.blocks)
        self._has_rope_axes = target.vision is not None and target.vision.has_rope_axes
        self._places: dict[int, RopePlaces] = {}  # of the requests whose images move their positions

    def add(self, request: Submit) -> None:
        """A request gets pages with its first draft."""
        if request.tiles is not None and self._has_rope_axes:
            self._places[request.id] = RopePlaces(request.tiles)

    def remove(self, sequence_id: int, tokens: list[int]) -> None:
        self._pages.release(sequence_id)
        self._places.pop(sequence_id, None)

    def flush(self) -> None:
        """Nothing outlives a request."""

    def release_kv(self) -> None:
        self._pages.release_all()
        self._head.release_kv()

    def copy_page(self, source: int, target: int) -> None:
        """The features are a part of the target's page."""

    def forget_pages(self, pages: list[int]) -> None:
        """The features have come with the pages."""

    def observe(self, runs: Sequence[Run]) -> None:
        """The target has retained the features."""

    def propose(self, requests: Sequence[DraftRequest], borrow: BorrowPages) -> list[Draft]:
        trees = [GuessTree(self._max_tokens, request.least_chance) for request in requests]
        in_use = {request.id for request in requests}
        roots = []
        for request, tree in zip(requests, trees, strict=True):
            if cache := self._pages.reserve(request.id, len(request.tokens) + request.depth - 2, in_use):
                roots.append(_Branch(request, tree, ROOT, self._catch_up(request, cache)))
        block = MAX_LOGIT_ROWS // self._width
        for first in range(0, len(roots), block):
            branches, depth = roots[first : first + block], 1
            while branches:
                self._guess(branches, depth)
                branches = self._next_level(branches, depth)
                depth += 1
            self._pages.release_forks()
        return [tree.draft() for tree in trees]

    def _catch_up(self, request: DraftRequest, cache: OwnCache) -> Span:
        """Run the entries that the cache lacks, but for a short tail, which is returned."""

        def span(start: int, end: int) -> Span:
            features = self._target.retained(request.pages, start, end - start)
            return self._span(request, request.tokens[start + 1 : end + 1], start, cache.pages, features)

        end = len(request.tokens) - 1
        start, cache.filled = min(cache.filled, end - 1), end
        while end - start > _BATCHED_ROWS:
            stop = min(start + _CATCH_UP_ROWS, end - 1)
            self._head.forward([span(start, stop)], [])
            start = stop
        return span(start, end)

    def _span(
        self, request: DraftRequest, tokens: list[int], start: int, pages: list[int], rows: Floats
    ) -> Span:
        places = self._places.get(request.id)
        positions, shift = places.of(start, len(tokens)) if places else (None, 0)
        return Span(tokens, start, pages, None, rows, rope_positions=positions, rope_shift=shift)

    def _guess(self, branches: list[_Branch], depth: int) -> None:
        """Give each branch its children. They are drawn with the target's own randomness."""
        head, rows = self._head, list(range(len(branches)))
        last_rows = np.cumsum([len(branch.span.tokens) for branch in branches]) - 1
        head.forward([branch.span for branch in branches], last_rows.tolist())
        logits = self._by_target_id(head.logits(0, len(branches)))
        draws = [
            Draw(row, *branch.request.draw, len(branch.request.tokens) + depth - 1)
            for row, branch in enumerate(branches)
        ]
        if self._width == 1:
            for branch, token in zip(branches, head.sample(logits, draws), strict=True):
                if token >= 0:
                    branch.tree.add_children(branch.node, [token], [1.0])
            return

        normalizers = head.log_normalizers(logits, rows)
        picks: list[dict[int, float]] = [{} for _ in branches]  # each token's probability
        for _ in range(self._width):
            for row, token in enumerate(head.sample(logits, draws)):
                if token >= 0:
                    picks[row][token] = float(np.exp(logits[row, token] - normalizers[row]))
                    logits[row, token] = -np.inf
        for branch, picked in zip(branches, picks, strict=True):
            # The first token drawn is the best guess even if it was unlikely, so chances go by order.
            branch.tree.add_children(branch.node, list(picked), sorted(picked.values(), reverse=True))

    def _by_target_id(self, logits: Floats) -> Floats:
        """A token's randomness goes by its id, so a draft vocabulary is spread out over the target's."""
        if self._token_ids is None:
            return logits
        spread = np.full((len(logits), self._vocab_size), -np.inf, np.float32)
        for row, scores in zip(spread, logits, strict=True):
            row[self._token_ids] = scores
        return spread

    def _next_level(self, branches: list[_Branch], depth: int) -> list[_Branch]:
        states = self._head.raw_states(0, len(branches))
        rows = {(branch.tree, branch.node): row for row, branch in enumerate(branches)}
        continued, children = set(), []
        for tree, request in {branch.tree: branch.request for branch in branches}.items():
            if depth == request.depth:
                continue
            position = len(request.tokens) + depth - 2
            for node, token, parent in tree.close_level(self._width):
                row = rows[tree, parent]
                # One child goes on in its parent's pages, so a chain copies nothing.
                inherited = branches[row].span.pages
                if pages := self._pages.fork(inherited, position) if row in continued else inherited:
                    span = self._span(request, [token], position, pages, states[row : row + 1])
                    children.append(_Branch(request, tree, node, span))
                continued.add(row)
        return children


def load_eagle(config: EngineConfig, target: LoadedModel) -> EagleDrafter:
    """`load_model` has loaded the head beside the target, and checked it."""
    width, depth = config.speculative_eagle_topk or 1, config.speculative_num_steps or _DEFAULT_DEPTH
    max_tokens = depth if width == 1 else max(depth, _DEFAULT_TREE_TOKENS)
    if config.speculative_num_draft_tokens is not None:
        max_tokens = config.speculative_num_draft_tokens - 1
    return EagleDrafter(target, min(depth, max_tokens), width, max_tokens)
