"""These checks need a GPU or TRITON_INTERPRET=1, so benchmarks/cuda.py gives them their own process."""

import functools

import pytest

from tokenloom._backends.registry import open_backend
from tokenloom._protocol.config import EngineConfig

PAGE_COUNT = 64


def _load(describe, **settings):
    backend = open_backend(EngineConfig(model_path="", threads=1, **settings))
    describe(backend)
    return backend.load(PAGE_COUNT, lambda done, total: None)


@pytest.fixture(scope="session")
def on_cuda():
    return functools.partial(_load, device="cuda")


@pytest.fixture(scope="session")
def on_scalar():
    def load(describe):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TOKENLOOM_ISA", "scalar")
            return _load(describe)

    return load
