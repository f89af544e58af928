"""Drafts with a smaller model that has another tokenizer. The two meet in text.

The draft model reads the target's text as it is. Its own chat template would gain next to nothing:
SmolLM2-135M agrees with 67.6% of SmolLM3-3B's tokens in the target's format, and with 67.9% in its own.
"""

from codecs import utf_8_decode
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Draw, Floats, Span
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._executor.drafting.confidence import Confidence, probability
from tokenloom._executor.drafting.interface import BorrowPages, Draft, DraftRequest, Run
from tokenloom._executor.drafting.own_pages import OwnPages
from tokenloom._models.loader import LoadedModel
from tokenloom._protocol.worker import Submit

# The draft model sees only the end of a text. So a long prompt, which the target may have had cached, costs
# it little, and so does its attention. Matches of n-grams serve for what lies further back.
MAX_CONTEXT = 1024
_FIRST_CONTEXT = 256  # of the target's tokens, and again whenever the context is full
_MAX_LEVELS = 32
_RESPELLED_TOKENS = 4  # new text may merge with the tokens before it
_BATCHED_ROWS = 16  # a request that lacks more than this catches up in a step of its own
_CANDIDATES = 16  # the likeliest tokens, among which the target's randomness picks


class _Spelling:
    """Between a tokenizer's tokens and the bytes in the middle of a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.of = tokenizer.token_bytes
        # Some tokenizers put a space before a text. They are given a character first that merges with none.
        self._lead = "" if self.text(tokenizer.encode("a", False)) == b"a" else "\x01"
        self._lead_length = len(tokenizer.encode(self._lead, False))

    def text(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.of, tokens))

    def tokens(self, text: bytes) -> list[int]:
        """Leaves out a character that is not yet whole."""
        whole, _ = utf_8_decode(text, "ignore", False)
        return self._tokenizer.encode(self._lead + whole, False)[self._lead_length :]


@dataclass
class _Context:
    read: int = 0  # of the target's tokens
    tokens: list[int] = field(default_factory=list)  # the draft model's, for the end of that text
    computed: list[int] = field(default_factory=list)  # those that its pages hold, guesses included


@dataclass
class _Chain:
    request: DraftRequest
    context: _Context
    pages: list[int]
    pending: list[int]  # the draft model's tokens that are to be run next
    text: bytes = b""
    pieces: list[tuple[int, float]] = field(default_factory=list)  # each guess's offset and probability
    draft: Draft = field(default_factory=lambda: Draft([]))


class TranslatingDrafter:
    weighs_own_drafts = False
    gives_chances = True

    def __init__(
        self, draft: LoadedModel, own: Tokenizer, target: Tokenizer, target_vocab_size: int, max_depth: int
    ) -> None:
        self.max_depth = max_depth
        self._runner = draft.runner
        self._own, self._target = _Spelling(own), _Spelling(target)
        self._own_vocab_size, self._target_vocab_size = draft.vocab_size, target_vocab_size
        self._beginning = own.encode("")[:1]  # its BOS, if it has one
        self._max_context = max(min(MAX_CONTEXT, draft.context_length) - _MAX_LEVELS, 2)
        self._pages = OwnPages(draft.runner, draft.page_count)
        self._contexts: dict[int, _Context] = {}
        self._confidence = Confidence()
        self._target_ids: dict[int, int | None] = {}
        self._spread = np.full((1, target_vocab_size), -np.inf, np.float32)

    def add(self, request: Submit) -> None:
        self._contexts[request.id] = _Context()

    def remove(self, sequence_id: int, tokens: list[int]) -> None:
        del self._contexts[sequence_id]
        self._pages.release(sequence_id)

    def flush(self) -> None:
        """No text outlives its request."""

    def release_kv(self) -> None:
        self._pages.release_all()
        self._runner.release_kv()

    def copy_page(self, source: int, target: int) -> None:
        """Its pages have nothing to do with the target's."""

    def forget_pages(self, pages: list[int]) -> None:
        """Its pages have nothing to do with the target's."""

    def observe(self, runs: Sequence[Run]) -> None:
        self._confidence.observe(runs)

    def propose(self, requests: Sequence[DraftRequest], borrow: BorrowPages) -> list[Draft]:
        in_use = {request.id for request in requests}
        chains = {
            each.id: chain for each in requests[:MAX_LOGIT_ROWS] if (chain := self._begin(each, in_use))
        }
        active = list(chains.values())
        while active:
            active = self._extend(active)
        return [chains[request.id].draft if request.id in chains else Draft([]) for request in requests]

    def _begin(self, request: DraftRequest, in_use: set[int]) -> _Chain | None:
        context = self._contexts[request.id]
        if not self._read(context, request.tokens):
            return None
        tokens = context.tokens
        # All at once, or many requests could each hold too few pages to go on.
        if (cache := self._pages.reserve(request.id, self._max_context + _MAX_LEVELS, in_use)) is None:
            return None
        start = _common_length(context.computed, tokens[:-1]) if cache.filled else 0
        if len(tokens) - start > _BATCHED_ROWS:
            self._runner.forward([Span(tokens[start:-1], start, cache.pages)], [])
            start = len(tokens) - 1
        context.computed = tokens[:start]
        cache.filled = len(tokens)
        return _Chain(request, context, cache.pages, tokens[start:])

    def _read(self, context: _Context, known: list[int]) -> bool:
        """Bring the context up to the target's tokens. False if they end within a character."""
        recent = self._target.text(known[-4:])
        if utf_8_decode(recent, "ignore", False)[1] < len(recent):
            return False
        tokens = context.tokens
        is_near = bool(tokens) and len(known) - context.read <= _FIRST_CONTEXT
        if is_near:
            kept = max(len(tokens) - _RESPELLED_TOKENS, len(self._beginning))
            while kept > 0 and _continues_character(self._own.text(tokens[kept : kept + 1])):
                kept -= 1
            text = self._own.text(tokens[kept:]) + self._target.text(known[context.read :])
            tokens[kept:] = self._own_tokens(text)
        if not is_near or len(tokens) > self._max_context:
            # A model expects to find its first token, where attention goes when it has nothing to look at.
            first = known[:1] if len(known) > _FIRST_CONTEXT else []
            ending = self._own_tokens(self._target.text(first + known[-_FIRST_CONTEXT:]))
            tokens[:] = self._beginning + ending
            del tokens[1 : max(len(tokens) - self._max_context // 2, 1)]
        context.read = len(known)
        return bool(tokens)

    def _own_tokens(self, text: bytes) -> list[int]:
        return [token for token in self._own.tokens(text) if token < self._own_vocab_size]

    def _extend(self, chains: list[_Chain]) -> list[_Chain]:
        """Run one level, and return the chains that go on."""
        runner, spans, last_rows, row_count = self._runner, [], [], 0
        for chain in chains:
            computed = chain.context.computed
            spans.append(Span(chain.pending, len(computed), chain.pages))
            computed += chain.pending
            row_count += len(chain.pending)
            last_rows.append(row_count - 1)
        runner.forward(spans, last_rows)
        rows = list(range(len(chains)))
        logits = runner.logits(0, len(chains))
        best = runner.sample(logits, [Draw(row, 0.0, -1, 1.0, 0.0, 0, 0, 0) for row in rows])
        going_on = []
        for row, normalizer in enumerate(runner.log_normalizers(logits, rows)):
            chain, token = chains[row], best[row]
            if token < 0:
                continue
            if chain.request.draw[0] > 0 and self._target_id(token) is not None:
                token = self._draw(chain, logits[row], token)
            chain.pending = [token]
            chain.pieces.append((len(chain.text), probability(logits[row], normalizer, token)))
            chain.text += self._own.of(token)
            chain.draft = self._translate(chain)
            # A few guesses may make one token, or one character. Many that add none lead nowhere.
            most = min(_MAX_LEVELS, 2 * len(chain.draft.tokens) + 4)
            if len(chain.pieces) < most and self._confidence.goes_on(chain.request, chain.draft):
                going_on.append(chain)
        return going_on

    def _translate(self, chain: _Chain) -> Draft:
        """A token is as likely as all the guesses that begin in it."""
        tokens, probabilities = [], []
        end = 0
        for token in self._target.tokens(chain.text)[: chain.request.depth]:
            if token >= self._target_vocab_size:
                break
            start, end = end, end + len(self._target.of(token))
            tokens.append(token)
            probabilities.append(prod(each for offset, each in chain.pieces if start <= offset < end))
        return self._confidence.weigh(chain.request, tokens, probabilities)

    def _draw(self, chain: _Chain, logits: Floats, best: int) -> int:
        """A token's randomness goes by its id, so the candidates are drawn under the target's ids."""
        count = min(_CANDIDATES, len(logits))
        candidates = np.argpartition(logits, -count)[-count:]
        by_target_id: dict[int, int] = {
            id: token
            for token in candidates[
                np.argsort(logits[candidates])
            ].tolist()  # the likeliest has the last word
            if (id := self._target_id(token)) is not None
        }
        ids, request = list(by_target_id), chain.request
        self._spread[0, ids] = logits[list(by_target_id.values())]
        position = len(request.tokens) + len(chain.draft.tokens)
        [drawn] = self._runner.sample(self._spread, [Draw(0, *request.draw, position)])
        self._spread[0, ids] = -np.inf
        return by_target_id.get(drawn, best)

    def _target_id(self, token: int) -> int | None:
        """The target's token that this one's text begins with. A part of a character has none."""
        if token not in self._target_ids:
            ids = self._target.tokens(self._own.of(token))
            self._target_ids[token] = ids[0] if ids and ids[0] < self._target_vocab_size else None
        return self._target_ids[token]


def _continues_character(text: bytes) -> bool:
    return bool(text) and text[0] & 0xC0 == 0x80


def _common_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    start = max(length - 2 * _MAX_LEVELS, 0)
    if first[:start] != second[:start]:
        return 0
    return next((index for index in range(start, length) if first[index] != second[index]), length)
