import pytest

from tests.cluster.helpers import VARIED, as_prompt, bits, open_engine, serving, streamed, wait_for_replicas
from tests.support import PROJECT


@pytest.fixture(scope="package", autouse=True)
def importable_hooks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(PROJECT), prepend=":")
        yield


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model


@pytest.fixture(scope="module")
def single(model):
    with open_engine(model) as engine:
        yield engine


@pytest.fixture(scope="module")
def shared_pair(model):
    with open_engine(model, dp_size=2) as engine:
        yield engine


@pytest.fixture
def pair(shared_pair):
    """Two replicas that both serve."""
    wait_for_replicas(shared_pair, 2)
    return shared_pair


@pytest.fixture(scope="module")
def undisturbed(single):
    """The replies to `VARIED`, each run alone on one worker."""
    return [reply for case in VARIED for reply in bits(single.generate([as_prompt(case)]))]


@pytest.fixture(scope="package")
def undisturbed_streams(model):
    with serving(model) as (_, http):
        return [streamed(http, case)[0] for case in VARIED]


@pytest.fixture
def loading(tmp_path, monkeypatch):
    """A folder in which the file `hold` or `refuse` does that to each worker that starts."""
    (folder := tmp_path / "loading").mkdir()
    monkeypatch.setenv("LOAD_CONTROLS", str(folder))
    return folder
