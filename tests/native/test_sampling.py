import numpy as np
import pytest

from tokenloom._backends.cpu import _core
from tokenloom._backends.runner import Draw

DRAWS = 40_000


@pytest.fixture(scope="module")
def device():
    return _core.Device(2)


def kept_probabilities(logits, temperature, top_k, top_p, min_p):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    order = np.argsort(-logits, kind="stable")
    ranked = weights[order] / weights.sum()
    keep = (np.cumsum(ranked) - ranked < top_p) & (ranked >= min_p * ranked[0])
    keep[top_k if top_k > 0 else len(keep) :] = False
    weights[order[~keep]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    "settings",
    [(1, -1, 1, 0), (0.5, -1, 1, 0), (3, 5, 1, 0), (1, -1, 0.7, 0), (1, -1, 1, 0.1), (2, 20, 0.8, 0.2)],
)
@pytest.mark.parametrize("varied", ["seed", "sample_index", "position"])
def test_draws_follow_the_filtered_distribution(device, settings, varied):
    logits = np.random.default_rng(1).normal(size=(1, 53)).astype(np.float32)
    logits[0, 7] = -np.inf
    draws = [Draw(0, *settings, 5, 0, 3)._replace(**{varied: index}) for index in range(DRAWS)]
    counts = np.bincount(device.sample(logits, draws), minlength=53)
    expected = kept_probabilities(logits[0], *settings) * DRAWS
    kept = expected > 0
    assert not counts[~kept].any()
    chi_squared = ((counts[kept] - expected[kept]) ** 2 / expected[kept]).sum()
    assert chi_squared < kept.sum() + 5 * np.sqrt(2 * kept.sum())


def test_ties_go_to_the_lowest_ids(device):
    logits = np.zeros((1, 100), np.float32)
    logits[0, [90, 35, 18]] = 1
    assert device.sample(logits, [Draw(0, 0, -1, 1, 0, 0, 0, 0)]) == [18]
    assert set(device.sample(logits, [Draw(0, 1, 2, 1, 0, seed, 0, 0) for seed in range(99)])) == {18, 35}


@pytest.mark.parametrize("row", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
def test_a_row_that_is_no_distribution_gives_no_token(device, row):
    draws = [Draw(0, temperature, -1, 1, 0, 0, 0, 0) for temperature in (0, 1)]
    assert device.sample(np.array([row], np.float32), draws) == [-1, -1]


def test_extreme_settings_pick_an_allowed_token(device):
    logits = np.array([[-np.inf, 3e38, -3e38, -np.inf]], np.float32)
    for settings in [(1e300, -1, 1, 0), (1e-6, -1, 1e-300, 0), (1, 2**62, 1, 1)]:
        assert set(device.sample(logits, [Draw(0, *settings, seed, 0, 0) for seed in range(50)])) <= {1, 2}


def test_log_normalizers_match_float64(device):
    logits = (np.random.default_rng(2).normal(size=(3, 50_257)) * [[0.1], [3], [30]]).astype(np.float32)
    expected = np.logaddexp.reduce(logits.astype(np.float64), axis=1)
    np.testing.assert_allclose(device.log_normalizers(logits, [0, 1, 2]), expected, rtol=3e-7)
