"""The weights' identity follows their content and nothing else, and is hashed once."""

import hashlib
import json
import os
import shutil
import threading

import pytest

from tests.frontend.receipts import gguf_model
from tests.release import checkpoints
from tokenloom._checkpoints import content
from tokenloom._checkpoints.checkpoint import Stretch
from tokenloom._checkpoints.folder import file_stamp
from tokenloom._checkpoints.revision import Revision
from tokenloom._checkpoints.tensor import Tensor


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TOKENLOOM_CACHE_GIB", raising=False)
    return checkpoints.save(tmp_path / "model", "llama")


def test_a_copy_has_the_same_and_any_change_another(folder, tmp_path):
    identity, copy = Revision(folder).identity(), shutil.copytree(folder, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
    assert Revision(copy).identity() == identity

    weights, before = copy / "model.safetensors", (copy / "model.safetensors").stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 7.0}))
    assert len({identity, Revision(copy).identity(), Revision(folder).identity()}) == 3


def test_a_later_start_reads_no_tensor_and_a_bad_cache_costs_only_time(folder, tmp_path, monkeypatch):
    identity = Revision(folder).identity()
    with monkeypatch.context() as patch:
        patch.delattr(content, "digests_of")
        assert Revision(folder).identity() == identity
    [entry] = (tmp_path / "cache" / "digests").iterdir()
    entry.write_bytes(entry.read_bytes().replace(identity.encode(), b"0" * 64))
    assert Revision(folder).identity() == identity
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(folder / "config.json"))
    assert Revision(folder).identity() == identity


def test_hashing_beside_the_loading_is_not_done_again_without_a_cache(folder, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE_GIB", "0")
    identity, digests_of, hashers = Revision(folder).identity(), content.digests_of, []

    def noted(stretches):
        hashers.extend([threading.current_thread()] if stretches else [])
        return digests_of(stretches)

    monkeypatch.setattr(content, "digests_of", noted)
    revision = Revision(folder)
    revision.begin_hashing()
    revision.begin_hashing()
    assert revision.identity() == identity
    assert len(hashers) == 1 and hashers != [threading.current_thread()]


def test_an_mmproj_file_counts_only_while_it_is_served(tmp_path):
    model = gguf_model.save(tmp_path / "model.gguf")

    def identity(tower_bytes, is_served=True):
        (tower := tmp_path / f"mmproj-{len(list(tmp_path.iterdir()))}").write_bytes(tower_bytes)
        revision = Revision(model)
        revision.add_tensors({"tower": Tensor(tower, 0, 4, (1,), "f32", file_stamp(tower))})
        with revision.optional_part():
            revision.tensor("tower", 1)
        if not is_served:
            revision.drop_optional_part()
        return revision.identity()

    assert identity(b"abcd") == identity(b"abcd") != identity(b"abce")
    assert identity(b"abcd") != identity(b"abcd", is_served=False) == Revision(model).identity()


@pytest.mark.parametrize("size", [0, 1, 999, 1000, 2500])
def test_a_digest_is_that_of_its_pieces(tmp_path, monkeypatch, size):
    monkeypatch.setattr(content, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(content, "_READ_BYTES", 300)
    (tmp_path / "file").write_bytes(whole := os.urandom(3000))
    data = whole[7 : 7 + size]
    pieces = b"".join(hashlib.sha256(data[at : at + 1000]).digest() for at in range(0, size, 1000))
    found = content.digests_of({"a": Stretch(tmp_path / "file", 7, size, "")})["a"]
    assert found == content.digest_of_bytes(memoryview(data)) == hashlib.sha256(pieces).hexdigest()
