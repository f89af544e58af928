import itertools

import pytest

from tests.backends.oracle import Parts
from tokenloom._backends.cpu import _core, topology, tuning
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Linear, Supplied

GRAPH = Graph(Linear("only", Supplied(64), [Parts().projection(32, 64)]))


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """A machine with two performance cores and two others, whose timings are what a test says."""
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TOKENLOOM_ISA", raising=False)
    monkeypatch.setattr(tuning, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(tuning.machine, "usable_threads", lambda: 4)
    monkeypatch.setattr(topology, "usable_cores", lambda: [topology.Core(n >= 2, 0, [n]) for n in range(4)])

    def open_with(seconds, threads=None, quantization="int8"):
        monkeypatch.setattr(tuning, "_product_timer", lambda device, *_: lambda: seconds(device))
        device = tuning.open_tuned_device(threads, GRAPH, quantization, False)
        return device.isa, device.threads, device.row_block_bytes >> 10

    return open_with


def untimed(device):
    pytest.fail("It was tuned.")


def test_the_fastest_choices_are_taken_and_remembered_for_each_format(timed, tmp_path):
    first, last = _core.usable_isas()[0], _core.usable_isas()[-2:][0]

    def seconds(device):
        return 1 + (device.isa != last) + device.threads + (device.row_block_bytes > 300_000)

    assert timed(seconds) == timed(untimed) == (last, 2, 256)
    assert timed(seconds, threads=3) == (last, 3, 256)
    assert timed(lambda device: 1.0, quantization="int4") == (first, 4, 640)
    for entry in (tmp_path / "tunings").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3])
    assert timed(lambda device: 1.0) == (first, 4, 640)


def test_noise_changes_nothing(timed):
    noise = itertools.cycle([1.0, 3.0, 0.9, 1.0, 5.0, 2.0, 1.0])
    assert timed(lambda device: next(noise)) == (_core.usable_isas()[0], 4, 640)


@pytest.mark.parametrize(("name", "value"), [("TOKENLOOM_ISA", "scalar"), ("TOKENLOOM_CACHE_GIB", "0")])
def test_a_forced_set_or_no_cache_turns_it_off(timed, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert timed(untimed)[1:] == (4, 640)


@pytest.mark.parametrize("format", _core.Format, ids=lambda format: format.name)
def test_every_format_can_be_timed(format, monkeypatch):
    monkeypatch.setattr(tuning, "_ROWS", (1, 17))
    assert tuning._product_timer(tuning.open_device(1), format, 32)() > 0
