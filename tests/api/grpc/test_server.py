import subprocess
import sys

import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.api.grpc.clients import COUNT, KEY, connect, failure
from tests.api.router.launcher import free_ports, grpc_url
from tests.support import TOKENLOOM, start_server


@pytest.mark.parametrize("key", [None, "wrong"])
def test_only_health_needs_no_key(worker, key):
    with connect(worker, key) as stranger:
        for method in (stranger.scheduler.Generate, stranger.runtime.ChatComplete, stranger.runtime.Tokenize):
            assert failure(method)[0] == "UNAUTHENTICATED"
        assert stranger.scheduler.HealthCheck().healthy and stranger.runtime.HealthCheck().healthy
        check = HealthStub(stranger.channel).Check
        for name in ("", "sglang.grpc.scheduler.SglangScheduler", "sglang.runtime.v1.SglangService"):
            assert check(HealthCheckRequest(service=name)).status == HealthCheckResponse.SERVING
        assert failure(lambda: check(HealthCheckRequest(service="other")))[0] == "NOT_FOUND"


@pytest.mark.parametrize(
    "name",
    [
        "runtime.UpdateWeightsFromDisk",
        "runtime.StartProfile",
        "runtime.StopProfile",
        "scheduler.StartProfile",
        "scheduler.StopProfile",
        "scheduler.LoadLoRAAdapter",
        "scheduler.UnloadLoRAAdapter",
    ],
)
def test_calls_that_reach_files_or_weights_need_the_admin_key(rpc, name):
    service, method = name.split(".")
    code, details = failure(getattr(getattr(rpc, service), method))
    assert code == "UNAUTHENTICATED" and "admin" in details


def test_malformed_and_oversized_messages_are_refused(rpc):
    call = rpc.channel.unary_unary("/sglang.runtime.v1.SglangService/Tokenize")
    metadata = [("authorization", f"Bearer {KEY}")]
    assert failure(lambda: call(b"\x0a\x01\xff", metadata=metadata))[0] == "INVALID_ARGUMENT"
    assert failure(rpc.runtime.Tokenize, text="a" * (33 << 20))[0] == "RESOURCE_EXHAUSTED"


def test_it_listens_on_loopback_and_shares_its_port_with_no_other_server(worker, model_dir):
    listeners = [
        c.laddr for c in psutil.Process(worker.process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert len(listeners) == 2 and {ip.removeprefix("::ffff:") for ip, _ in listeners} == {"127.0.0.1"}
    port = grpc_url(worker).rpartition(":")[2]
    command = [*TOKENLOOM, "serve", model_dir, "--port", "0", "--grpc-port", port, "--threads", "1"]
    second = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert second.returncode == 1 and f"port {port}: it is already in use" in second.stderr.splitlines()[-1]
    assert "Traceback" not in second.stderr


def test_a_missing_extra_is_named(model_dir):
    program = "import sys; sys.modules['grpc'] = None; from tokenloom._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "serve", model_dir, "--port", "0", "--grpc-port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "tokenloom[grpc]" in line


def test_grpc_alone_drains_on_sigterm_and_ends_its_watches():
    (port,) = free_ports(1)
    flags = ("--grpc-mode", "--grpc-port", port, "--enable-metrics", "--threads", 1)
    with start_server(*flags) as server, connect(server, None) as rpc:
        assert grpc_url(server) == f"grpc://127.0.0.1:{port}"
        statuses = [rpc.http.get(path).status_code for path in ("/health", "/metrics", "/v1/models")]
        assert statuses == [200, 200, 404]
        watch, states = HealthStub(rpc.channel).Watch(HealthCheckRequest()), rpc.runtime.WatchEngineState()
        assert next(watch).status == HealthCheckResponse.SERVING and next(states).healthy
        sampling = {"max_new_tokens": 60, "ignore_eos": True, "seed": 1}
        stream = rpc.runtime.Generate(input_ids=[1, 2], sampling_params=sampling, stream=True)
        next(stream)
        server.process.terminate()
        assert [reply.status for reply in watch] == [HealthCheckResponse.NOT_SERVING]
        assert [state.healthy for state in states] == [False]
        assert failure(rpc.runtime.TextGenerate, text=COUNT)[0] == "UNAVAILABLE"
        *_, last = stream
        assert last.finished and len(last.output_ids) == 60
        assert server.process.wait(15) == 0
        assert "Traceback" not in server.log()


def test_grpc_mode_takes_the_main_port_and_health_takes_the_next():
    port, _ = free_ports(2)
    with start_server("--smg-grpc-mode", "--port", port, "--threads", 1) as server, connect(server) as rpc:
        assert (grpc_url(server), server.url) == (f"grpc://127.0.0.1:{port}", f"http://127.0.0.1:{port + 1}")
        assert rpc.scheduler.HealthCheck().healthy and rpc.http.get("/health").is_success
