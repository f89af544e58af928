import pytest

from tests.scheduler.simulator import Simulator, text
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.worker import Timings


def sizes(chunks):
    return {id: len(tokens) for id, tokens, _, _ in chunks.values()}


def test_streams_go_on_and_a_short_prompt_passes_while_a_long_one_is_read():
    sim = Simulator()
    streams = [sim.add(text(name, 10), 100) for name in range(3)]
    sim.step()
    long, next_long = sim.add(text(5, 4000)), sim.add(text(6, 4000))
    assert sizes(sim.step()) == {**dict.fromkeys(streams, 1), long: 512}
    while long not in sim.ended:
        short = sim.add(text(10 + len(sim.tokens), 40))
        step = sizes(sim.step())
        assert [step[id] for id in streams] == [1, 1, 1]
        assert short in sim.ended
        assert next_long not in step or long in sim.ended


def test_short_prompts_cannot_starve_a_long_one():
    sim = Simulator()
    long = sim.add(text(0, 2000))
    for name in range(1, 9):
        sim.add(text(name, 400))
        sim.add(text(name + 10, 400))
        sim.step()
    assert long in sim.ended


def test_long_prompts_share_a_step_up_to_their_limit():
    sim = Simulator(chunked_prefill_size=64, long_prefill_token_threshold=100, max_long_partial_prefills=2)
    first, second, _ = (sim.add(text(name, 300)) for name in range(3))
    assert sizes(sim.step()) == {first: 32, second: 32}
    short = sim.add(text(9, 100))
    assert sizes(sim.step()) == {first: 16, second: 16, short: 32}


def test_only_prompts_that_fit_whole_pass_the_limit_on_partial_prefills():
    sim = Simulator(chunked_prefill_size=64, max_num_partial_prefills=1)
    long, _, small = (sim.add(text(name, length)) for name, length in enumerate([600, 100, 10]))
    assert sizes(sim.step()) == {long: 54, small: 10}


def test_streams_outnumbering_the_chunk_size_all_get_a_token():
    sim = Simulator(chunked_prefill_size=1)
    ids = [sim.add(text(name, 1), 20) for name in range(8)]
    for _ in range(8):
        chunks = sim.step()
    assert list(chunks) == ids


@pytest.mark.parametrize(
    ("policy", "order"), [("fcfs", [2, 1, 3]), ("lpm", [2, 3, 1]), ("priority", [2, 1, 3])]
)
def test_policies(policy, order):
    sim = Simulator(schedule_policy=policy, max_running_requests=1)
    sim.run(text(1, 100))
    sim.add(text(2, 100))
    sim.add(text(3, 100), priority=1)
    sim.add(text(1, 100))
    sim.drain()
    assert list(sim.ended)[1:] == order


@pytest.mark.parametrize("policy", ["lpm", "priority"])
def test_no_policy_starves_a_request(policy):
    sim = Simulator(schedule_policy=policy, max_running_requests=1)
    sim.run(text(1, 100))
    unloved = sim.add(text(2, 100), 20)
    for _ in range(40):
        sim.add(text(1, 100), priority=10**9)
        sim.step()
    assert unloved in sim.ended


@pytest.mark.parametrize("limit", [{"max_running_requests": 2}, {"page_count": 9}])
def test_a_higher_priority_preempts_the_lowest(limit):
    sim = Simulator(schedule_policy="priority", **limit)
    low, middle = sim.add(text(1, 100), 20), sim.add(text(2, 100), 20, priority=1)
    sim.step()
    high = sim.add(text(3, 100), 5, priority=2)
    assert list(sim.step()) == [middle, high]
    sim.drain()
    assert [sim.ended[id].retractions for id in (low, middle, high)] == [1, 0, 0]


def test_a_full_pool_retracts_the_newest_and_all_finish():
    sim = Simulator(page_count=16)
    ids = [sim.add(text(name, 100), 300) for name in range(16)]
    sim.drain()
    assert all(len(sim.tokens[id]) == 400 for id in ids)
    assert sim.ended[ids[0]].retractions == 0 < sim.ended[ids[1]].retractions


def test_a_request_may_fill_the_whole_pool():
    sim = Simulator(page_count=4)
    sim.run(text(1, 100))
    assert len(sim.tokens[sim.run(text(1, 110), 18)]) == 128
    assert sim.ended[sim.run(text(2, 128), 0)].finish.type == "length"


def test_abort_frees_a_request_in_any_state():
    sim = Simulator(page_count=16, chunked_prefill_size=64)
    for round in range(20):
        ids = [sim.add(text(8 * round + name, 100), 300) for name in range(8)]
        for _ in range(round * 12):
            sim.step()
        for id in ids:
            sim.abort(id)
        assert not sim.scheduler.sequences
    assert any(output.retractions for output in sim.ended.values())


def test_a_full_queue_refuses_at_once():
    sim = Simulator(max_running_requests=2, max_queued_requests=1)
    for name in range(3):
        sim.add(text(name, 5), 5)
    for _ in range(2):
        with pytest.raises(RequestError, match="max_queued_requests is 1") as refusal:
            sim.add(text(9, 5))
        assert refusal.value.status == 429
        sim.step()
    sim.drain()
    assert sim.ended[sim.run(text(9, 5))].finish.type == "length"


def test_only_a_request_that_never_started_times_out():
    sim = Simulator(schedule_policy="priority", max_running_requests=1, queue_timeout=3.0)
    preempted = sim.add(text(1, 5), 5)
    sim.step()
    sim.add(text(2, 5), 10, priority=1)
    late = sim.add(text(3, 5))
    sim.drain()
    assert sim.ended[late].finish.status == 503
    assert sim.ended[late].timings == Timings(4, 0, 0)
    assert sim.ended[preempted].finish.type == "length"


def test_a_request_from_a_lost_worker_never_times_out():
    sim = Simulator(max_running_requests=1, queue_timeout=3.0)
    sim.add(text(1, 5), 10)
    moved, late = sim.add(text(2, 5), reply=[]), sim.add(text(3, 5))
    sim.drain()
    assert sim.ended[late].finish.status == 503
    assert sim.ended[moved].finish.type == "length"


def test_timings():
    sim = Simulator(max_running_requests=1, chunked_prefill_size=10)
    sim.add(text(1, 5), 2)
    assert sim.ended[sim.run(text(2, 30), 5)].timings == Timings(queued=2, prefill=3, decode=4)


@pytest.mark.parametrize(
    "config",
    [
        {"chunked_prefill_size": 0},
        {"max_running_requests": 0},
        {"max_queued_requests": -1},
        {"queue_timeout": 0.0},
        {"max_long_partial_prefills": 3, "max_num_partial_prefills": 2},
    ],
)
def test_bad_settings_are_refused_by_name(config):
    with pytest.raises(StartupError, match=next(iter(config))):
        Simulator(**config)


def test_only_the_priority_policy_preempts():
    sim = Simulator(max_running_requests=1)
    low = sim.add(text(1, 100), 20)
    sim.step()
    high = sim.run(text(2, 100), 5, priority=2)
    assert list(sim.ended) == [low, high]
