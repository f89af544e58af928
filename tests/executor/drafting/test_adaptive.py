"""The choice of draft length, against a clock that only the fake models move."""

import pytest

from tests.executor.fake_runner import VOCAB_SIZE, FakeRunner
from tests.executor.harness import Harness
from tokenloom._executor.drafting.ngram import NgramDrafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.drafting.standalone import StandaloneDrafter

PAGES = 512


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class ClockedRunner(FakeRunner):
    """Bound by memory up to `free_rows`, and by arithmetic beyond. `noise` makes it another model."""

    def __init__(self, clock, row_seconds, free_rows=12, noise=0):
        super().__init__(PAGES, VOCAB_SIZE)
        self._clock, self._row_seconds, self._free_rows, self._salt = clock, row_seconds, free_rows, noise

    def forward(self, spans, outputs):
        self._clock.now += self._row_seconds * max(sum(len(span[0]) for span in spans), self._free_rows)
        super().forward(spans, outputs)
        self._outputs = [state + self._salt for state in self._outputs]


def seconds(make_drafter, clients, tokens, **options):
    clock = Clock()
    speculator = make_drafter and Speculator(make_drafter(clock), clock)
    harness = Harness(ClockedRunner(clock, 1.0), VOCAB_SIZE, PAGES, speculator=speculator)
    for client in range(clients):
        harness.submit([client, 1, 2], tokens, **options)
    harness.drain()
    return clock.now


def standalone(row_seconds, noise):
    return lambda clock: StandaloneDrafter(ClockedRunner(clock, row_seconds, noise=noise), PAGES, 7)


def test_a_good_cheap_draft_model_is_used():
    assert seconds(standalone(0.05, noise=0), 1, 200) < seconds(None, 1, 200) / 3


@pytest.mark.parametrize(("row_seconds", "noise"), [(0.3, 1), (1.5, 0)], ids=["wrong", "slow"])
def test_a_draft_model_that_does_not_pay_is_left_out(row_seconds, noise):
    """Its rare trials remain, and each reads what it has missed."""
    assert seconds(standalone(row_seconds, noise), 1, 600) < seconds(None, 1, 600) * 1.2


@pytest.mark.parametrize("clients", [1, 4, 16, 64])
def test_matches_that_mislead_cost_next_to_nothing(clients):
    """Random text of four tokens is full of matches, which are right one time in four."""
    options = {"logit_bias": dict.fromkeys(range(4), 50.0)}
    plain = seconds(None, clients, 100, **options)
    assert seconds(lambda clock: NgramDrafter(15), clients, 100, **options) < plain * 1.03
