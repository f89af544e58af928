from tests.scheduler.simulator import Simulator, text


def test_no_salt_leads_into_an_adapters_cache():
    sim = Simulator()
    sim.run(text(1, 50), adapter="7")
    others = [
        {"cache_salt": "7"},
        {"adapter": "8"},
        {},
        {"adapter": "7", "cache_salt": "7"},
        {"adapter": "7"},
    ]
    assert [sim.cached[sim.run(text(1, 50), **fields)] for fields in others] == [0, 0, 0, 0, 49]


def test_max_loras_per_batch_makes_further_adapters_wait_their_turn():
    sim = Simulator(max_loras_per_batch=2)
    adapters = ["a", None, "b", "a", "c", "a"]
    for index, adapter in enumerate(adapters):
        sim.add(text(index, 10), 5, adapter=adapter)
    assert list(sim.step()) == [0, 1, 2, 3]  # the last may not pass the one that waits
    while sim.scheduler.sequences:
        assert len({adapters[id] for id in sim.step()} - {None}) <= 2
    assert len(sim.ended) == len(adapters)
