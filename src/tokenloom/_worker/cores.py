"""Divides a machine's physical cores between replicas or shards. Each works out the same division."""

from collections.abc import Iterable
from pathlib import Path

from tokenloom._backends.cpu.topology import usable_cores

Core = list[int]
"""Its logical CPUs."""


def numa_nodes(cpus: Iterable[int], root: Path = Path("/")) -> list[list[Core]]:
    nodes: dict[int, list[Core]] = {}
    for core in usable_cores(cpus, root):
        nodes.setdefault(core.node, []).append(core.cpus)
    return list(nodes.values())


def divide(nodes: list[list[Core]], count: int, least: int) -> list[list[Core]] | None:
    """`count` disjoint parts of at least `least` cores, if there are so many.

    No part spans two nodes, unless that would leave a node idle or a part too small.
    """
    counts = [0] * len(nodes)
    for _ in range(count if nodes else 0):
        emptiest = max(range(len(nodes)), key=lambda node: len(nodes[node]) / (counts[node] + 1))
        counts[emptiest] += 1
    by_node = [part for cores, share in zip(nodes, counts, strict=True) for part in _split(cores, share)]
    across = _split([core for cores in nodes for core in cores], count)
    for parts in (by_node, across) if count >= len(nodes) else (across,):
        if parts and min(map(len, parts)) >= least:
            return parts
    return None


def _split(cores: list[Core], count: int) -> list[list[Core]]:
    return [cores[len(cores) * index // count : len(cores) * (index + 1) // count] for index in range(count)]
