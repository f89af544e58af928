from types import SimpleNamespace

import pytest

from tests.frontend.images.pictures import save_tiny
from tokenloom import Engine


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    model, processor = save_tiny(folder)
    return SimpleNamespace(folder=folder, model=model, processor=processor)


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny.folder, threads=1, max_total_tokens=8192) as engine:
        yield engine
