"""These checks need a GPU or TRITON_INTERPRET=1, so benchmarks/gpu.py gives them their own process."""

import functools
import math

import pytest

from tests.backends.cuda import graphs
from tokenloom._backends.registry import open_backend
from tokenloom._protocol.config import EngineConfig

PAGE_COUNT = 64


def _load(describe, **settings):
    backend = open_backend(EngineConfig(model_path="", threads=1, **settings), describe())
    return backend.load(PAGE_COUNT, lambda done, total: None)


@pytest.fixture(scope="session", autouse=True)
def dirty_memory():
    """New tensors hold the worst that a GPU's reused memory could. The host's are mostly zeros."""
    from tokenloom._backends.cuda.device import Device  # not while the other tests are collected

    def filled(allocate, value):
        return lambda device, *shape: allocate(device, *shape).fill_(value)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"floats": math.nan, "bfloats": math.nan, "integers": 2**31 - 1}.items():
            patch.setattr(Device, name, filled(getattr(Device, name), value))
        yield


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


@pytest.fixture(scope="module")
def scalar(on_scalar):
    return on_scalar(graphs.decoder)


@pytest.fixture(scope="module")
def runner(on_cuda):
    return on_cuda(graphs.decoder)
