"""A server takes images, or does not, as it did at its start: through updates, sleep and restarts."""

import shutil

import pytest

from tests.cluster.test_restarted_state import kill
from tests.frontend.control.helpers import workers
from tests.frontend.images import towers
from tests.frontend.images.pictures import user
from tests.frontend.images.test_generation import EXACT
from tests.frontend.images.test_towers import ONE, TEXT, edit_processor, load, open_engine
from tests.models.tiny import edit_tensors
from tokenloom import RequestError, StartupError
from tokenloom._frontend.images.scaling import ScaledLayout

PROJECTION = "mm_input_projection_weight"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return towers.save(tmp_path_factory.mktemp("whole"), "gemma3")


def copy_of(whole, folder, edit=dict):
    edit_tensors(shutil.copytree(whole, folder) / "model.safetensors", edit)
    return folder


def answer(engine, parts=ONE):
    return engine.chat([user(*parts)], **EXACT)[0].logprobs


def without_projection(tensors):
    return {name: x for name, x in tensors.items() if not name.endswith(PROJECTION)}


def test_new_weights_need_the_tower_but_no_processor(whole, tmp_path):
    def turned(tensors):
        return {name: -x if name.endswith(PROJECTION) else x for name, x in tensors.items()}

    first, trained = copy_of(whole, tmp_path / "first"), copy_of(whole, tmp_path / "trained", turned)
    (trained / "preprocessor_config.json").unlink()
    others = workers()
    with open_engine(first) as engine:
        before = answer(engine)
        with pytest.raises(RequestError, match=f"no vision tower.*--image-max-tokens 0.*{PROJECTION}"):
            engine.update_weights_from_disk(copy_of(whole, tmp_path / "text", without_projection))
        engine.update_weights_from_disk(trained)
        assert (after := answer(engine)) != before
        shutil.rmtree(first)
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert answer(engine) == after
        kill(workers() - others)
        assert answer(engine) == after
        engine.update_weights_from_disk(whole)
        assert answer(engine) == before


def test_a_server_without_a_tower_takes_weights_that_have_one(whole, tmp_path):
    others = workers()
    with open_engine(copy_of(whole, tmp_path / "text", without_projection)) as engine:
        before = answer(engine, [TEXT])
        engine.update_weights_from_disk(whole)
        kill(workers() - others)
        assert answer(engine, [TEXT]) == before


def test_stored_kv_is_not_shared_between_processors(whole, tmp_path):
    edit_processor(other := copy_of(whole, tmp_path / "other"), image_mean=[0.5, 0.5, 0.5])
    ours, theirs = (ScaledLayout((9, 9), load(each).image_tiling, False) for each in (whole, other))
    assert ours.digest(b"pixels") != theirs.digest(b"pixels")


def test_a_lack_of_memory_names_the_flag_that_leaves_the_tower_out(whole):
    with pytest.raises(StartupError, match=r"Not enough memory.*--image-max-tokens 0"):
        open_engine(whole, max_total_tokens=10**12)
