"""Predicted outputs: finding the place after edits, and what they save."""

import random

import pytest

from tests.executor.drafting.test_adaptive import PAGES, Clock, ClockedRunner, dense, mixture
from tests.executor.fake_runner import GROUPS, VOCAB_SIZE, fake_harness
from tests.executor.harness import Harness
from tokenloom._executor.drafting.ngram import NgramDrafter
from tokenloom._executor.drafting.prediction import PredictionFollower
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._protocol.worker import LogprobOptions

PROMPT = [5, 6, 7]


def edited(rng, tokens, edits):
    """With that many runs replaced, added or removed."""
    tokens = list(tokens)
    for _ in range(edits):
        at = rng.randrange(len(tokens))
        tokens[at : at + rng.choice([0, 1, 3, 30])] = rng.choices(
            range(VOCAB_SIZE), k=rng.choice([0, 1, 3, 30])
        )
    return tokens


@pytest.mark.parametrize("seed", range(40))
def test_an_edit_loses_only_a_few_tokens_however_the_reply_is_cut(seed):
    rng = random.Random(seed)
    old = rng.choices(range(1000, 1100), [1 / rank for rank in range(1, 101)], k=600)
    new = [1, 2, 3, *edited(rng, old, 3)]
    expected = PredictionFollower(old).take(new)
    assert len(expected) >= sum(token >= 1000 for token in new) - 3 * 8

    follower, in_pieces, start = PredictionFollower(old), [], 0
    while start < len(new):
        end = start + rng.randint(1, 40)
        follower.draft(rng.randint(1, 127))
        in_pieces += [start + index for index in follower.take(new[start:end])]
        start = end
    assert in_pieces == expected


def test_a_moved_part_is_found_and_a_repeated_one_counts_once():
    first, second = list(range(100, 200)), list(range(200, 9000))
    assert len(PredictionFollower(first + second).take(second[-100:] + first)) >= 200 - 2 * 12
    assert len(PredictionFollower(first).take(first * 3)) == len(first)
    assert PredictionFollower(first).take(second[:50]) == []


def test_a_renaming_is_drafted_until_the_reply_keeps_the_old_name():
    parts = [list(range(start, start + 20)) for start in range(100, 220, 20)]
    follower = PredictionFollower([token for part in parts for token in (*part, 1, 2)])
    follower.take([*parts[0], 3, 4, 5, *parts[1]])
    once = follower.draft(26)
    assert once.tokens == [3, 4, 5, *parts[2], 3, 4, 5]
    follower.take([3, 4, 5, *parts[2]])
    again = follower.draft(23)
    assert again.tokens == [3, 4, 5, *parts[3]] and once.chances[0] < 0.9 < again.chances[0]
    follower.take([1, 2, *parts[3]])
    assert follower.draft(22).tokens == [1, 2, *parts[4]]


@pytest.mark.parametrize("drafter", [None, NgramDrafter], ids=["NONE", "NGRAM"])
@pytest.mark.parametrize("config", [{}, {"page_count": 12}, {"groups": GROUPS["both"]}])
def test_predictions_change_nothing(drafter, config):
    rng = random.Random(0)
    options = [{"temperature": 1.0, "seed": seed, "logprobs": LogprobOptions(top=1)} for seed in range(4)]
    options[1]["frequency_penalty"] = 0.5
    plain = [fake_harness().run(PROMPT, 150, **each) for each in options]
    predictions = [plain[0].tokens, edited(rng, plain[1].tokens, 2), plain[0].tokens, None]
    harness = fake_harness(speculator=drafter and Speculator(drafter(15), lambda: 0.0), **config)
    replies = [
        harness.submit(PROMPT, 150, prediction=prediction, **each)
        for prediction, each in zip(predictions, options, strict=True)
    ]
    harness.drain()
    assert replies == plain
    assert replies[0].drafts.accepted > 120 and replies[1].drafts.accepted > 60
    if drafter is None:
        assert replies[3].drafts is None and harness.stepper.executor.speculator is None


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_long_draft_ends_at_a_stop_token_an_edit_or_the_limit(temperature):
    sampling = {"temperature": temperature, "seed": 2}
    tokens = fake_harness().run(PROMPT, 150, **sampling).tokens
    last = max(set(tokens[:140]), key=tokens.index)
    cases = [(150, {"stop_token_ids": [last]}), (150, {}), (40, {})]
    prediction = [*tokens[:90], 1, 2, *tokens[91:]]
    harness = fake_harness(speculator=Speculator(None, lambda: 0.0))
    for limit, options in cases:
        reply = harness.run(PROMPT, limit, prediction=prediction, **sampling, **options)
        assert reply == fake_harness().run(PROMPT, limit, **sampling, **options)
        assert reply.drafts.accept_length > 8


def test_a_reply_that_moves_to_another_worker_keeps_its_place():
    tokens = fake_harness().run(PROMPT, 150).tokens
    moved = fake_harness().run(PROMPT, 150, prediction=tokens, reply=tokens[:70])
    assert moved.tokens == tokens[70:] and moved.drafts.steps < 5


@pytest.mark.parametrize(("edits", "most_rows"), [(1, 1.35), (None, 12 * 1.02)], ids=["small edit", "wrong"])
def test_the_cost_of_a_token_in_rows(edits, most_rows):
    rng, clock = random.Random(1), Clock()
    tokens = fake_harness().run(PROMPT, 500).tokens
    prediction = edited(rng, tokens, edits) if edits else rng.choices(range(VOCAB_SIZE), k=500)
    harness = Harness(ClockedRunner(clock, dense), VOCAB_SIZE, PAGES, speculator=Speculator(None, clock))
    unchanged = harness.run(PROMPT, 500, prediction=prediction)
    assert unchanged.tokens == tokens
    assert clock.now / 500 < most_rows


def test_dear_first_rows_do_not_end_the_long_drafts():
    tokens = fake_harness().run(PROMPT, 500).tokens
    runner = ClockedRunner(clock := Clock(), lambda rows: mixture(rows) + rows)
    harness = Harness(runner, VOCAB_SIZE, PAGES, speculator=Speculator(None, clock))
    prediction = [*tokens[:250], 1, 2, 3, *tokens[252:]]
    assert max(harness.run(PROMPT, 500, prediction=prediction).drafts.steps for _ in range(6)) < 25
