import gc
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import pytest

from tests import support

# Ray forks its daemons from this process, and gRPC's fork handlers abort some of those children.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


def pytest_collection_finish() -> None:
    """Walking all that the test modules import stops every thread for 0.7 seconds, in the midst of a test."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure() -> None:
    gc.unfreeze()  # or Triton reports its modules as leaks at the exit


@pytest.fixture(scope="session")
def model_dir() -> Path:
    return support.download_model()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A random Llama with a tokenizer of bytes. Copy it before changing it."""
    from tests.frontend.control.helpers import save_tiny  # imports torch

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def threads() -> Iterator[ThreadPoolExecutor]:
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture(scope="session")
def start_server() -> Callable[..., AbstractContextManager[support.Server]]:
    return support.start_server


@pytest.fixture(scope="session")
def server() -> Iterator[support.Server]:
    """A server with default settings, for tests that leave it as they found it."""
    with support.start_server() as running:
        yield running
