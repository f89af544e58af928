"""Moving pages between runners, and giving memory back."""

import functools
import gc
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.backends.coded import coded_weight
from tests.backends.oracle import Parts, load, states
from tests.graph.parts import attention
from tests.support import wait_until
from tokenloom._backends.cpu.backend import CpuBackend
from tokenloom._backends.cpu.tuning import open_device
from tokenloom._backends.runner import LowRank, Span
from tokenloom._checkpoints.tensor import mapped
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Add,
    Embed,
    Linear,
    Lookup,
    Projection,
    Retain,
    Supplied,
)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
TOKENS = [7 * index % 50 for index in range(70)]


def describe():
    parts = Parts()
    x = Embed(parts.weight(50, 72))
    for _ in range(2):
        attended = attention(Linear("qkv", x, [parts.projection(144, 72)]), Heads(4, 2, 18))
        x = Add(x, Linear("out", attended, [parts.projection(72, 72)]))
    return Graph(x, None, parts.weight(50, 72), Retain(x))


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def test_another_runner_goes_on_from_the_pages_that_were_read():
    first, second, backend = (
        load(describe()),
        load(describe(), threads=2),
        CpuBackend(open_device(1), describe(), None),
    )
    whole = states(first, Span(TOKENS, 0, [3, 1, 20]))
    rows = first.read_pages([3, 1])
    assert rows.shape == (2, backend.page_bytes())
    second.write_pages([40, 2], np.frombuffer(rows.tobytes(), np.uint8).reshape(2, -1))
    assert second.retained([40, 2], 0, 50).tobytes() == first.retained([3, 1], 0, 50).tobytes()
    assert states(second, Span(TOKENS[50:], 50, [40, 2, 0])).tobytes() == whole[50:].tobytes()


def test_garbage_written_to_a_page_does_not_harm_its_next_owner():
    runner = load(describe())
    clean = states(runner, Span(TOKENS[:5], 0, [0]))
    runner.write_pages([0], np.full_like(runner.read_pages([0]), 0xFF))
    assert states(runner, Span(TOKENS[:5], 0, [0])).tobytes() == clean.tobytes()


def test_pages_and_rows_that_do_not_fit_are_refused():
    runner = load(describe(), pages=4)
    rows = runner.read_pages([0])
    for pages in ([4], [-1]):
        with pytest.raises(IndexError, match="outside the KV pool"):
            runner.read_pages(pages)
        with pytest.raises(IndexError, match="outside the KV pool"):
            runner.write_pages(pages, rows)
    for pages, given in [([0, 1], rows), ([0], rows[:, 1:])]:
        with pytest.raises(ValueError, match="size of the pages"):
            runner.write_pages(pages, given)


@on_linux
def test_release_kv_returns_the_memory_and_later_steps_take_it_anew():
    runner = load(describe(), pages=2000)
    first = states(runner, Span(TOKENS[:5], 0, [0]))
    logits, before = runner.logits(0, 1), resident_mib()
    runner.forward([Span(TOKENS[:16], 0, [page]) for page in range(2000)], [0])
    taken = resident_mib() - before
    assert taken > 80
    runner.release_kv()
    assert resident_mib() - before < taken / 10
    assert not logits.any()  # stale, but still there to read
    with pytest.raises(IndexError):
        runner.hidden_states(0, 1)
    assert states(runner, Span(TOKENS[:5], 0, [0])).tobytes() == first.tobytes()


@on_linux
def test_the_last_reference_takes_the_weights_and_the_threads_with_it():
    large = Graph(Linear("f", Supplied(4096), [Projection(Parts().weight(4096, 4096), name="f")]))
    gc.collect()
    gc.disable()
    try:
        threads = set(os.listdir("/proc/self/task"))
        runner = load(large, threads=3)
        runner.add_adapter(1, {"f": LowRank(Parts().floats(1, 4096), Parts().floats(4096, 1))})
        started, loaded = set(os.listdir("/proc/self/task")) - threads, resident_mib()
        del runner
        assert loaded - resident_mib() > 60
    finally:
        gc.enable()
    assert len(started) == 2
    wait_until(lambda: not started & set(os.listdir("/proc/self/task")), "the threads to end")


@on_linux
@pytest.mark.parametrize("dtype", ["q8_0", "f16"])
def test_a_large_table_is_not_held_twice_while_it_loads(tmp_path, dtype):
    small, count, path = coded_weight(np.random.default_rng(0), dtype, 97, 2048), 50_000, tmp_path / "table"
    np.resize(small.rows, (count, small.rows.shape[1])).tofile(path)
    size = path.stat().st_size
    table = SimpleNamespace(
        shape=(count, 2048), dtype=dtype, identity="", read=lambda: mapped(path, 0, size).reshape(count, -1)
    )
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, runner = resident_mib(), load(Graph(Lookup(table, "token")))
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    assert peak_kib / 2**10 - before < 1.2 * size / 2**20
    tokens = [*range(0, count, 1009), count - 1]
    assert np.array_equal(states(runner, Span(tokens, 0, [])), small.values[np.array(tokens) % 97])


def test_a_python_that_caches_dispatching_methods_keeps_no_builder(monkeypatch):
    """Python 3.13.0 to 3.13.2 keep every object on which such a method is looked up."""
    kept, look_up = [], functools.singledispatchmethod.__get__

    def keeping(method, instance, owner=None):
        kept.append(instance)
        return look_up(method, instance, owner)

    monkeypatch.setattr(functools.singledispatchmethod, "__get__", keeping)
    load(Graph(Linear("f", Supplied(8), [Projection(Parts().weight(8, 8))])))
    assert not kept


def test_timings_run_from_the_first_call_until_they_are_stopped():
    runner, span = load(describe()), Span(TOKENS[:5], 0, [0])
    assert runner.take_timings() == {}
    states(runner, span)
    assert {"embed", "qkv", "attention", "out"} <= runner.take_timings().keys()
    runner.stop_timings()
    states(runner, span)
    assert runner.take_timings() == {}
