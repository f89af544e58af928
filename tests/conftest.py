from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import pytest

from tests import support


@pytest.fixture(scope="session")
def model_dir() -> Path:
    return support.download_model()


@pytest.fixture(scope="session")
def start_server() -> Callable[..., AbstractContextManager[support.Server]]:
    return support.start_server


@pytest.fixture(scope="session")
def server() -> Iterator[support.Server]:
    """A server with default settings, for tests that leave it as they found it."""
    with support.start_server() as running:
        yield running
