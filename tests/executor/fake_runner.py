"""A model whose logits are a hash of the KV that it reads through the page table."""

from typing import Any

import numpy as np

from tests.executor.harness import Harness
from tokenloom._backends.runner import MAX_LOGIT_ROWS, Span
from tokenloom._protocol.cache_groups import NO_PAGE, CacheGroups
from tokenloom._protocol.config import PAGE_TOKENS

VOCAB_SIZE = 100
HIDDEN_SIZE = 4
GROUPS = {
    "window": CacheGroups(window=20, window_pages=2),
    "state": CacheGroups(state_pages=3),
    "both": CacheGroups(window=45, window_pages=1, state_pages=2),
}


def fake_harness(page_count: int = 256, vocab_size: int = VOCAB_SIZE, **options: Any) -> Harness:
    runner = FakeRunner(page_count, vocab_size, options.get("groups"))
    return Harness(runner, vocab_size, page_count, **options)


class FakeRunner:
    """With `groups` it gives the same logits, and checks that the other groups agree with the full one."""

    def __init__(self, page_count: int, vocab_size: int, groups: CacheGroups | None = None) -> None:
        self._groups = groups
        self._drafts = {}  # by first row: the state's pages, and the state after each token
        self._vocab_size = vocab_size
        self._pages = [[0] * PAGE_TOKENS for _ in range(page_count)]
        self._outputs: list[int] = []

    def forward(self, spans, outputs):
        assert outputs == sorted(set(outputs))
        states, self._drafts = [], {}
        for span in spans:
            tokens, start, pages, embeds, _, _, _, groups, *_ = Span(*span)
            state, history = 0, []
            for position in range(start + len(tokens)):
                page, slot = self._pages[pages[position // PAGE_TOKENS]], position % PAGE_TOKENS
                row = position - start
                if row >= 0:
                    assert 0 <= tokens[row] < self._vocab_size
                    is_embedded = embeds is not None and row < len(embeds)
                    page[slot] = hash((state, *embeds[row].tolist()) if is_embedded else (state, tokens[row]))
                state = hash((state, page[slot]))
                history.append(state)
            if self._groups:
                self._run_groups(groups, start, history, len(states))
            states += [state % 2**63 for state in history[start:]]
        self._outputs = [states[row] for row in outputs]

    def accept(self, rows):
        for first, count in rows:
            pages, states = self._drafts[first]
            self._write_state(pages, states[count - 1])

    def _run_groups(self, groups, start, history, first_row):
        width = self._groups.window_pages
        for position in range(max(start - self._groups.window + 1, 0), len(history)):
            for layer in range(width):
                page = groups.window[position // PAGE_TOKENS * width + layer]
                assert page != NO_PAGE
                if position >= start:
                    self._pages[page][position % PAGE_TOKENS] = history[position] + layer
                assert self._pages[page][position % PAGE_TOKENS] == history[position] + layer
        for layer, page in enumerate(groups.state):
            assert not start or self._pages[page] == [history[start - 1] + layer] * PAGE_TOKENS
        for position, pages in groups.snapshots:
            self._write_state(pages, history[position - 1])
        if groups.is_draft:
            self._drafts[first_row] = groups.state, history[start:]
        else:
            self._write_state(groups.state, history[-1])

    def _write_state(self, pages, state):
        for layer, page in enumerate(pages):
            self._pages[page] = [state + layer] * PAGE_TOKENS

    def logits(self, first, count):
        assert count <= MAX_LOGIT_ROWS
        # Coarse values, so that ties are common.
        return np.round(self._noise(first, count, self._vocab_size) * 4) / 2

    def hidden_states(self, first, count):
        return self._noise(first, count, HIDDEN_SIZE)

    def sample(self, logits, draws):
        tokens = []
        for row, temperature, _, _, _, *counter in draws:
            scores = logits[row]
            if temperature:
                scores = scores / temperature + np.random.default_rng(counter).gumbel(size=len(scores))
            tokens.append(int(scores.argmax()) if np.isfinite(scores.max()) else -1)
        return tokens

    def log_normalizers(self, logits, rows):
        return [float(np.log(np.exp(logits[row]).sum())) for row in rows]

    def copy_page(self, source, target):
        self._pages[target] = list(self._pages[source])

    def _noise(self, first, count, width):
        assert 0 <= first < first + count <= len(self._outputs)
        states = self._outputs[first : first + count]
        return np.stack([np.random.default_rng(state).standard_normal(width, np.float32) for state in states])
