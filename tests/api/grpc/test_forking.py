"""gRPC restarts its threads in a forked child, where they abort about one in fifty before it can exec."""

import os
import subprocess
import sys

import grpc
import pytest

from tests.support import PROJECT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")


def threads_in_a_forked_child():
    def report():
        os._exit(len(os.listdir("/proc/self/task")))

    with grpc.insecure_channel("unix:///nonexistent"):
        return subprocess.run(["true"], preexec_fn=report, timeout=60).returncode


def test_the_test_process_can_fork_as_ray_does():
    assert threads_in_a_forked_child() == 1


def test_a_server_can_fork_a_worker():
    code = f"import tokenloom._api.grpc, {__name__} as test; print(test.threads_in_a_forked_child())"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    found = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=PROJECT, timeout=60)
    assert int(found) == 1
