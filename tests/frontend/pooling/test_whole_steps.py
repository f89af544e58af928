"""How the scheduler packs an encoder's inputs."""

from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import Finish, Output, Sampling, Submit
from tokenloom._scheduler.scheduler import Scheduler
from tokenloom._scheduler.settings import Settings


def test_steps_hold_whole_inputs_oldest_first_and_short_ones_fill_the_gaps():
    settings = Settings.from_config(EngineConfig(model_path="", chunked_prefill_size=100)).for_encoder()
    scheduler = Scheduler(settings, 100)
    for id, length in enumerate([60, 60, 130, 30, 30, 10, 60]):
        scheduler.add(Submit(id=id, prompt=[7] * length, max_new_tokens=0, sampling=Sampling(seed=0)), 0)
    steps = []
    while scheduler.sequences:
        plan = scheduler.plan(0)
        assert not plan.copies
        steps.append([(chunk.id, chunk.start, len(chunk.tokens)) for chunk in plan.chunks])
        scheduler.commit([Output(chunk.id, finish=Finish("length")) for chunk in plan.chunks], 0)
    assert steps == [
        [(0, 0, 60), (3, 0, 30), (5, 0, 10)],
        [(1, 0, 60), (4, 0, 30)],
        [(2, 0, 130)],
        [(6, 0, 60)],
    ]
