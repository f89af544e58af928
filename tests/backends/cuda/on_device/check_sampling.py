"""The sampler against the CPU's, which draws from the same random bits."""

import numpy as np
import pytest

from tests.backends.cuda import graphs
from tokenloom._backends.runner import Draw, Span
from tokenloom._executor.sampling.logprobs import score_rows
from tokenloom._protocol.worker import LogprobOptions

SETTINGS = [
    (0, -1, 1, 0),
    (1, -1, 1, 0),
    (2, 5, 1, 0),
    (1.5, -1, 0.4, 0),
    (3, -1, 1, 0.2),
    (2, 40, 0.7, 0.05),
]


@pytest.mark.parametrize(("vocab", "count"), [(53, 60), (9000, 12)])
def test_picks_and_normalizers_are_the_cpus(runner, scalar, vocab, count):
    random = np.random.default_rng(vocab)
    logits = random.normal(0, 3, (3, vocab)).astype(np.float32)
    logits[1] = logits[1].round()  # many ties
    logits[2, ::2] = -np.inf
    seeds = random.integers(2**64, size=count, dtype=np.uint64).tolist()
    draws = [Draw(i // 6 % 3, *SETTINGS[i % 6], seed, i % 4, 7 * i) for i, seed in enumerate(seeds)]
    picks = runner.sample(logits, draws)
    assert picks == scalar.sample(logits, draws)
    assert len(set(picks)) > 5
    assert runner.sample(logits, draws[-1:]) == picks[-1:]
    expected = scalar.log_normalizers(logits, [2, 0, 1])
    np.testing.assert_allclose(runner.log_normalizers(logits, [2, 0, 1]), expected, rtol=1e-6)


def test_logprobs_are_gathered_with_the_hosts_bits_and_no_row_is_copied(runner):
    from tokenloom._backends.cuda.logits import DeviceLogits

    logits = np.random.default_rng(0).normal(0, 3, (4, 53)).round().astype(np.float32)  # many ties
    logits[2, 9] = -np.inf
    options = [LogprobOptions(top=5), LogprobOptions(), LogprobOptions(top=1, token_ids=[9, 3])]
    asked = [3, 0, 2], [4, 52, 0], options, [1.0, 0.7, 1.3]
    on_device = DeviceLogits(runner.device, runner.device.upload(logits))
    assert score_rows(runner, on_device, *asked) == score_rows(runner, logits, *asked)
    assert not on_device._rows


def test_a_row_that_is_no_distribution_gives_no_token(runner):
    logits = np.array([[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3], np.float32)
    draws = [Draw(row, temperature, 2, 0.5, 0, 0, 0, 0) for row in range(3) for temperature in (0, 1)]
    assert runner.sample(logits, draws) == [-1] * 6
    assert np.isnan(runner.log_normalizers(logits, [0, 1, 2])).all()


def test_extreme_settings_pick_as_the_cpu_does(runner, scalar):
    logits = np.array([[-np.inf, 3e38, 3e38, -3e38]], np.float32)
    settings = [
        (1e-6, -1, 1, 0),
        (1e300, -1, 1, 0),
        (1, -1, 1e-300, 0),
        (1, -1, 1, 1),
        (1, 3, 0.999999999, 0),
    ]
    draws = [Draw(0, *each, seed, 0, 0) for each in settings for seed in range(3)]
    assert runner.sample(logits, draws) == scalar.sample(logits, draws)


def test_only_the_rows_that_are_looked_at_leave_the_device(runner, monkeypatch):
    runner.forward([Span([1, 2, 3], 0, [0])], [0, 1, 2])
    greedy = [Draw(row, 0, -1, 1, 0, 0, 0, 0) for row in range(3)]
    expected = runner.logits(0, 3).copy().argmax(axis=1).tolist()
    sizes, download = [], runner.device.download
    monkeypatch.setattr(runner.device, "download", lambda x: sizes.append(x.numel()) or download(x))
    logits = runner.logits(0, 3)
    assert runner.sample(logits, greedy) == expected
    logits[1][77] = 1e9
    assert runner.sample(logits, greedy) == [expected[0], 77, expected[2]]
    assert sizes == [3, graphs.VOCAB, 3]


def test_a_launch_feeds_the_next_with_its_picks(runner):
    def draws(position):
        return [Draw(row, 5, -1, 1, 0, row, 0, position) for row in range(2)]

    first = runner.launch([Span([5, 6], 0, [0]), Span([7], 0, [1])], [1, 2], draws(0))
    second = runner.launch([Span([~1], 1, [1]), Span([~0], 2, [0])], [0, 1], draws(1))
    states = runner.hidden_states(0, 2)
    runner.forward([Span([7, first()[1]], 0, [2]), Span([5, 6, first()[0]], 0, [3])], [1, 4])
    np.testing.assert_array_equal(runner.hidden_states(0, 2), states)
    assert runner.sample(runner.logits(0, 2), draws(1)) == second()
