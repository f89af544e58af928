"""Each feature of a request, on a fake model."""

import random
from collections import Counter

import numpy as np
import pytest

from tests.executor.fake_runner import HIDDEN_SIZE, VOCAB_SIZE, fake_harness
from tokenloom._executor.sampling.logit_processors import load_processors
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Finish, Grammar, LogprobOptions

PROMPT = [1, 2, 3, 4, 5]


def embeds(rows, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, HIDDEN_SIZE), np.float32).tobytes()


def random_request(rng):
    prompt = [7] * rng.choice([0, 40, 70]) + rng.choices(range(VOCAB_SIZE), k=rng.choice([1, 2, 26, 60]))
    options = {
        "temperature": 1.0,
        "logprobs": LogprobOptions(rng.choice([None, 0, len(prompt) // 2, len(prompt)]), 2, [3]),
        "hidden_states": rng.choice(["all", "last"]),
        "input_embeds": embeds(len(prompt), rng.randrange(2)),
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.3,
        "stop_token_ids": [9],
        "min_new_tokens": 5,
        "priority": 1,
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.4}
    return {"prompt": prompt, "max_new_tokens": rng.choice([0, 1, 30, 60, 60]), **chosen}


@pytest.mark.parametrize("chunk_size", [1, 7, 64, -1])
def test_a_reply_does_not_depend_on_how_it_was_scheduled(chunk_size):
    rng = random.Random(chunk_size)
    requests = [random_request(rng) for _ in range(60)]
    crowded = fake_harness(page_count=6, chunked_prefill_size=chunk_size, schedule_policy="priority")
    replies = []
    for request in requests:
        replies.append(crowded.submit(**request))
        for _ in range(rng.randrange(1, 20)):
            if replies[-1].finish is None:
                crowded.step()
    crowded.drain()
    assert replies == [fake_harness().run(**request) for request in requests]
    assert all(reply.finish.type != "abort" for reply in replies)
    assert any(reply.retractions for reply in replies)
    assert any(reply.cached_tokens for reply in replies)


def test_more_streams_than_one_block_of_logits():
    harness = fake_harness(page_count=1024, max_running_requests=300, chunked_prefill_size=-1)
    replies = [harness.submit([index % 100, index // 100], 2, hidden_states="last") for index in range(300)]
    harness.step()
    assert all(len(reply.tokens) == 1 for reply in replies)
    harness.drain()
    assert replies[299] == fake_harness().run([99, 2], 2, hidden_states="last")


def test_scoring_gives_the_logprobs_of_generating_over_several_blocks():
    harness = fake_harness(chunked_prefill_size=-1)
    edits = {"temperature": 0.7, "presence_penalty": 1.0, "logit_bias": {5: 3.0}}
    reply = harness.run(PROMPT, 300, logprobs=LogprobOptions(None, 3, [8]), **edits)
    scored = harness.run(PROMPT + reply.tokens, 0, logprobs=LogprobOptions(len(PROMPT) - 1, 3, [8]))
    assert (scored.prompt_logprobs[0].token, scored.prompt_logprobs[0].logprob) == (PROMPT[-1], None)
    assert scored.prompt_logprobs[1:] == reply.logprobs
    assert (scored.tokens, scored.finish) == ([], Finish("length"))


def test_top_logprobs_break_ties_by_token_id():
    options = LogprobOptions(top=10, token_ids=list(range(VOCAB_SIZE)))
    for entry in fake_harness().run(PROMPT, 20, logprobs=options).logprobs:
        assert entry.top == sorted(entry.chosen, key=lambda pair: (-pair[0], pair[1]))[:10]
        assert sum(np.exp(logprob) for logprob, _ in entry.chosen) == pytest.approx(1, abs=1e-5)


def test_penalties_and_bias_follow_their_formulas():
    def run(**options):
        rows = []
        harness = fake_harness(processors={"spy": lambda logits, *_: rows.append(logits.copy())})
        return harness.run(PROMPT, logit_processor="spy", **options).tokens, rows

    edits = {"repetition_penalty": 2.0, "frequency_penalty": 0.25, "presence_penalty": 0.5}
    tokens, edited = run(max_new_tokens=60, logit_bias={7: 4.0}, **edits)
    raw = []
    harness = fake_harness(processors={"spy": lambda logits, *_: raw.append(logits.copy())})
    harness.run(PROMPT + tokens[:-1], 1, logit_processor="spy")
    [expected], counts = raw, Counter(tokens[:-1])
    assert max(counts.values()) > 1
    for token in {*PROMPT, *counts}:
        expected[token] *= 2 if expected[token] < 0 else 0.5
    for token, count in counts.items():
        expected[token] -= 0.25 * count + 0.5
    expected[7] += 4
    assert edited[-1].tolist() == expected.tolist()


def test_a_stop_token_ends_the_reply_but_not_before_the_minimum():
    options = {"stop_token_ids": [9], "logit_bias": {9: 100.0}}
    assert fake_harness().run(PROMPT, 20, **options).tokens == [9]
    reply = fake_harness().run(PROMPT, 20, min_new_tokens=6, **options)
    assert reply.tokens.index(9) == 6
    assert reply.finish == Finish("stop", matched=9)


def test_a_stop_token_at_the_length_limit_is_a_stop():
    [first] = fake_harness().run(PROMPT, 1).tokens
    assert fake_harness().run(PROMPT, 1, stop_token_ids=[first]).finish == Finish("stop", matched=first)


@pytest.mark.parametrize(
    ("mode", "new", "rows"), [("all", 3, 7), ("all", 0, 5), ("last", 3, 3), ("last", 0, 1)]
)
def test_hidden_state_rows(mode, new, rows):
    assert len(fake_harness().run(PROMPT, new, hidden_states=mode).hidden_states) == rows * HIDDEN_SIZE * 4


def test_supplied_embeddings_are_cached_by_content():
    harness = fake_harness()
    harness.run([0] * 50, 1)
    changed = embeds(40) + embeds(10, seed=1)
    replies = [harness.run([0] * 50, 8, input_embeds=data) for data in (embeds(50), changed, embeds(50))]
    assert [reply.cached_tokens for reply in replies] == [0, 40, 49]
    assert replies[0] == replies[2] != replies[1]


def count_up(logits, prompt_ids, output_ids, params):
    logits[(output_ids or prompt_ids)[-1] + params["step"]] += 1000


def test_a_processor_sees_the_tokens_and_its_parameters():
    harness = fake_harness(processors=load_processors([f"count={__name__}:count_up"]))
    assert harness.run(PROMPT, 3, logit_processor="count", custom_params={"step": 2}).tokens == [7, 9, 11]


def test_a_processor_may_be_an_entry_point(tmp_path, monkeypatch):
    metadata = tmp_path / "plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[tokenloom.logit_processors]\nup = {__name__}:count_up\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_processors(["up"]) == {"up": count_up}


@pytest.mark.parametrize(
    "spec", ["mine", "mine=os", "mine=no_such_module:f", "mine=os:nothing", "mine=os:sep"]
)
def test_a_processor_that_cannot_load_stops_start_up(spec):
    with pytest.raises(StartupError, match="'mine'"):
        load_processors([spec])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -1e300)}, "No token can be picked"),
        ({"logit_processor": "count"}, "KeyError: 'step'"),
        ({"logit_processor": "short"}, "shape"),
        ({"logit_processor": "nan"}, "No token can be picked"),
        ({"grammar": Grammar("regex", "a")}, "tokenizer"),
    ],
)
def test_a_bad_request_fails_alone(options, cause):
    processors = {"count": count_up, "short": lambda row, *_: row[:3], "nan": lambda row, *_: row * np.nan}
    harness = fake_harness(processors=processors)
    good = harness.submit([8, 9], 10)
    bad = harness.run(**{"prompt": PROMPT, "max_new_tokens": 5, **options})
    assert (bad.tokens, bad.finish.type, bad.finish.status) == ([], "abort", 400)
    assert cause in bad.finish.message
    assert good == fake_harness().run([8, 9], 10)


def test_abort_ends_a_request_once_and_ignores_strangers():
    harness = fake_harness(max_running_requests=1)
    running, queued, kept = (harness.submit([token], 50) for token in range(3))
    harness.step()
    harness.stepper.abort([running.id, queued.id, running.id, 999])
    harness.drain()
    assert [len(reply.tokens) for reply in (running, queued, kept)] == [1, 0, 50]
    assert (running.finish.type, running.finish.status) == ("abort", None)
