"""A tower is optional: through updates, sleep and restarts, for what was stored without it, and in memory."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.cli.helpers import tokenloom
from tests.cli.test_batch import read_records, write_lines
from tests.cluster.test_restarted_state import kill
from tests.frontend.control.helpers import workers
from tests.frontend.images import towers
from tests.frontend.images.pictures import user
from tests.frontend.images.test_generation import EXACT
from tests.frontend.images.test_towers import ONE, TEXT, edit_processor, load, open_engine
from tests.models.tiny import edit_tensors
from tests.support import wait_until
from tests.worker.pages.tiers.test_tiers import entries, on_disk, wait_until_written
from tokenloom import RequestError, StartupError
from tokenloom._backends.cpu import machine
from tokenloom._checkpoints.revision import Revision
from tokenloom._frontend.images.scaling import ScaledLayout
from tokenloom._models.budget import _WORKING_BYTES
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig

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


def turned(tensors):
    return {name: -x if name.endswith(PROJECTION) else x for name, x in tensors.items()}


def test_new_weights_need_no_processor(whole, tmp_path):
    first, trained = copy_of(whole, tmp_path / "first"), copy_of(whole, tmp_path / "trained", turned)
    (trained / "preprocessor_config.json").unlink()
    others = workers()
    with open_engine(first) as engine:
        before = answer(engine)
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


def test_images_are_refused_while_the_weights_lack_the_tower(whole, tmp_path):
    def assert_only_text_is_served():
        with pytest.raises(RequestError, match=f"take no images.*{PROJECTION}") as refusal:
            answer(engine)
        assert refusal.value.status == 400 and answer(engine, [TEXT]) == text
        assert not engine.get_model_info()["has_image_understanding"]

    lacking = copy_of(whole, tmp_path / "text", without_projection)
    others, long = workers(), {"max_new_tokens": 900, "n": 32, "ignore_eos": True}
    with open_engine(whole) as engine, ThreadPoolExecutor(1) as thread:
        seen, text, worker = answer(engine), answer(engine, [TEXT]), workers() - others
        running = thread.submit(engine.chat, [user(*ONE)], **long)
        wait_until(lambda: engine.get_loads()[0]["num_running_reqs"], "the request runs")
        engine.update_weights_from_disk(lacking)
        with pytest.raises(RequestError, match="take no images"):
            running.result()
        assert_only_text_is_served()
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert_only_text_is_served()
        assert workers() - others == worker
        kill(worker)
        assert_only_text_is_served()
        engine.update_weights_from_disk(whole)
        assert answer(engine) == seen and engine.get_model_info()["has_image_understanding"]

        [name] = (name for name in Revision(whole) if name.endswith(PROJECTION))
        with pytest.raises(RequestError, match=f"do not fit.*{PROJECTION}"):
            engine.update_weights_from_tensor([(name, np.zeros((1, 1), np.float32))])
        assert answer(engine) == seen


def test_kv_that_was_stored_without_the_tower_is_found_but_not_that_of_another_tower(whole, tmp_path):
    def cached(*parts):
        [reply] = engine.chat([user(*parts)], **EXACT)
        wait_until_written(engine)
        return reply.cached_tokens, reply.logprobs

    folder = tmp_path / "kv"
    with on_disk(whole, folder, image_max_tokens=0, max_total_tokens=1024) as engine:
        _, expected = cached(TEXT * 3)
    stored = set(entries(folder))
    with on_disk(whole, folder, max_total_tokens=1024) as engine:
        count, logprobs = cached(TEXT * 3)
        assert count >= 32 and logprobs == expected and set(entries(folder)) == stored
        cached(*ONE)
        assert set(entries(folder)) > stored
        engine.update_weights_from_disk(copy_of(whole, tmp_path / "trained", turned))
        assert cached(*ONE)[0] == 0
        engine.flush_cache()
        assert not stored & set(entries(folder))


def test_a_batch_that_was_begun_without_the_tower_is_continued(whole, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    write_lines(source, [{"prompt": TEXT, "max_tokens": 2, "seed": seed} for seed in range(2)])
    words = "batch", whole, source, "-o", output, "--threads", 1
    assert tokenloom(*words, "--image-max-tokens", 0).returncode == 0
    ids = [record["id"] for record in read_records(output)]
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    result = tokenloom(*words)
    assert result.returncode == 0 and "1 of 2 lines are already answered" in result.stderr
    assert [record["id"] for record in read_records(output)] == ids


def test_a_crash_dump_from_before_towers_is_replayed(whole, tmp_path):
    others = workers()
    with open_engine(whole, image_max_tokens=0, crash_dump_folder=tmp_path) as engine:
        answer(engine, [TEXT])
        kill(workers() - others)
        answer(engine, [TEXT])
    first, *requests = min(tmp_path.glob("crash-*")).read_text().splitlines()
    header = json.loads(first)
    del header["config"]["image_max_tokens"], header["config"]["mmproj"]
    write_lines(tmp_path / "dump", [header, *requests])
    result = tokenloom("replay", tmp_path / "dump", "--threads", 1)
    assert requests and result.returncode == 0, result.stdout + result.stderr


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


def test_a_tower_that_does_not_fit_is_left_out_unless_a_flag_asks_for_it(tmp_path, monkeypatch, caplog):
    whole = towers.save(tmp_path, "qwen3_vl")  # Gemma 3 takes no --image-max-tokens

    def loaded(**settings):
        config = EngineConfig(model_path=str(whole), threads=1, max_total_tokens=64, **settings)
        return load_model(
            config, lambda done, total: None, revision := Revision(whole)
        ), revision.stored_names[0]

    text, identity = loaded(image_max_tokens=0)
    assert loaded()[1] != identity
    enough = text.weight_bytes + text.page_count * text.page_bytes + _WORKING_BYTES
    monkeypatch.setattr(machine, "available_bytes", lambda: enough)
    model, same = loaded()
    assert (model.vision, model.weight_bytes, same) == (None, text.weight_bytes, identity)
    assert "does not fit. Not enough memory" in model.image_refusal and model.image_refusal in caplog.text
    with pytest.raises(StartupError, match=r"Not enough memory.*--image-max-tokens 0"):
        loaded(image_max_tokens=4096)
    enough -= 1
    with pytest.raises(StartupError, match="Not enough memory"):
        loaded()
