import contextlib

import httpx
import pytest

from tests.frontend.pooling.samples import CROSS_ENCODER, MINILM, SST2
from tests.support import download_model, start_server


@contextlib.contextmanager
def _client_of(name):
    with (
        start_server("--served-model-name", name, "--threads", 1, model=download_model(name)) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def minilm():
    with _client_of(MINILM) as client:
        yield client


@pytest.fixture(scope="module")
def cross_encoder():
    with _client_of(CROSS_ENCODER) as client:
        yield client


@pytest.fixture(scope="module")
def sst2():
    with _client_of(SST2) as client:
        yield client
