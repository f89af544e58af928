import pytest

from tests.worker.pages.split.helpers import start_worker


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model


@pytest.fixture(scope="session")
def plain(model):
    with start_worker(model) as worker:
        yield worker


# Fresh for each module: `new_prompt` repeats first tokens in the end, and a cached one is not transferred.
@pytest.fixture(scope="module")
def prefill(model):
    flags = ("--chunked-prefill-size", 48, "--context-length", 12000, "--grpc-port", 0)
    with start_worker(model, "prefill", *flags) as worker:
        yield worker


@pytest.fixture(scope="module")
def decode(model):
    with start_worker(model, "decode", "--grpc-port", 0) as worker:
        yield worker
