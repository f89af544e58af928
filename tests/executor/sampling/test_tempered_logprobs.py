"""Logprobs of what the sampler draws from, against float64 arithmetic on the raw ones."""

import numpy as np
import pytest

from tests.executor.fake_runner import VOCAB_SIZE, fake_harness
from tokenloom._backends.cpu import _core
from tokenloom._executor.sampling.logit_edits import RecentRepetitionPenalty, RepetitionPenalty
from tokenloom._executor.sampling.logprobs import kept_logprob
from tokenloom._protocol.worker import LogprobOptions

ALL = list(range(VOCAB_SIZE))


def row(entry):
    return np.array([logprob for logprob, _ in entry.chosen])


def log_softmax(values):
    return values - np.logaddexp.reduce(values)


@pytest.mark.parametrize("temperature", [0.0, 0.6, 1.0])
@pytest.mark.parametrize("bias", [None, {7: 2.0}])
def test_tempered_logprobs_follow_the_edits_and_leave_tokens_and_prompt(temperature, bias):
    raw, tempered = (
        fake_harness().run(
            [1, 2, 3],
            6,
            temperature=temperature,
            logit_bias=bias,
            logprobs=LogprobOptions(0, token_ids=ALL, tempered=is_tempered),
        )
        for is_tempered in (False, True)
    )
    assert (tempered.tokens, tempered.prompt_logprobs) == (raw.tokens, raw.prompt_logprobs)
    for plain, entry in zip(raw.logprobs, tempered.logprobs, strict=True):
        logits = row(plain)
        logits[7] += 2.0 if bias else 0.0
        np.testing.assert_allclose(row(entry), log_softmax(logits / (temperature or 1)), atol=1e-5)
        assert (entry.logprob, entry.kept) == (row(entry)[entry.token], None)


@pytest.mark.parametrize(
    "draw", [(0.7, -1, 0.9, 0.0), (1.0, 5, 0.99, 0.0), (1.3, -1, 1.0, 0.3), (0.0, -1, 0.5, 0.0)]
)
def test_the_kept_tokens_are_those_that_the_sampler_draws(draw):
    device = _core.Device(1)
    logits = np.random.default_rng(0).standard_normal((1, 300), np.float32)
    drawn = set(device.sample(logits, [(0, *draw, seed, 0, 0) for seed in range(20_000)]))
    token = min(drawn)
    entry = kept_logprob(device, logits[0], draw, token, LogprobOptions())
    kept, logprobs = np.frombuffer(entry.kept.ids, "<i4"), np.frombuffer(entry.kept.logprobs, "<f4")
    assert sorted(kept) == sorted(drawn)
    np.testing.assert_allclose(
        logprobs, log_softmax(logits[0, kept].astype(float) / (draw[0] or 1)), atol=1e-5
    )
    assert draw[0] == 0 or entry.logprob == logprobs[list(kept).index(token)]


def test_a_step_reports_the_kept_tokens_only_if_something_is_cut():
    options = {"temperature": 0.8, "logprobs": LogprobOptions(kept_tokens=True)}
    assert all(entry.kept for entry in fake_harness().run([1], 4, top_p=0.5, **options).logprobs)
    assert not any(entry.kept for entry in fake_harness().run([1], 4, **options).logprobs)


def test_repeat_last_n_penalises_the_latest_tokens_once_each():
    text = [1, 2, 3, 3, 4, 3, 5, 5, 6]
    recent = RecentRepetitionPenalty(1.5, text[:5], 4)
    for end in range(5, len(text)):
        found, expected = np.linspace(-1, 1, 8, dtype=np.float32), np.linspace(-1, 1, 8, dtype=np.float32)
        recent.apply(found)
        RepetitionPenalty(1.5, text[end - 4 : end]).apply(expected)
        assert found.tolist() == expected.tolist()
        recent.accept(text[end])
