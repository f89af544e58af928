import pytest

from tests.frontend.control.helpers import open_engine, save_tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Wide, with little KV, so that loading a page beats computing it even on a busy machine."""
    return save_tiny(tmp_path_factory.mktemp("tiers"), intermediate_size=8192)


@pytest.fixture(scope="session")
def plain(model):
    with open_engine(model, disable_radix_cache=True) as engine:
        yield engine
