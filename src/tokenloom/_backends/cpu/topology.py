"""The physical cores that this process may use, and which of them its threads should take."""

import ctypes
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SLOW_CAPACITY = 0.75  # of the fastest core's. Cores of one design differ by less, with their clocks


class Core(NamedTuple):
    is_efficiency: bool
    node: int
    cpus: list[int]


class ThreadPlaces(NamedTuple):
    cpus: list[list[int]]  # for each thread, or none if they may move
    nodes: list[int]  # of each pinned thread, or else those over which the weights are spread


def usable_cores(cpus: Iterable[int] | None = None, root: Path = Path("/")) -> list[Core]:
    """Performance cores come first, and those of one NUMA node are together."""
    if cpus is None:
        if not hasattr(os, "sched_getaffinity"):
            count = os.cpu_count() or 1
            fast = _apple_performance_cores() or count
            return [Core(cpu >= fast, 0, [cpu]) for cpu in range(count)]
        cpus = os.sched_getaffinity(0)
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in sorted(cpus)}
    atoms = _cpu_list(read_system_file(root / "sys/devices/cpu_atom/cpus"))
    capacities = {cpu: int(read_system_file(path / "cpu_capacity") or 0) for cpu, path in folders.items()}
    least = _SLOW_CAPACITY * max(capacities.values(), default=0)
    cores: dict[str, Core] = {}
    for cpu, folder in folders.items():
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        siblings = read_system_file(folder / "topology/thread_siblings_list") or str(cpu)
        cores.setdefault(siblings, Core(cpu in atoms or capacities[cpu] < least, node, [])).cpus.append(cpu)
    return sorted(cores.values())


def performance_cores(cores: list[Core]) -> list[Core]:
    return [core for core in cores if not core.is_efficiency] or cores


def place_threads(threads: int, cores: list[Core]) -> ThreadPlaces:
    """Threads are pinned only if they fill the cores, or other servers would choose the same ones."""
    if threads in (len(cores), len(performance_cores(cores))):
        return ThreadPlaces([core.cpus for core in cores[:threads]], [core.node for core in cores[:threads]])
    nodes = [core.node for core in cores]
    fits_one_node = threads <= max(map(nodes.count, set(nodes)))
    return ThreadPlaces([], [] if fits_one_node else sorted(set(nodes)))


def read_system_file(path: Path) -> str:
    """Empty if this system has no such file."""
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def _cpu_list(text: str) -> set[int]:
    """Of a list such as `0-3,8`."""
    spans = [[int(end) for end in span.split("-")] for span in text.split(",") if span]
    return {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}


def _apple_performance_cores() -> int:
    count = ctypes.c_int(0)
    if sys.platform == "darwin":
        size = ctypes.c_size_t(ctypes.sizeof(count))
        name = b"hw.perflevel0.physicalcpu"
        ctypes.CDLL(None).sysctlbyname(
            name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0)
        )
    return count.value
