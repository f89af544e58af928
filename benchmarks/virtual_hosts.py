"""Hosts on one machine, each with its own network stack, processes, shared memory and temporary folder.

They are Linux namespaces on a bridge that leads nowhere else. Needs root, util-linux and iproute2.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

_SUBNET = "10.99.0"
_INSIDE = "TOKENLOOM_VIRTUAL_HOSTS"
_HOME = "/dev/shm"  # each host mounts an empty one of its own
_numbers = itertools.count(1)


def _configure(*commands: str, prefix: tuple[str, ...] = ()) -> None:
    for command in commands:
        subprocess.run([*prefix, *command.split()], check=True)


def enter_network() -> None:
    """Starts this program again in a namespace of its own, which holds the bridge. Download first."""
    if _INSIDE not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", *sys.orig_argv], os.environ | {_INSIDE: "1"})
    _configure(
        "ip link set lo up",
        "ip link add name switch address 02:00:00:00:00:01 type bridge",  # else it changes as hosts leave
        f"ip address add {_SUBNET}.254/24 dev switch",
        "ip link set switch up",
    )


class Host:
    def __init__(self, number: int, init: psutil.Process) -> None:
        self.address = f"{_SUBNET}.{number}"
        self._pid = init.pid
        self._port = f"port{number}"
        self._entry = ("nsenter", f"--target={init.pid}", "--net", "--mount", "--pid", f"--wd={os.getcwd()}")
        self._environment = os.environ | dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), _HOME)
        _configure(
            f"ip link add name {self._port} type veth peer name eth0 netns {init.pid}",
            f"ip link set {self._port} master switch up",
        )
        _configure(
            f"mount -t tmpfs none {_HOME}",
            "ip link set lo up",
            f"ip address add {self.address}/24 dev eth0",
            "ip link set eth0 up",
            prefix=self._entry,
        )

    def start(self, *command: object, **options: object) -> subprocess.Popen:
        return subprocess.Popen([*self._entry, *map(str, command)], env=self._environment, **options)

    def runs(self, argument: str) -> bool:
        """Whether one of its processes has this on its command line."""
        own = os.readlink(f"/proc/{self._pid}/ns/pid")
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(OSError, psutil.Error):  # it has just ended
                if os.readlink(f"/proc/{process.pid}/ns/pid") == own and argument in process.cmdline():
                    return True
        return False

    def limit_sending(self, rate: str) -> None:
        _configure(
            f"tc qdisc replace dev eth0 root tbf rate {rate} burst 256k latency 50ms", prefix=self._entry
        )

    def cut(self) -> None:
        """Its packets vanish from now on, and neither side is told."""
        _configure(f"ip link set {self._port} nomaster")

    def reconnect(self) -> None:
        _configure(f"ip link set {self._port} master switch")


@contextlib.contextmanager
def host() -> Iterator[Host]:
    """Every process on it ends with the block."""
    isolation = ["--net", "--mount-proc", "--pid", "--kill-child"]
    with psutil.Popen(["unshare", *isolation, "sleep", "infinity"]) as parent:
        try:
            while [child.name() for child in parent.children()] != ["sleep"]:
                if parent.poll() is not None:
                    sys.exit("Cannot make a namespace.")
                time.sleep(0.01)
            yield Host(next(_numbers), parent.children()[0])
        finally:
            parent.kill()
