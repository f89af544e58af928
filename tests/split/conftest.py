from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.control.helpers import save_tiny
from tests.split.helpers import start_worker


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("split"))


@pytest.fixture(scope="session")
def plain(model):
    with start_worker(model) as worker:
        yield worker


@pytest.fixture(scope="session")
def prefill(model):
    flags = ("--chunked-prefill-size", 48, "--context-length", 12000, "--grpc-port", 0)
    with start_worker(model, "prefill", *flags) as worker:
        yield worker


@pytest.fixture(scope="session")
def decode(model):
    with start_worker(model, "decode", "--grpc-port", 0) as worker:
        yield worker


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool
