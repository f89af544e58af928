import os

import pytest

from tokenloom._backends.cpu import machine


def fake_root(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def version_2(**groups):
    folders = {"root": "", "pod": "pod/", "leaf": "pod/leaf/"}
    limits = {f"sys/fs/cgroup/{folders[name]}cpu.max": limit for name, limit in groups.items()}
    return {"proc/self/cgroup": "0::/pod/leaf"} | limits


def version_1(quota):
    return {
        "proc/self/cgroup": "4:memory:/box\n3:cpu,cpuacct:/box",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    }


SIBLINGS = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (SIBLINGS, 4),
        (version_2(leaf="max 100000"), 8),
        (version_2(leaf="200000 100000"), 2),
        (version_2(leaf="150000 100000"), 1),
        (version_2(root="20000 100000"), 1),
        (version_2(leaf="600000 100000", pod="300000 100000"), 3),
        (version_1("-1"), 8),
        (version_1("250000"), 2),
    ],
)
def test_threads_fit_affinity_and_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_threads(fake_root(tmp_path, files)) == threads


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, 8000 * 1024),
        ({"memory.max": "max", "memory.high": "max", "memory.stat": "anon 1000"}, 8000 * 1024),
        ({"memory.max": "5000", "memory.stat": "anon 1000\nfile 3900"}, 4000),
        ({"memory.max": "max", "memory.high": "3000", "memory.stat": "anon 1000"}, 2000),
        ({"memory.max": "2500", "memory.high": "3000", "memory.stat": "anon 1000"}, 1500),
        ({"memory.max": "5000", "memory.stat": "anon 1000\nfile 3900\nshmem 3000"}, 1000),
        ({"memory.high": "3000", "memory.stat": "anon 1000\nfile 3900\nshmem 3000"}, 0),
        ({"memory.high": "3000", "memory.stat": "shmem 500", "pod/memory.max": "5000"}, 2500),
        (
            {
                "memory/box/memory.limit_in_bytes": "5000",
                "memory/box/memory.stat": "rss 700\nshmem 2000\ntotal_rss 1000\ntotal_shmem 3000",
            },
            1000,
        ),
    ],
)
def test_memory_fits_the_container(tmp_path, files, available):
    host = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB",
        "proc/self/cgroup": "4:memory:/box\n0::/pod",
    }
    groups = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert machine.available_bytes(fake_root(tmp_path, host | groups)) == available
