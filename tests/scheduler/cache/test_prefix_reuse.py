import pytest

from tests.scheduler.simulator import Simulator, text
from tokenloom._protocol.worker import LogprobOptions


@pytest.mark.parametrize("shared", [0, 1, 31, 32, 33, 64, 99, 100])
def test_hits_are_exact_to_the_token(shared):
    sim = Simulator()
    sim.run(text(1, 100))
    assert sim.cached[sim.run(text(1, shared) + text(2, 5))] == shared


@pytest.mark.parametrize("length", [1, 32, 33, 100])
def test_the_last_prompt_token_is_always_run(length):
    sim = Simulator()
    sim.run(text(1, length))
    assert sim.cached[sim.run(text(1, length))] == length - 1


def test_replies_are_cached():
    sim = Simulator()
    turn = sim.tokens[sim.run(text(1, 20), 50)]
    assert sim.cached[sim.run(turn + text(2, 10))] == len(turn) - 1


def test_positions_that_are_reported_on_are_not_reused():
    sim = Simulator()
    sim.run(text(1, 100))
    assert sim.cached[sim.run(text(1, 100), logprobs=LogprobOptions(40))] == 40
    assert sim.cached[sim.run(text(1, 100), logprobs=LogprobOptions())] == 99
    assert sim.cached[sim.run(text(1, 100), hidden_states="all")] == 0
    assert sim.cached[sim.run(text(1, 100), hidden_states="last")] == 99


def test_salts_do_not_share():
    sim = Simulator()
    hits = [sim.cached[sim.run(text(1, 50), cache_salt=salt)] for salt in ("1", "2", None, "1")]
    assert hits == [0, 0, 0, 49]


def test_the_cache_can_be_turned_off():
    sim = Simulator(disable_radix_cache=True)
    sim.run(text(1, 100))
    ids = [sim.add(text(1, 100)) for _ in range(2)]
    assert list(sim.step()) == ids
    assert [sim.cached[id] for id in ids] == [0, 0]


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    sim = Simulator(page_count=5)
    for name in (1, 2, 1, 3):
        sim.run(text(name, 64))
    assert sim.cached[sim.run(text(1, 64))] == 63
    sim = Simulator(page_count=5)
    for name in (1, 2, 3):
        sim.run(text(name, 64))
    assert sim.cached[sim.run(text(1, 64))] == 32


def test_flush_is_refused_while_busy():
    sim = Simulator()
    sim.add(text(1, 50), 5)
    assert not sim.scheduler.flush()
    sim.drain()
    assert sim.scheduler.flush()
    assert sim.cached[sim.run(text(1, 50))] == 0


def test_a_prefix_that_arrives_together_is_computed_once_and_read_from_the_same_pages():
    sim = Simulator()
    ids = [sim.add(text(1, 1000) + text(2 + index, 10), 10) for index in range(16)]
    for _ in range(3):
        chunks = sim.step()
    assert list(chunks) == ids
    assert {tuple(pages[: 1000 // 32]) for *_, pages in chunks.values()} == {tuple(range(1000 // 32))}
    sim.drain()
    assert sim.computed_count == 1000 + 16 * (10 + 9)


def test_samples_of_a_short_prompt_compute_it_once():
    sim = Simulator()
    ids = [sim.add(text(1, 12), 4) for _ in range(4)]
    sim.drain()
    assert [sim.cached[id] for id in ids] == [0, 11, 11, 11]


def test_a_shared_chat_header_delays_nobody():
    sim = Simulator()
    ids = [sim.add(text(1, 28) + text(2 + index, 20)) for index in range(8)]
    assert list(sim.step()) == ids


def test_pages_that_were_computed_twice_are_merged():
    sim = Simulator()
    for _ in range(2):
        sim.add(text(1, 70), 3, logprobs=LogprobOptions(0))
    sim.step()
    first, second = (pages for *_, pages in sim.step().values())
    assert first[:2] == second[:2]
    assert first[2] != second[2]


def test_pages_are_low_and_consecutive():
    sim = Simulator(disable_radix_cache=True)
    for name in (1, 2):
        sim.add(text(name, 40), 80)
    for _ in range(80):
        chunks = sim.step()
    assert [pages for *_, pages in chunks.values()] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    id = sim.add(text(3, 90))
    assert sim.step()[id][3] == [0, 1, 2]
