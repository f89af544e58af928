"""Opens the device, with the fastest of the choices that change no bit. They are timed once on a machine."""

import math
import os
import platform
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from tokenloom._backends.cpu import _core, machine, topology
from tokenloom._backends.cpu.packing import packed_format
from tokenloom._backends.runner import Span
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Experts, Linear, Projection
from tokenloom._protocol.config import Quantization
from tokenloom._protocol.errors import StartupError
from tokenloom._remembered import can_remember, remembered

_VERSION = 2  # of the entries. It also changes when the kernels' speeds do
_LEAST_WEIGHTS = 250_000_000  # a smaller model starts in less time than tuning takes
_ROW_BLOCKS = (256 << 10, 640 << 10, 1280 << 10)  # bytes
_WIDTH, _OUTPUTS_A_THREAD, _ROWS = 4096, 256, (1, 16, 384)
_ROUNDS = 5
_MARGIN = 0.97


class Choices(msgspec.Struct, frozen=True):
    isa: str  # empty for the first that the CPU has
    threads: int
    row_block_bytes: int = _ROW_BLOCKS[1]


def open_device(threads: int | None) -> _core.Device:
    return _open(_usual_choices(threads))


def open_tuned_device(
    threads: int | None, graph: Graph, quantization: Quantization | None, bfloat16: bool
) -> _core.Device:
    usual, weights = _usual_choices(threads), Counter[_core.Format]()
    for part in _projections(graph):
        weights[packed_format(part.weight, quantization, bfloat16)] += math.prod(part.weight.shape)
    if usual.isa or weights.total() < _LEAST_WEIGHTS or not can_remember():
        return _open(usual)
    format = weights.most_common(1)[0][0]
    fast = len(topology.performance_cores(topology.usable_cores()))
    counts = [fast] if threads is None and fast < usual.threads else []
    key = repr([_VERSION, _cpu_name(), _core.usable_isas(), usual.threads, counts, format.name])
    entry = remembered("tuning", key, lambda: msgspec.json.encode(_tune(usual, counts, format)), 64)
    return _open(msgspec.json.decode(entry, type=Choices))


def _usual_choices(threads: int | None) -> Choices:
    isa, usable = os.environ.get("TOKENLOOM_ISA", ""), _core.usable_isas()
    if isa and isa not in usable:
        raise StartupError(f"TOKENLOOM_ISA is {isa!r}, but this CPU runs only {', '.join(usable)}.")
    return Choices(isa, threads or machine.usable_threads())


def _open(choices: Choices) -> _core.Device:
    places = topology.place_threads(choices.threads, topology.usable_cores())
    try:
        device = _core.Device(choices.threads, choices.isa, *places)
    except ValueError as error:
        raise StartupError(f"The CPU cannot be used: {error}.") from None
    device.row_block_bytes = choices.row_block_bytes
    return device


def _projections(graph: Graph) -> list[Projection]:
    experts = [expert for op in graph.ops if isinstance(op, Experts) for expert in op.experts]
    parts = [part for op in graph.ops if isinstance(op, Linear) for part in op.parts]
    return parts + [part for expert in experts for part in (expert.gate, expert.up, expert.down)]


def _cpu_name() -> list[str]:
    """A home folder may be shared between machines."""
    first = topology.read_system_file(Path("/proc/cpuinfo")).partition("\n\n")[0]
    names = ("model", "cpu family", "CPU implementer", "CPU part")
    return [platform.machine(), *(line for line in first.splitlines() if line.startswith(names))]


def _tune(usual: Choices, thread_counts: list[int], format: _core.Format) -> Choices:
    began = time.monotonic()
    outputs = _OUTPUTS_A_THREAD * max(usual.threads, 2)

    def timer(choices: Choices) -> Callable[[], float]:
        return _product_timer(_open(choices), format, outputs)

    best = usual
    others = _core.usable_isas()[1:-1]  # the last is the scalar reference
    for name, values in (("isa", others), ("threads", thread_counts), ("row_block_bytes", _ROW_BLOCKS)):
        for value in values:
            if (rival := replace(best, **{name: value})) != best and _is_faster(timer, rival, best):
                best = rival
    print(
        f"Tuning for {format.name} on this machine took {time.monotonic() - began:.1f} s, and chose "
        f"{_open(best).isa}, {best.threads} threads and row blocks of {best.row_block_bytes >> 10} KiB.",
        file=sys.stderr,
        flush=True,
    )
    return best


def _is_faster(timer: Callable[[Choices], Callable[[], float]], rival: Choices, best: Choices) -> bool:
    """The rival's usual time must beat the other's least, so that a busy machine changes nothing."""
    try:
        timers = timer(rival), timer(best)
    except StartupError:  # an instruction set that failed its check
        return False
    rivals, bests = zip(*([each() for each in timers] for _ in range(_ROUNDS)), strict=True)
    return bool(statistics.median(rivals) < _MARGIN * min(bests))


def _product_timer(device: _core.Device, format: _core.Format, outputs: int) -> Callable[[], float]:
    """The function gives the geometric mean of a product's seconds for one stream, a batch and a prompt."""
    matrix = _core.Matrix(device, format, outputs, _WIDTH, False, 32, _core.Dtype.f16, np.zeros(0, np.int32))
    ones = np.ones(_WIDTH, np.float32)
    if format == _core.Format.bf12:  # a panel has its list of patches only once it is packed
        matrix.pack([np.ones((outputs, _WIDTH), np.float32).view(np.uint8)], _core.Dtype.f32, ones)
    else:
        matrix.bytes.fill(0x11)
    program = _core.Program(device)
    inputs, results = program.add_slot(_WIDTH), program.add_slot(outputs)
    program.add_supplied(inputs, optional=True)
    linear = _core.Linear(matrix, _core.RowNorm(ones), ones[:0], False, _core.Activation.none)
    program.add_linear("product", linear, inputs, results)
    program.set_head(None, inputs, _core.RowNorm(ones))

    def seconds(rows: int) -> float:
        program.take_timings()
        program.forward([Span([0] * rows, 0, [])], list(range(rows)))
        timings = program.take_timings()
        return timings["prepare"] + timings["product"]

    def mean() -> float:
        for _ in range(2):  # the first wakes the threads, and the other timer's have stopped spinning since
            times = [seconds(rows) for rows in reversed(_ROWS)]
        return statistics.geometric_mean(times)

    return mean
