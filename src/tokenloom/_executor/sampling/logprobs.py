"""Log-softmax entries of logits. Scoring and generating share this code, and so their bits."""

from collections.abc import Sequence
from math import isfinite
from typing import cast

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.logprobs import LogprobQuery, Logprobs, ScorableLogits
from tokenloom._backends.runner import MAX_LOGIT_ROWS, Floats, Runner
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import KeptTokens, LogprobOptions, TokenLogprob

IMPOSSIBLE = np.finfo(np.float32).min
"""Stands for a logprob of -inf, which JSON cannot hold."""


def score_rows(
    runner: Runner,
    logits: Floats,
    rows: list[int],
    tokens: Sequence[int],
    options: Sequence[LogprobOptions],
    temperatures: Sequence[float],
) -> list[TokenLogprob]:
    """For rows that nothing has edited or read. A temperature of 1 gives raw logprobs."""
    if hasattr(logits, "logprobs"):  # they lie on a device
        queries = [
            LogprobQuery(row, temperature, each.top, each.token_ids)
            for row, temperature, each in zip(rows, temperatures, options, strict=True)
        ]
        return list(map(gathered_logprob, cast(ScorableLogits, logits).logprobs(queries, tokens), options))
    raw = [row for row, temperature in zip(rows, temperatures, strict=True) if temperature == 1]
    normalizers = dict(zip(raw, runner.log_normalizers(logits, raw), strict=True)) if raw else {}
    return [
        token_logprob(logits[row], normalizers[row], token, wanted)
        if temperature == 1
        else tempered_logprob(runner, logits[row], temperature, token, wanted)
        for row, token, wanted, temperature in zip(rows, tokens, options, temperatures, strict=True)
    ]


def gathered_logprob(found: Logprobs, options: LogprobOptions) -> TokenLogprob:
    _check_finite(found.values[0])
    return TokenLogprob.packed(found.tokens, found.values, options.top)


def _check_finite(value: float) -> None:
    if not isfinite(value):
        raise RequestError("The model's logits for this request are not finite.", 500)


def tempered_logprob(
    runner: Runner, logits: Floats, temperature: float, token: int, options: LogprobOptions
) -> TokenLogprob:
    scaled = _scaled(logits, temperature)
    return token_logprob(scaled, _normalizer(runner, scaled), token, options)


def kept_logprob(
    runner: Runner,
    logits: Floats,
    draw: tuple[float, int, float, float],
    token: int,
    options: LogprobOptions,
) -> TokenLogprob:
    """Over what was left to draw from. `draw` has the temperature, top-k, top-p and min-p."""
    temperature = draw[0]
    if temperature == 0:
        entry = tempered_logprob(runner, logits, 1.0, token, options)
        entry.kept = KeptTokens(np.array([token], "<i4").tobytes(), np.zeros(1, "<f4").tobytes())
        return entry
    scaled = _scaled(logits, temperature)
    kept = _kept_tokens(scaled, _normalizer(runner, scaled), *draw[1:])
    if token not in kept:  # at the very edge, the sampler's float32 sums may keep one more
        kept = np.append(kept, token)
    values = scaled[kept]
    scaled.fill(-np.inf)
    scaled[kept] = values
    normalizer = _normalizer(runner, scaled)
    entry = token_logprob(scaled, normalizer, token, options)
    logprobs = values - np.float32(normalizer)
    entry.kept = KeptTokens(kept.astype("<i4").tobytes(), logprobs.astype("<f4").tobytes())
    return entry


def _scaled(logits: Floats, temperature: float) -> Floats:
    """A copy. At a temperature of 1 it has the same bits."""
    if temperature == 1:
        return logits.copy()
    with np.errstate(over="ignore"):  # to -inf
        scaled: Floats = (logits - logits.max()) / np.float32(temperature)
    return scaled


def _normalizer(runner: Runner, row: Floats) -> float:
    return runner.log_normalizers(row[None], [0])[0]


def _kept_tokens(
    scaled: Floats, normalizer: float, top_k: int, top_p: float, min_p: float
) -> NDArray[np.intp]:
    """Sorts ever more of the likeliest tokens until one is cut, since sorting them all is slow."""
    most, count = top_k if top_k > 0 else len(scaled), 64
    while True:
        count = min(count, most)
        best = np.array(_top_tokens(scaled, count))
        chances = np.exp(scaled[best].astype(np.float64) - normalizer)
        stays = (chances > 0) & (chances >= min_p * chances[0])
        if top_p < 1:
            stays[1:] &= np.cumsum(chances)[:-1] < top_p
        if count == most or not stays[-1]:
            kept: NDArray[np.intp] = best[stays]
            return kept
        count *= 16


def token_logprob(logits: Floats, normalizer: float, token: int, options: LogprobOptions) -> TokenLogprob:
    _check_finite(normalizer)
    top = _top_tokens(logits, options.top) if options.top else []
    tokens = [token, *top, *options.token_ids]
    values: list[float] = np.maximum(logits[tokens] - np.float32(normalizer), IMPOSSIBLE).tolist()
    return TokenLogprob.packed(tokens, values, len(top))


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
            tokens = self._prompt[self.next_position + 1 : self.next_position + 1 + count]
            options = [self._options] * count
            self.entries += score_rows(runner, logits, [*range(count)], tokens, options, [1.0] * count)
            self.next_position += count
