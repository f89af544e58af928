"""What release 813c91a computed, stored and offered, checked through its public interfaces alone.

The files in `recorded` were made by that release and are never regenerated: a failure is the product's.
"""

import pytest

from tests.release import checkpoints


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The weight cache's folder, which starts empty."""
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TOKENLOOM_CACHE_GIB", raising=False)
    return tmp_path / "cache" / "weights"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("release") / "llama", "llama")


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    return checkpoints.save_adapter(tmp_path_factory.mktemp("release") / "adapter")
