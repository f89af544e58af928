import os
import re
from pathlib import Path

import numpy as np
import pytest

from tests.backends.coded import coded_weight
from tests.backends.oracle import Parts, load, states
from tests.backends.test_machine import fake_root
from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.topology import place_threads, usable_cores
from tokenloom._backends.runner import Span
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Linear, Projection, Supplied

CPUS = "sys/devices/system/cpu"
# Two sockets of four cores with two CPUs each, numbered across the sockets as many servers are.
SERVER = {f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)} | {
    f"{CPUS}/cpu{n}/node{n % 2}/cpulist": "" for n in range(16)
}
# Two performance cores with two CPUs each, and four efficiency cores.
INTEL_LAPTOP = {f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n & 2}-{n | 1}" for n in range(4)} | {
    "sys/devices/cpu_atom/cpus": "4-6,7"
}
# Here the little cores come first, and the big ones differ in their clocks.
ARM_BOARD = {f"{CPUS}/cpu{n}/cpu_capacity": str(c) for n, c in enumerate([414] * 4 + [980, 980, 1024, 1024])}


@pytest.mark.parametrize(
    ("files", "cpus", "threads", "pinned", "nodes"),
    [
        (SERVER, range(16), 8, [[n, n + 8] for n in (0, 2, 4, 6, 1, 3, 5, 7)], [0, 0, 0, 0, 1, 1, 1, 1]),
        (SERVER, range(16), 6, [], [0, 1]),
        (SERVER, range(16), 4, [], []),
        (SERVER, range(16), 16, [], [0, 1]),
        (SERVER, [1, 3, 9], 2, [[1, 9], [3]], [1, 1]),
        (INTEL_LAPTOP, range(8), 6, [[0, 1], [2, 3], [4], [5], [6], [7]], [0] * 6),
        (INTEL_LAPTOP, range(8), 2, [[0, 1], [2, 3]], [0, 0]),
        (INTEL_LAPTOP, range(8), 3, [], []),
        (INTEL_LAPTOP, [4, 5], 2, [[4], [5]], [0, 0]),
        (ARM_BOARD, range(8), 4, [[4], [5], [6], [7]], [0] * 4),
        ({}, range(3), 3, [[0], [1], [2]], [0] * 3),
    ],
)
def test_threads_are_pinned_when_they_fill_the_cores_or_the_fast_ones(
    tmp_path, files, cpus, threads, pinned, nodes
):
    assert place_threads(threads, usable_cores(cpus, fake_root(tmp_path, files))) == (pinned, nodes)


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two CPUs")
def test_a_pinned_thread_is_freed_while_the_cores_are_shared():
    allowed, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    first, second, *_ = sorted(allowed)
    device = _core.Device(2, "", [[first], [second]], [0, 0])
    (worker,) = map(int, set(os.listdir("/proc/self/task")) - before)

    def settles_on(cpus):
        for _ in range(1000):
            device.job_seconds()
            if os.sched_getaffinity(worker) == cpus:
                return True
        return False

    try:
        assert settles_on({second})
        _core.limit_threads(2)
        assert settles_on(allowed)
    finally:
        _core.limit_threads(0)
    assert settles_on({second}) and os.sched_getaffinity(0) == allowed


def test_a_large_matrix_lies_beside_its_threads_and_the_rest_is_interleaved():
    maps = Path("/proc/self/numa_maps")
    cpu = min(os.sched_getaffinity(0)) if maps.exists() else pytest.skip("needs NUMA in the kernel")
    node = usable_cores([cpu])[0].node
    device = _core.Device(2, "", [[cpu], [cpu]], [node, node + 1])
    matrix = _core.Matrix(device, _core.Format.f32, 2048, 2048, False)
    policies = {int(start, 16): policy for start, policy in re.findall(r"(?m)^(\w+) (\S+)", maps.read_text())}
    start = matrix.bytes.ctypes.data
    if policies.get(start, "default") == "default":
        pytest.skip("this system refuses mbind")
    assert policies[start] == f"prefer:{node}"
    assert policies[start + matrix.bytes.size // 2] != policies[start]
    assert any(
        policy.startswith("interleave") for at, policy in policies.items() if 0 < at - start <= 16 << 20
    )


@pytest.mark.parametrize("rows", [1, 3, 130, 300])
def test_work_that_is_cut_for_many_threads_keeps_its_bits(rows):

    graph = Graph(
        Linear("wide", Supplied(4352), [Projection(coded_weight(np.random.default_rng(0), "q4_k", 70, 4352))])
    )
    span = Span([0] * rows, 0, [], supplied=Parts().floats(rows, 4352))
    runner = load(graph)
    alone = states(runner, span)
    for threads, block_bytes in [(2, 1 << 20), (7, 1 << 10), (64, 1 << 20)]:
        runner.device.simulate(threads, 0)
        runner.device.row_block_bytes = block_bytes
        assert np.array_equal(states(runner, span), alone)
