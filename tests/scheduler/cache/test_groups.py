"""What windows and snapshots save. The simulator checks the contents of all that is reused."""

import pytest

from tests.scheduler.outside import Outside
from tests.scheduler.simulator import Simulator, text
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.pairing import Pairing
from tokenloom._protocol.worker import LogprobOptions

WINDOWED = CacheGroups(window=100, window_pages=2)
HYBRID = CacheGroups(state_pages=6)
BOTH = CacheGroups(window=100, window_pages=2, state_pages=6)
END = 7  # of a message
OPENING, THINK = [1, 2, 3], [4, 5]

with_states = pytest.mark.parametrize("groups", [HYBRID, BOTH])


@with_states
@pytest.mark.parametrize(("stop_token_ids", "most"), [([], 64), ([END], len(OPENING))])
def test_a_turn_that_drops_thoughts_recomputes_little(groups, stop_token_ids, most):
    """The pool is too small for all that the conversation leaves behind."""
    sim, history = Simulator(200, groups=groups, chunked_prefill_size=64), [*text(1, 150), END]
    shared = 0
    for turn in range(10):
        history += [*text(10 + turn, 20 + 7 * turn), END, *OPENING]
        id = sim.run(history + THINK, 60, stop_token_ids=stop_token_ids)
        assert 0 <= shared - sim.cached[id] <= most
        shared = len(history)
        history += [*text(30 + turn, 25), END]
    assert sim.scheduler.usage().cached_pages > 190


@pytest.mark.parametrize("groups", [WINDOWED, HYBRID, BOTH])
def test_a_turn_that_keeps_the_reply_resumes_at_its_end(groups):
    sim, history = Simulator(200, groups=groups), []
    for turn in range(5):
        id = sim.run(history + text(turn + 1, 70), 150)
        assert sim.cached[id] == max(len(history) - 1, 0)
        history = sim.tokens[id]


@with_states
@pytest.mark.parametrize("chunk", [64, 512, -1])
@pytest.mark.parametrize("length", [300, 1003])
def test_requests_that_come_together_compute_their_system_prompt_once(groups, chunk, length):
    sim = Simulator(groups=groups, chunked_prefill_size=chunk)
    for index in range(16):
        sim.add(text(1, length) + text(2 + index, 40))
    sim.drain()
    assert sim.computed_count == length + 16 * 40


@with_states
@pytest.mark.parametrize(("stop_token_ids", "repeated"), [([END], 0), ([], 3 * 40 + 32)])
def test_so_do_those_that_come_in_turn_if_its_end_is_marked(groups, stop_token_ids, repeated):
    """Otherwise only the second repeats some, in proportion to its own part."""
    sim = Simulator(groups=groups)
    ids = [
        sim.run([*text(1, 1002), END, *text(2 + index, 40)], stop_token_ids=stop_token_ids)
        for index in range(16)
    ]
    assert sim.cached[ids[1]] >= 1003 - repeated
    assert [sim.cached[id] for id in ids[2:]] == [1003] * 14


@with_states
@pytest.mark.parametrize("length", [3, 64, 700])
def test_samples_compute_their_prompt_once(groups, length):
    sim = Simulator(groups=groups)
    for _ in range(5):
        sim.add(text(1, length))
    sim.drain()
    assert sim.computed_count == length + 4  # each runs the last token, for its logits


def test_samples_share_a_snapshot_in_a_pool_with_few_states():
    sim = Simulator(10 + 4 * 6, groups=HYBRID)
    for _ in range(16):
        sim.add(text(1, 200), 3)
    sim.drain()
    assert sim.computed_count == 199 + 16 * 3


@with_states
def test_scored_endings_share_their_context(groups):
    sim = Simulator(groups=groups)
    ids = [sim.run(text(1, 90) + text(2 + index, 9), 0, logprobs=LogprobOptions(89)) for index in range(3)]
    assert [sim.cached[id] for id in ids] == [0, 89, 89]


@pytest.mark.parametrize("groups", [WINDOWED, HYBRID, BOTH])
@pytest.mark.parametrize("steps", [2, 30])
def test_a_retracted_sequence_goes_on_where_it_was(groups, steps):
    sim = Simulator(groups=groups, chunked_prefill_size=70)
    sim.add(text(1, 300), 50)
    for _ in range(steps):
        sim.step()
    assert sim.scheduler.retract_all() == 1
    sim.drain()
    assert sim.computed_count == 349


def test_snapshots_give_way_in_a_pool_with_one_state():
    sim = Simulator(10 + 6, groups=HYBRID)
    first = sim.run(text(1, 280), 20)
    second = sim.run([*sim.tokens[first], 9], 19)
    assert sim.cached[second] == 299 and not sim.ended[second].retractions


def test_a_long_sequence_holds_under_a_quarter_of_all_layers_kv():
    every_layer = 16_000 // 32 * 6
    sim = Simulator(every_layer // 4 + 16 * 5, groups=CacheGroups(1024, 5), chunked_prefill_size=512)
    id = sim.add(text(1, 16_000), 5)
    while id not in sim.cached:
        sim.step()
    assert sim.scheduler.usage().used_pages < every_layer / 4
    sim.drain()
    assert sim.computed_count == 16_004


@pytest.mark.parametrize("config", [{}, {"disable_radix_cache": True}])
def test_a_reply_frees_what_its_window_passes(config):
    sim = Simulator(13 + 5 * 2, groups=WINDOWED, **config)
    assert not sim.ended[sim.run(text(1, 10), 400)].retractions


def test_passed_blocks_give_hits_to_the_token_while_memory_lasts():
    roomy, tight = (Simulator(pages, groups=WINDOWED, chunked_prefill_size=64) for pages in (200, 40))
    for sim, early_hit in ((roomy, 77), (tight, 0)):
        sim.run(text(1, 600))
        assert sim.cached[sim.run(text(1, 590) + text(2, 5))] == 590
        assert sim.cached[sim.run(text(1, 77) + text(3, 5))] == early_hit
        assert sim.cached[sim.run(text(1, 77) + text(4, 5))] == 77


@pytest.mark.parametrize(("groups", "pages", "hit"), [(WINDOWED, 4 * 3 + 1, 96), (HYBRID, 4 + 4 * 6 + 2, 99)])
def test_eviction_shortens_a_hit_before_it_ends_it(groups, pages, hit):
    sim = Simulator(pages, groups=groups)
    first = sim.run(text(1, 100), 9)
    sim.run(text(2, 5))
    assert sim.cached[sim.run(sim.tokens[first])] == hit


def test_pages_that_come_without_their_state_are_computed_again():
    sim = Simulator(groups=BOTH)
    outside = Outside(sim)
    whole, cut = (sim.add(text(name, 200), pairing=Pairing(name, "peer")) for name in (1, 2))
    sim.step()
    outside.deliver(whole, 6)
    outside.deliver(cut, 5, stop=True)
    sim.drain()
    assert sim.computed_count == 8 + 200
