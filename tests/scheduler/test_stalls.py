"""A scheduler that can start nothing rests, and looks again after each event that may change that."""

import pytest

from tests.scheduler.outside import Outside
from tests.scheduler.simulator import Simulator, text
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.pairing import Pairing
from tokenloom._scheduler.settings import Settings

_TWO_PLACES = Settings.from_config(EngineConfig(model_path="", max_running_requests=2))
_EVENTS = {
    "arrival": lambda sim: sim.add(text(3, 5)),
    "settings": lambda sim: sim.scheduler.configure(_TWO_PLACES),
    "a page": lambda sim: sim.outside.deliver(0, 1),
    "no more pages": lambda sim: sim.outside.deliver(0, 0, stop=True),
    "end of the running one": lambda sim: sim.abort(0),
    "end of the waiting one": lambda sim: sim.abort(1),
    "retraction": lambda sim: sim.scheduler.retract_all(),
}


@pytest.mark.parametrize("event", _EVENTS)
def test_an_event_ends_a_stall(event):
    sim = Simulator(max_running_requests=1)
    Outside(sim)
    sim.add(text(1, 100), pairing=Pairing(1, "peer"))
    sim.add(text(2, 5))
    assert not sim.step() and not sim.scheduler.has_work
    _EVENTS[event](sim)
    assert sim.scheduler.has_work
