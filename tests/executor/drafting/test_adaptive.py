"""The choice of draft length, against a clock that only the fake models move."""

import random

import pytest

from tests.executor.fake_runner import VOCAB_SIZE, FakeRunner
from tests.executor.harness import Harness
from tokenloom._executor.drafting.costs import RowCurve
from tokenloom._executor.drafting.ngram import NgramDrafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.drafting.standalone import StandaloneDrafter

PAGES = 512


def dense(rows):
    """Bound by memory up to 12 rows, and by arithmetic beyond."""
    return max(rows, 12)


def mixture(rows):
    """Each row wakes 4 of 32 experts, which are nearly all of the weights."""
    return 1 + 88 * (1 - (1 - 4 / 32) ** rows)


def stairs(rows):
    return 12 * -(-rows // 4)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class ClockedRunner(FakeRunner):
    """At that share of its positions, `wrong` makes it another model."""

    def __init__(self, clock, seconds, wrong=0.0):
        super().__init__(PAGES, VOCAB_SIZE)
        self._clock, self._seconds, self._wrong = clock, seconds, wrong

    def forward(self, spans, outputs):
        self._clock.now += self._seconds(sum(len(span[0]) for span in spans))
        super().forward(spans, outputs)
        self._outputs = [state + (state % 1009 < 1009 * self._wrong) for state in self._outputs]


def seconds(make_drafter, clients, tokens, curve=dense, **options):
    clock = Clock()
    speculator = make_drafter and Speculator(make_drafter(clock), clock)
    harness = Harness(ClockedRunner(clock, curve), VOCAB_SIZE, PAGES, speculator=speculator)
    for client in range(clients):
        harness.submit([client, 1, 2], tokens, **options)
    harness.drain()
    return clock.now


def standalone(share, wrong):
    """A draft model whose steps take that share of the dense target's."""
    return lambda clock: StandaloneDrafter(ClockedRunner(clock, lambda n: share * dense(n), wrong), PAGES, 7)


def test_a_good_cheap_draft_model_is_used():
    assert seconds(standalone(0.05, wrong=0), 1, 200) < seconds(None, 1, 200) / 3


@pytest.mark.parametrize(("share", "wrong"), [(0.3, 1), (1.5, 0)], ids=["wrong", "slow"])
def test_a_draft_model_that_does_not_pay_is_left_out(share, wrong):
    """Its rare trials remain, and each reads what it has missed."""
    assert seconds(standalone(share, wrong), 1, 600) < seconds(None, 1, 600) * 1.2


@pytest.mark.parametrize(("curve", "most"), [(dense, 0.65), (stairs, 0.68), (mixture, 1.05)])
def test_the_same_draft_model_is_used_as_far_as_rows_are_cheap(curve, most):
    assert seconds(standalone(0.05, wrong=0.4), 1, 400, curve) < seconds(None, 1, 400, curve) * most


@pytest.mark.parametrize(
    ("clients", "curve"), [(1, dense), (4, dense), (16, dense), (64, dense), (1, mixture)]
)
def test_matches_that_mislead_cost_next_to_nothing(clients, curve):
    """Random text of four tokens is full of matches, which are right one time in four."""
    options = {"logit_bias": dict.fromkeys(range(4), 50.0)}
    tokens = 100 if curve is dense else 400
    plain = seconds(None, clients, tokens, curve, **options)
    assert seconds(lambda clock: NgramDrafter(15), clients, tokens, curve, **options) < plain * 1.03


@pytest.mark.parametrize("curve", [dense, stairs, mixture])
def test_rows_are_priced_through_noise_stalls_and_a_growing_context(curve):
    rng, measured, previous = random.Random(0), RowCurve(1), None
    for step in range(400):
        rows = rng.randrange(7)
        took = curve(1 + rows) * (1 + step / 200) * rng.gauss(1, 0.03) * (5 if step % 50 == 9 else 1)
        if previous:
            measured.compare(rows, previous[0], took / previous[1])
        previous = rows, took
    for rows in range(7):
        assert 1 + sum(measured.costs[:rows]) == pytest.approx(curve(1 + rows) / curve(1), rel=0.12)
