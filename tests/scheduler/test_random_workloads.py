import random

import pytest

from tests.scheduler.outside import Outside
from tests.scheduler.simulator import Simulator
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.pairing import Pairing
from tokenloom._protocol.worker import LogprobOptions
from tokenloom._scheduler import shares


@pytest.mark.parametrize("seed", range(100))
def test_every_request_ends_once_and_reads_only_its_own_kv(seed):
    """The simulator checks the owner and the contents of every page after every step."""
    run_traffic(seed, random.Random(seed), None, has_outside=seed >= 60)


@pytest.mark.parametrize("seed", range(90))
def test_so_it_does_with_windows_and_states(seed):
    rng = random.Random(seed)
    window = (rng.choice([1, 20, 33, 70]), rng.choice([1, 3])) if seed % 3 else (0, 0)
    groups = CacheGroups(*window, state_pages=rng.choice([1, 2, 5]) if seed % 3 != 1 else 0)
    run_traffic(seed, rng, groups, has_outside=seed % 5 > 2)


@pytest.mark.parametrize("seed", range(36))
def test_so_it_does_with_keys_crowds_and_steps_of_any_duration(seed, monkeypatch):
    monkeypatch.setattr(shares, "CROWD_SIZE", 3)
    groups = [None, None, CacheGroups(33, 1), CacheGroups(20, 3, state_pages=2)][seed % 4]
    keys = [[""], ["a", "a", "b", "c"], ["a", "b"]][seed % 3]
    run_traffic(seed, random.Random(seed), groups, has_outside=seed % 5 == 0, keys=keys)


def run_traffic(seed, rng, groups, has_outside, keys=()):
    page_count = blocks = rng.choice([4, 9, 16, 64])
    if groups:
        page_count = blocks * (1 + groups.window_pages) + groups.state_pages * rng.choice([1, 1, 4])
    partial = rng.choice([None, None, 1, 3])
    sim = Simulator(
        page_count,
        drafts=rng if seed % 2 else None,
        groups=groups,
        seconds=lambda chunks: rng.choice([0, 0.01, 1, 1, 30]) if keys else 1,
        chunked_prefill_size=rng.choice([7, 100, None, None] if keys else [1, 7, 32, 100, -1]),
        max_running_requests=rng.choice([3, 8, 256, 256] if keys else [1, 3, 256, 256]),
        schedule_policy=rng.choice(["fcfs", "lpm", "priority"]),
        disable_radix_cache=rng.random() < 0.15,
        max_num_partial_prefills=partial,
        max_long_partial_prefills=rng.choice([None, partial]),
        long_prefill_token_threshold=rng.choice([None, 10, 50]),
        max_queued_requests=rng.choice([None, None, 5]),
        queue_timeout=rng.choice([None, None, 40.0]),
    )
    if has_outside:
        Outside(sim, rng)
    longest = min(blocks * 32, 260)
    for step in range(120):
        for _ in range(rng.choice([0, 0, 0, 0, 1, 3])):
            earlier = rng.choice([[], *sim.tokens.values()])
            prompt = earlier[: rng.choice([longest, rng.randrange(longest)])]
            prompt = (prompt + rng.choices(range(3), k=rng.choice([0, 1, 31, 32, 90])))[:longest] or [0]
            whose = {"caller": rng.choice(keys), "call": rng.choice([0, 0, 1, step])} if keys else {}
            try:
                sim.add(
                    prompt,
                    rng.randint(0, min(70, longest - len(prompt))),
                    stop_token_ids=[seed % 4],  # which the simulator only shows to the scheduler
                    priority=rng.randrange(3),
                    pairing=rng.choice([None, Pairing(1), Pairing(2, "peer")]) if sim.outside else None,
                    cache_salt=rng.choice([None, None, None, "1"]),
                    logprobs=rng.choice([None, None, None, LogprobOptions(rng.randrange(len(prompt)))]),
                    **whose,
                )
            except RequestError as error:
                assert error.status == 429
        if sim.scheduler.sequences and rng.random() < 0.08:
            sim.abort(rng.choice(list(sim.scheduler.sequences)))
        if rng.random() < 0.05:
            assert sim.scheduler.flush() == (not sim.scheduler.sequences)
        if sim.outside and rng.random() < 0.02:
            sim.scheduler.retract_all()
        if sim.scheduler.sequences:
            sim.step()
    sim.drain()
    assert sim.ended.keys() == sim.tokens.keys() == sim.cached.keys()
