"""How much of this machine the process may use: its affinity and its control groups decide, not the host."""

import os
from collections.abc import Iterator
from pathlib import Path

from tokenloom._backends.cpu.topology import read_system_file, usable_cores

_ROOT = Path("/")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # the last is cgroup version 1's


def usable_threads(root: Path = _ROOT) -> int:
    """One thread for each physical core, within the CPU quota. A thread past the quota would stall all."""
    limits = [len(usable_cores(root=root))]
    for group in _control_groups(root, "cpu"):
        version_1 = [
            read_system_file(group / "cpu.cfs_quota_us"),
            read_system_file(group / "cpu.cfs_period_us"),
        ]
        quota, period = read_system_file(group / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


def available_bytes(root: Path = _ROOT) -> int:
    """Memory that can be had without swapping, or being throttled or killed. Cached files count as free."""
    available = _counters(root / "proc/meminfo").get("MemAvailable:")
    limits = [available * 1024 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        counters = _counters(group / "memory.stat")
        prefix = "total_" if "total_rss" in counters else ""  # version 1, with the groups below
        # Files in tmpfs are listed as cache too, but cannot be dropped.
        used = sum(counters.get(prefix + name, 0) for name in ("anon", "rss", "shmem"))
        limits += [
            int(limit) - used
            for name in _MEMORY_LIMITS
            if (limit := read_system_file(group / name)).isdigit()
        ]
    return max(0, min(limits))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of all their ancestors, in both cgroup versions."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, read_system_file(path).splitlines())}
