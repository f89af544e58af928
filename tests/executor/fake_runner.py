"""A model whose logits are a hash of the KV that it reads through the page table."""

from typing import Any

import numpy as np

from tests.executor.harness import Harness
from tokenloom._backends.runner import MAX_LOGIT_ROWS
from tokenloom._protocol.config import PAGE_TOKENS

VOCAB_SIZE = 100
HIDDEN_SIZE = 4


def fake_harness(page_count: int = 256, vocab_size: int = VOCAB_SIZE, **options: Any) -> Harness:
    return Harness(FakeRunner(page_count, vocab_size), vocab_size, page_count, **options)


class FakeRunner:
    def __init__(self, page_count: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._pages = [[0] * PAGE_TOKENS for _ in range(page_count)]
        self._outputs: list[int] = []

    def forward(self, spans, outputs):
        assert outputs == sorted(set(outputs))
        states = []
        for tokens, start, pages, embeds, *_ in spans:
            state = 0
            for position in range(start + len(tokens)):
                page, slot = self._pages[pages[position // PAGE_TOKENS]], position % PAGE_TOKENS
                row = position - start
                if row >= 0:
                    assert 0 <= tokens[row] < self._vocab_size
                    is_embedded = embeds is not None and row < len(embeds)
                    page[slot] = hash((state, *embeds[row].tolist()) if is_embedded else (state, tokens[row]))
                state = hash((state, page[slot]))
                if row >= 0:
                    states.append(state % 2**63)
        self._outputs = [states[row] for row in outputs]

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
