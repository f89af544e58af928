import pytest

from tests.api.grpc.clients import ADMIN_KEY, COUNT, KEY, connect
from tests.support import start_server


@pytest.fixture(scope="package")
def worker():
    keys = ("--api-key", KEY, "--admin-api-key", ADMIN_KEY)
    with start_server("--grpc-port", 0, "--threads", 1, "--reasoning-parser", "qwen3", *keys) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="package")
def rpc(worker):
    with connect(worker) as clients:
        yield clients


@pytest.fixture(scope="package")
def admin(worker):
    with connect(worker, ADMIN_KEY) as clients:
        yield clients


@pytest.fixture(scope="package")
def prompt(rpc):
    return rpc.post("/tokenize", prompt=COUNT)["tokens"]
