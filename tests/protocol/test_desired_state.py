"""The difference between two states takes a worker from either one to the other."""

import copy
import dataclasses
import random

import pytest

from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import (
    Command,
    CommitWeights,
    Configure,
    Continue,
    DiscardWeights,
    FlushCache,
    LoadAdapter,
    Pause,
    PrepareWeights,
    SetReleased,
    UnloadAdapter,
)
from tokenloom._protocol.desired_state import DesiredState


class SetColour(Command, frozen=True):
    """Stands for a new command, of which `DesiredState` knows only the key."""

    colour: str

    state_key = "colour"


@dataclasses.dataclass
class ModelWorker:
    """Obeys commands as a worker does. The identity of its weights is their folder."""

    folder: str = "a"
    version: str = "default"
    prepared: str | None = None
    adapters: set = dataclasses.field(default_factory=set)
    paused: str | None = None
    released: frozenset = frozenset()
    settings: dict = dataclasses.field(default_factory=dict)
    colour: str | None = None

    def accepts(self, command):
        match command:
            case PrepareWeights(folder):
                self.prepared = folder
            case CommitWeights(version):
                self.folder, self.version, self.prepared = self.prepared or self.folder, version, None
            case DiscardWeights():
                self.prepared = None
            case LoadAdapter(digest):
                if "weights" in self.released and digest not in self.adapters:
                    return False
                self.adapters.add(digest)
            case UnloadAdapter(digest):
                self.adapters.discard(digest)
            case Pause(mode):
                self.paused = mode
            case Continue():
                self.paused = None
            case SetReleased(parts):
                self.released = parts
            case Configure(settings):
                self.settings = settings
            case SetColour(colour):
                self.colour = colour
        return True


def any_command(draw, worker):
    return draw.choice(
        [
            PrepareWeights(draw.choice("abc")),
            CommitWeights(draw.choice("12"), worker.prepared or worker.folder),
            DiscardWeights(),
            LoadAdapter(draw.choice("xy"), "{}", b""),
            UnloadAdapter(draw.choice("xy")),
            Pause(draw.choice(["wait", "in_place"])),
            Continue(),
            SetReleased(frozenset(draw.sample(["weights", "kv_cache"], draw.randint(0, 2)))),
            Configure({"max_running_requests": draw.randint(1, 2)}),
            SetColour(draw.choice(["red", "green"])),
            FlushCache(),
        ]
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_worker_in_any_earlier_state_is_brought_to_the_latest(seed):
    draw, worker = random.Random(seed), ModelWorker()
    history = [(DesiredState.at_start(EngineConfig(model_path="a"), "a"), ModelWorker())]
    for _ in range(300):
        command, (state, _) = any_command(draw, worker), history[-1]
        state = state.after(command) if worker.accepts(command) else state.after_failed(command)
        assert state.commands_from(state) == []
        for earlier, behind in (history[0], draw.choice(history), draw.choice(history[-5:])):
            behind = copy.deepcopy(behind)
            assert all(map(behind.accepts, state.commands_from(earlier)))
            assert behind == worker
        history.append((state, copy.deepcopy(worker)))
