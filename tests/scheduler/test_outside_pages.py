from tests.scheduler.outside import Outside
from tests.scheduler.simulator import Simulator, text
from tokenloom._protocol.pairing import Fetched, Pairing


def simulate(page_count=64, **config):
    sim = Simulator(page_count, **config)
    return sim, Outside(sim)


def from_peer(room):
    return {"pairing": Pairing(room, "peer")}


def test_only_what_does_not_arrive_is_computed():
    sim, outside = simulate()
    id = sim.add(text(1, 200), **from_peer(1))
    assert sim.step() == {}
    assert not sim.scheduler.has_work
    outside.deliver(id, 4, stop=True)
    sim.drain()
    assert sim.computed_count == 200 - 4 * 32
    assert (sim.cached[id], sim.ended[id].fetched) == (0, Fetched(transferred=128))


def test_a_leg_whose_peer_is_silent_holds_up_nobody_with_the_same_prefix():
    sim, outside = simulate()
    silent, other, plain = (sim.add(text(1, 200), **fields) for fields in (from_peer(1), from_peer(2), {}))
    sim.step()
    assert list(sim.ended) == [plain]
    outside.deliver(other, 6)
    sim.step()
    assert list(sim.ended) == [plain, other]
    sim.abort(silent)
    assert sim.scheduler.usage().used_pages == 0


def test_the_samples_of_a_room_fetch_their_pages_once():
    sim, outside = simulate()
    first, second = (sim.add(text(1, 200), **from_peer(1)) for _ in range(2))
    sim.step()
    assert list(outside.coming) == [first]
    outside.deliver(first, 6)
    sim.step()
    sim.step()
    assert outside.coming[second] == (False, [])


def test_long_prompts_whose_pages_did_not_come_are_still_read_one_at_a_time():
    sim, outside = simulate(chunked_prefill_size=64, long_prefill_token_threshold=64)
    ids = [sim.add(text(name, 300), **from_peer(name)) for name in range(3)]
    sim.step()
    for id in ids:
        outside.deliver(id, 0, stop=True)
    assert [list(sim.step()) for _ in range(4)] == [ids[:1]] * 4
    sim.drain()
    assert list(sim.ended) == ids


def test_kept_pages_give_way_unless_they_are_being_fetched():
    sim, _ = simulate(page_count=8)
    kept = sim.scheduler.exchange.kept
    unclaimed = sim.run(text(1, 200), pairing=Pairing(1))
    assert list(kept) == [unclaimed]
    claimed = sim.run(text(2, 200), pairing=Pairing(2))
    assert list(kept) == [claimed]
    kept[claimed].is_claimed = True
    waiting = sim.add(text(3, 200))
    assert sim.step() == {}
    assert not sim.scheduler.has_work
    sim.scheduler.release_kept(claimed)
    sim.drain()
    assert waiting in sim.ended


def test_an_evicted_prefix_comes_back_for_its_own_salt_until_a_flush():
    sim, outside = simulate(page_count=8)
    for name in (1, 2, 3):
        sim.run(text(name, 250))
    assert sim.cached[sim.run(text(1, 250), cache_salt="1")] == 0
    again = sim.run(text(1, 250))
    assert (sim.cached[again], sim.ended[again].fetched) == (224, Fetched(host=224))
    sim.scheduler.flush()
    assert not outside.stored
