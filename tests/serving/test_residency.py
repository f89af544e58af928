"""The choice of which models are in memory, and of their pools, with no process."""

import heapq
import random
from itertools import count

import pytest

from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.footprint import Footprint
from tokenloom._serving.memory_plan import pool_alone, pools_together
from tokenloom._serving.residency import PATIENCE_SECONDS, Residency, Resident
from tokenloom._worker.core_sharing import share_of


def residency_of(budget, *models, keep_alive=None):
    residency = Residency(budget, keep_alive)
    residency.residents += models
    residency.wanted += [model for model in models if model.phase == "out"]
    return residency


def test_the_least_recently_used_idle_model_leaves_and_no_more_than_must():
    busy = Resident(4, "in", users=1)
    small, large, recent = (
        Resident(1, "in", last_used=1),
        Resident(4, "in", last_used=2),
        Resident(4, "in", last_used=3),
    )
    residency = residency_of(13, recent, busy, large, small, new := Resident(4))
    assert residency.advance(5)[:3] == ([large], [], []) and not busy.is_closed
    assert residency.advance(6)[:3] == ([], [], [])  # its memory is not free yet
    large.phase = "out"
    assert residency.advance(7).load == [new]


def test_a_long_reply_does_not_hold_up_a_load_that_another_model_can_make_room_for():
    long, short = Resident(1, "in", users=1), Resident(1, "in", users=1, last_used=1)
    residency = residency_of(2, long, short, Resident(1))
    again_at = residency.advance(2).again_at
    assert (long.is_closed, short.is_closed, again_at) == (True, False, 2 + PATIENCE_SECONDS)
    residency.advance(again_at)
    assert short.is_closed
    residency.wanted.clear()  # its caller has left
    residency.advance(again_at)
    assert residency.may_enter(long) and residency.may_enter(short)


def test_a_pinned_model_stays_and_a_load_that_it_blocks_is_refused():
    pinned, idle = Resident(2, "in", is_pinned=lambda: True), Resident(1, "in")
    residency = residency_of(3, pinned, idle, new := Resident(2), keep_alive=10)
    assert residency.advance(1) == ([], [], [new], 10)
    residency.wanted.clear()
    assert residency.advance(10).unload == [idle]


@pytest.mark.parametrize("seed", range(30))
def test_under_random_traffic_the_budget_holds_and_no_call_starves(seed):
    """Most clients never let the first model fall idle."""
    draw, order = random.Random(seed), count()
    models = [Resident(draw.randint(1, 5)) for _ in range(draw.randint(2, 6))]
    budget, clients = draw.randint(5, 11), draw.randint(2, 10)
    residency = Residency(budget, draw.choice([None, 0, 2]))
    residency.residents += models
    events, waiting, waits = [], {model: [] for model in models}, []

    def at(time, kind, model=None):
        heapq.heappush(events, (time, next(order), kind, model))

    def admit(model, now):
        if model in residency.wanted:
            residency.wanted.remove(model)
        while waiting[model]:
            waits.append(now - waiting[model].pop())
            model.users += 1
            at(now + draw.uniform(0.1, 1), "end", model)

    for _ in range(clients):
        at(0, "call")
    calls, timer = 0, None
    while events or timer is not None:
        is_timer = timer is not None and not (events and events[0][0] <= timer)
        now, _, kind, model = (timer, 0, "timer", None) if is_timer else heapq.heappop(events)
        if kind == "end":
            model.users, model.last_used = model.users - 1, now
        if kind in ("call", "end") and calls < 300:
            calls, wanted = calls + 1, models[0] if draw.random() < 0.7 else draw.choice(models)
            if not waiting[wanted]:
                residency.wanted.append(wanted)
            waiting[wanted].append(now)
            if residency.may_enter(wanted):
                admit(wanted, now)
        elif kind in ("in", "out"):
            model.phase, model.last_used = kind, now
            if kind == "in":
                admit(model, now)
        moves = residency.advance(now)
        assert not moves.refuse and not any(model.users for model in moves.unload)
        assert sum(model.size for model in models if model.phase != "out") <= budget
        for model in moves.unload:
            at(now + 0.1, "out", model)
        for model in moves.load:
            at(now + 1, "in", model)
        for model in filter(residency.may_enter, models):
            admit(model, now)
        timer = moves.again_at
        assert now < 2000
    # Each model ahead in line costs at most a load, a call and an unloading, and so do those closed for it.
    assert len(waits) == 300 and max(waits) <= (len(models) + 1) * 2.2


@pytest.mark.parametrize("seed", range(20))
def test_pools_stay_within_the_budget_and_a_whole_context_comes_first(seed):
    draw = random.Random(seed)
    models = [
        (
            EngineConfig(model_path="m", max_total_tokens=draw.choice([None, None, 1000])),
            Footprint(
                task="generate",
                context_length=draw.choice([512, 8192, 131072]),
                takes_images=False,
                weight_bytes=draw.randrange(10**9),
                process_bytes=10**8,
                step_bytes=10**8,
                block_bytes=draw.choice([0, 10**5, 10**6]),
                state_bytes=draw.choice([0, 10**7]),
            ),
        )
        for _ in range(3)
    ]
    whole = sum(size.bytes_for(config.max_total_tokens or size.context_length) for config, size in models)
    for budget in (whole, 4 * whole, int(whole * draw.random())):
        if pools := pools_together(models, budget):
            assert sum(size.bytes_for(pool) for (_, size), pool in zip(models, pools, strict=True)) <= budget
        for index, (config, size) in enumerate(models):
            if budget >= whole:
                assert pools[index] == config.max_total_tokens or pools[index] >= size.context_length
            alone = pool_alone((config, size), budget)
            assert bool(alone) == (size.bytes_for(config.max_total_tokens or 1) <= budget)
            assert not alone or size.bytes_for(alone) <= budget


def test_busy_workers_divide_the_cores_and_a_lone_one_has_no_limit():
    assert share_of(8, 1, 0) == 0
    assert [share_of(8, 3, rank) for rank in range(3)] == [2, 3, 3]
    assert [share_of(2, 3, rank) for rank in range(3)] == [1, 1, 1]
