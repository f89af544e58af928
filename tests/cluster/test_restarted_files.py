"""A restart depends on the content that was being served, and on nothing else about the files."""

import os
import shutil

import numpy as np
import pytest

from tests.cluster.helpers import braked, open_engine
from tests.release import checkpoints
from tests.release.replies import LONG, SHORT
from tests.support import worker_processes
from tokenloom import RequestError

REPLY = {"max_new_tokens": 40, "ignore_eos": True, "seed": 1}


@pytest.fixture
def folder(tmp_path):
    return checkpoints.save(tmp_path / "first", "llama")


@pytest.fixture
def kill_worker():
    others = {worker.pid for worker in worker_processes()}
    return lambda: worker_processes(others=others)[0].kill()


def test_a_stream_outlives_a_chmod_and_a_link_but_not_other_bytes(folder, kill_worker, tmp_path):
    weights = folder / "model.safetensors"
    with open_engine(folder) as engine:
        [expected] = engine.generate(SHORT, **REPLY)
        pieces = engine.stream(SHORT, **REPLY, **braked(tmp_path / "brake"))
        first = next(pieces)
        weights.chmod(0o600)
        os.link(weights, tmp_path / "link")
        kill_worker()
        (tmp_path / "brake").unlink()
        whole = [first, *pieces]
        assert [token for piece in whole for token in piece.token_ids] == expected.token_ids
        assert {piece.system_fingerprint for piece in whole} == {expected.system_fingerprint}

        weights.chmod(0o644)
        engine.update_weights_from_tensor({"model.norm.weight": np.ones(checkpoints.HIDDEN, np.float32)})
        weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
        kill_worker()
        with pytest.raises(RequestError, match="files have changed"):
            engine.generate(SHORT)


def test_a_cache_folder_that_fails_costs_only_hits(folder, kill_worker, tmp_path):
    pages = tmp_path / "pages"
    with open_engine(folder, enable_hierarchical_cache=True, hicache_storage_dir=pages) as engine:
        [expected] = engine.generate(LONG, **REPLY)
        engine.flush_cache()
        shutil.rmtree(pages)
        pages.touch()  # unlike a mode, this also stops root
        kill_worker()
        assert engine.generate(LONG, **REPLY)[0].token_ids == expected.token_ids


def test_grammars_outlive_the_folder_that_had_the_tokenizer(folder, kill_worker, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with open_engine(folder) as engine:
        [expected] = engine.generate(SHORT, regex="[a-f]{9}", seed=1)
        engine.update_weights_from_disk(bare)
        shutil.rmtree(folder)
        kill_worker()
        assert engine.generate(SHORT, regex="[a-f]{9}", seed=1)[0].text == expected.text
