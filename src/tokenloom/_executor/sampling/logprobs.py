"""Log-softmax entries of raw logits. Scoring and generating share this code, and so their bits."""

from math import isfinite

import numpy as np

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Floats, Runner
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import LogprobOptions, TokenLogprob

IMPOSSIBLE = np.finfo(np.float32).min
"""Stands for a logprob of -inf, which JSON cannot hold."""


def token_logprob(logits: Floats, normalizer: float, token: int, options: LogprobOptions) -> TokenLogprob:
    if not isfinite(normalizer):
        raise RequestError("The model's logits for this request are not finite.", 500)
    top = _top_tokens(logits, options.top) if options.top else []
    tokens = [token, *top, *options.token_ids]
    values: list[float] = np.maximum(logits[tokens] - np.float32(normalizer), IMPOSSIBLE).tolist()
    pairs = list(zip(values, tokens, strict=True))
    return TokenLogprob(token, values[0], pairs[1 : 1 + len(top)], pairs[1 + len(top) :])


def _top_tokens(logits: Floats, count: int) -> list[int]:
    """Highest first; among equals the lowest id, which a partition alone would leave to the CPU."""
    threshold = np.partition(logits, -count)[-count]
    candidates = np.flatnonzero(logits >= threshold)
    best: list[int] = candidates[np.argsort(-logits[candidates], kind="stable")[:count]].tolist()
    return best


class PromptScorer:
    """Collects a prompt's logprobs over its chunks. A position that is run again is not scored again."""

    def __init__(self, prompt: list[int], start: int, options: LogprobOptions) -> None:
        self.entries = [TokenLogprob(token, None) for token in prompt[start : start + 1]]
        self.next_position = start  # its logits score the token after it
        self._prompt = prompt
        self._options = options

    def read(self, runner: Runner, output_offset: int, end: int) -> None:
        """Score from the positions before `end`. Position p is the step's output `p + output_offset`."""
        end = min(end, len(self._prompt) - 1)
        while (count := min(end - self.next_position, MAX_LOGIT_ROWS)) > 0:
            logits = runner.logits(self.next_position + output_offset, count)
            for row, normalizer in enumerate(runner.log_normalizers(logits, list(range(count)))):
                self.next_position += 1
                token = self._prompt[self.next_position]
                self.entries.append(token_logprob(logits[row], normalizer, token, self._options))
