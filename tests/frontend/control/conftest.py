from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.frontend.control.helpers import (
    assert_no_page_is_held,
    open_engine,
    perturbed,
    save_trained,
    tensors_of,
)
from tokenloom._protocol.control import LIVE_SETTINGS


@pytest.fixture(scope="session")
def old(tiny_model):
    return tiny_model


@pytest.fixture(scope="session")
def trained(old):
    return perturbed(tensors_of(old))


@pytest.fixture(scope="session")
def new(old, tmp_path_factory):
    return save_trained(old, tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="module")
def on_old(old):
    """An engine that is never updated, to compare with."""
    with open_engine(old) as engine:
        yield engine


@pytest.fixture(scope="module")
def on_new(new):
    with open_engine(new) as engine:
        yield engine


@pytest.fixture(scope="module")
def shared_engine(old):
    with open_engine(old) as engine:
        yield engine


@pytest.fixture
def threads():
    """Not waited for: a call may be held by a pause, which `engine` ends only afterwards."""
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def engine(shared_engine, old):
    """Awake, idle and on the old weights, as version "old"."""
    shared_engine.update_weights_from_disk(old, weight_version="old")
    settings = shared_engine.get_internal_state()[0]
    yield shared_engine
    shared_engine.abort(abort_all=True)
    shared_engine.resume_memory_occupation()
    shared_engine.continue_generation()
    shared_engine.set_internal_state(**{name: settings[name] for name in LIVE_SETTINGS})
    assert_no_page_is_held(shared_engine)
