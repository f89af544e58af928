"""Keys and calls share the steps, and streams stay smooth. Times are those of a model of a machine."""

import random
from collections import Counter

import pytest

from tests.scheduler.simulator import Simulator, text
from tokenloom._protocol.errors import RequestError


def machine(rows_for_weights=5.0, doubling_position=4000, overlaps=False, noise=None):
    """A step reads the weights in one second. Its arithmetic comes on top, unless it `overlaps`."""

    def seconds(chunks):
        rows = sum(
            len(one.tokens) * (1 + (one.start + len(one.tokens) / 2) / doubling_position) for one in chunks
        )
        arithmetic = rows / rows_for_weights
        return (max(1, arithmetic) if overlaps else 1 + arithmetic) * (noise.uniform(1, 1.25) if noise else 1)

    return seconds


def drawn_machine(seed):
    rng = random.Random(seed)
    return machine(rng.choice([4, 14, 60]), rng.choice([800, 7000]), rng.random() < 0.5, rng)


def timed_step(sim):
    began = sim.now
    return sim.step(), sim.now - began


def flood(sim, prompts, samples, reply=50, **whose):
    return [
        sim.add(text(100 + prompt, 20), reply, sample, **whose)
        for prompt in range(prompts)
        for sample in range(samples)
    ]


def first_token_seconds(sim, prompt, **whose):
    began, id = sim.now, sim.add(prompt, **whose)
    while id not in sim.ended:
        sim.step()
    return sim.now - began


@pytest.mark.parametrize("seed", range(8))
def test_a_long_prompt_leaves_no_gap_of_eight_plain_steps_and_gets_most_of_the_time(seed):
    sim = Simulator(256, seconds=drawn_machine(seed))
    stream = sim.add(text(1, 10), 2000, call=1)
    plain = min(timed_step(sim)[1] for _ in range(4))
    prompt, gaps = sim.add(text(2, 2000), call=2), []
    while prompt not in sim.ended:
        chunks, seconds = timed_step(sim)
        assert stream in chunks
        gaps.append(seconds / plain)
    assert max(gaps) < 8 and sum(gaps) / len(gaps) > 3


def test_a_chunk_is_sized_for_its_position_also_after_a_cache_hit():
    sim = Simulator(256, seconds=machine(doubling_position=800))
    sim.run(text(2, 5000), call=0)
    sim.add(text(1, 10), 2000, call=1)
    plain = min(timed_step(sim)[1] for _ in range(4))
    for call, prompt in enumerate([text(3, 400), text(2, 5100)], 2):
        id = sim.add(prompt, call=call)
        while id not in sim.ended:
            assert timed_step(sim)[1] < 8 * plain


@pytest.mark.parametrize(("config", "call"), [({"chunked_prefill_size": 512}, 2), ({}, 1)])
def test_a_given_size_holds_and_a_call_does_not_wait_for_its_own_streams(config, call):
    sim = Simulator(seconds=machine(), **config)
    sim.add(text(1, 10), 100, call=1)
    for _ in range(8):
        sim.step()
    prompt = sim.add(text(2, 2000), call=call)
    assert len(sim.step()[prompt][1]) == 512


def test_short_prompts_that_arrive_together_are_read_as_fast_as_with_a_given_size():
    def seconds(**config):
        sim = Simulator(seconds=machine(), **config)
        for call in range(16):
            sim.add(text(call, 90), 48, call=call)
            if call == 0:
                sim.step()
        sim.drain()
        return sim.now

    assert seconds() == seconds(chunked_prefill_size=512)


@pytest.mark.parametrize("seed", range(6))
def test_beside_another_keys_flood_a_first_token_takes_under_three_times_as_long(seed):
    sim = Simulator(600, seconds=drawn_machine(seed))
    idle = first_token_seconds(sim, text(1, 20), caller="b", call=1)
    flood(sim, 4, 128, caller="a", call=2, priority=10)
    for call in range(3, 13):
        under_way = max(timed_step(sim)[1] for _ in range(3))
        assert under_way + first_token_seconds(sim, text(call, 20), caller="b", call=call) < 3 * idle


@pytest.mark.parametrize("keys", [("a", "b"), ("", ""), ("a", "a")])
def test_only_the_first_newcomer_waits_for_a_whole_step_of_a_crowd(keys):
    sim = Simulator(600, seconds=machine())
    idle = first_token_seconds(sim, text(1, 20), caller=keys[1], call=1)
    flood(sim, 1, 128, caller=keys[0], call=2)
    assert max(len(sim.step()) for _ in range(8)) == 128
    first_token_seconds(sim, text(2, 20), caller=keys[1], call=3)
    for call in range(4, 9):
        under_way = max(timed_step(sim)[1] for _ in range(10))
        assert under_way + first_token_seconds(sim, text(call, 20), caller=keys[1], call=call) < 3 * idle


def test_a_key_that_is_alone_has_the_steps_of_a_server_with_no_keys():
    def seconds(caller):
        sim = Simulator(seconds=machine())
        for call in range(40):
            sim.add(text(call, 10), 30, caller=caller, call=call)
        steps = [timed_step(sim)[1] for _ in range(8)]
        sim.add(text(50, 2000), caller=caller, call=50)
        return steps + [timed_step(sim)[1] for _ in range(12)]

    assert seconds("a") == seconds("")


@pytest.mark.parametrize("keys", [("a", "b"), ("", ""), ("a", "a")])
@pytest.mark.parametrize("limit", [{"max_running_requests": 4}, {"page_count": 12}])
def test_a_flood_gives_up_a_place_or_pages_and_still_finishes(keys, limit):
    sim = Simulator(seconds=machine(), **limit)
    ids = flood(sim, 1, 40, reply=30, caller=keys[0], call=1)
    for _ in range(20):
        sim.step()
    ended = len(sim.ended)
    late = sim.add(text(1, 8), caller=keys[1], call=2)
    for _ in range(3):
        sim.step()
    assert list(sim.ended)[ended:] == [late]
    sim.drain()
    assert {len(sim.tokens[id]) for id in ids} == {50}


def test_keys_get_equal_parts_however_many_calls_they_make():
    sim = Simulator(seconds=machine(), max_running_requests=32)
    owners = {sim.add(text(call, 4), 10, caller="a", call=call, priority=9): "a" for call in range(200)}
    for _ in range(10):
        sim.step()
    owners |= dict.fromkeys(flood(sim, 1, 60, reply=10, caller="b", call=200), "b")
    rows = Counter(owners[id] for _ in range(40) for id in sim.step())
    assert 0.7 < rows["a"] / rows["b"] < 1.4


def test_a_stream_has_a_row_in_every_step_while_a_crowd_takes_turns():
    sim = Simulator(seconds=machine())
    stream = sim.add(text(1, 5), 500, call=1)
    plain = min(timed_step(sim)[1] for _ in range(3))
    crowd = flood(sim, 1, 64, call=2)
    for _ in range(60):
        chunks, seconds = timed_step(sim)
        assert stream in chunks and seconds < 3 * plain
    replies = [len(sim.tokens[id]) - 20 for id in crowd]
    assert min(replies) > 0 and max(replies) - min(replies) <= 3
    sim.abort(stream)
    rows = [len(sim.step()) for _ in range(128)]
    assert max(rows[:-1]) < 10 and rows[-1] == 64


def test_the_last_replies_of_one_large_call_do_not_slow_another():
    sim = Simulator(seconds=machine())
    for call in (1, 2):
        for sample in range(40):
            sim.add(text(call, 5), 2 if call == 1 and sample else 50, sample, call=call)
    for _ in range(5):
        chunks = sim.step()
    assert len(chunks) == 41


def test_one_keys_long_prompt_does_not_keep_anothers_from_starting():
    sim = Simulator()
    first, _, other = (sim.add(text(call, 3000), caller=key, call=call) for call, key in enumerate("aab"))
    assert {id: len(chunk[1]) for id, chunk in sim.step().items()} == {first: 256, other: 256}


def test_a_call_does_not_wait_for_all_the_prompts_of_an_earlier_one():
    sim = Simulator()
    for name in range(20):
        sim.add(text(name, 400), call=1)
    sim.step()
    late = sim.add(text(30, 50), call=2)
    assert late in sim.step()


def test_the_samples_of_a_prompt_start_together_and_so_share_its_pages():
    sim = Simulator(page_count=40)
    for call in range(6):
        for sample in range(4):
            sim.add(text(call, 320), 10, sample, call=call)
    sim.drain()
    assert sim.computed_count == 6 * (320 + 3 + 4 * 9)


def test_a_key_that_fills_the_queue_does_not_shut_others_out():
    sim = Simulator(max_running_requests=1, max_queued_requests=4)
    flood(sim, 1, 5, caller="a", call=1)
    sim.step()
    flood(sim, 1, 2, caller="b", call=2)
    for key in "ab":
        with pytest.raises(RequestError, match="queue is full"):
            sim.add(text(1, 5), caller=key, call=3)
