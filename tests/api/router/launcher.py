"""Runs the real `smg` router, unmodified, with every listener on loopback."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.support import Server, wait_until

_UNASSIGNED_PORTS = iter(range(21_000, 28_000))
_claims = []  # held until this process ends


def grpc_url(worker):
    """Such as grpc://127.0.0.1:41234, for a worker that serves gRPC."""
    return re.search(r"ready.* (grpc://\S+)", worker.log())[1]


def free_ports(count):
    """Consecutive ports that stay free until the caller uses them, whatever other tests start meanwhile.

    They lie below those that the kernel hands out, and each is claimed by holding the UDP port of its number.
    """
    ports = []
    while len(ports) < count:
        port = next(_UNASSIGNED_PORTS)
        _claims.append(claim := socket.socket(type=socket.SOCK_DGRAM))
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            ports.append(port)
        except OSError:
            _claims.pop().close()
            ports.clear()
    return ports


@contextlib.contextmanager
def start_router(*flags, workers, api_key=None):
    """`flags` name the workers, as `--worker-urls ...` or `--pd-disaggregation --prefill ... --decode ...`.

    Yields a `Server` once that many `workers` are healthy.
    """
    port, metrics_port = free_ports(2)  # the router cannot pick its own
    command = [
        *(sys.executable, "-m", "smg.launch_router", "--policy", "round_robin", "--disable-retries"),
        *("--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"),
        *("--prometheus-port", metrics_port, "--worker-startup-check-interval", 1),
        *(("--api-key", api_key) if api_key else ()),
        *flags,
    ]
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with (
        tempfile.NamedTemporaryFile(prefix="tokenloom-router-", suffix=".log") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers) as http,
    ):
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "NO_COLOR": "1"},
        )
        router = Server(process, Path(log.name), f"http://127.0.0.1:{port}")

        def is_ready():
            assert process.poll() is None, "the router has ended"
            with contextlib.suppress(httpx.TransportError):
                if http.get("/readiness").is_success:
                    return sum(one["is_healthy"] for one in http.get("/workers").json()["workers"]) == workers

        try:
            try:
                wait_until(is_ready, "the router has its workers")
            except AssertionError as error:
                error.add_note(router.log()[-6000:])
                raise
            yield router
        finally:
            process.kill()  # an orderly stop lingers for five seconds
            process.wait()
