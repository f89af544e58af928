"""`owner/name:Q4_K_M`, from a small hub on loopback."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints.gguf.files import write
from tests.hub.stand_in import COMMITS, serve_hub
from tokenloom._hub import resolve_copy

METADATA = {"general.architecture": "llama", "llama.block_count": 1}
METADATA |= {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2"}
TENSORS = dict.fromkeys(("token_embd.weight", "output.weight"), np.ones((4, 32), np.float32))
SPLIT = [f"Q8_0/Model-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    write(tmp_path / "Q8_0/Model-Q8_0.gguf", METADATA, TENSORS, split_max_tensors=1)
    whole = write(tmp_path / "whole.gguf", METADATA, TENSORS).read_bytes()
    names = [
        "mmproj-F16.gguf",
        "Model-UD-Q4_K_M.gguf",
        "Model-Q4_K_M.gguf",
        "Model-BF16.gguf",
        "model-q4_0.gguf",
    ]
    return dict.fromkeys(names, whole) | {name: (tmp_path / name).read_bytes() for name in SPLIT}


@pytest.fixture
def hub(tmp_path, files):
    with serve_hub(tmp_path / "home", files) as server:
        server.lists_files = True
        yield server


def test_only_the_named_file_comes_and_only_once(hub):
    path = Path(hub.resolve("owner/model:q4_k_m"))
    assert (path.parent.name, hub.downloads) == (COMMITS["main"], [path.name])
    assert path.name == "Model-Q4_K_M.gguf"
    hub.requests.clear()
    assert hub.resolve("owner/model:Q4_K_M") == str(path)
    assert hub.requests == []
    assert "ends in F16; it has Model-BF16, Model-Q4_K_M, Model-Q8_0," in hub.resolve("owner/model:F16")


def test_a_cached_file_of_a_like_name_is_not_taken_for_the_named_one(hub):
    assert Path(hub.resolve("owner/model:UD-Q4_K_M")).name == "Model-UD-Q4_K_M.gguf"
    assert Path(hub.resolve("owner/model:Q4_K_M")).name == "Model-Q4_K_M.gguf"


def test_a_model_that_sees_brings_its_projector(hub, files, tmp_path):
    words = {
        "tokenizer.ggml.tokens": ["<image>", "<fake_token_around_image>"],
        "tokenizer.ggml.token_type": [3, 3],
    }
    files["Seer-Q2_K.gguf"] = write(tmp_path / "seer.gguf", METADATA | words, TENSORS).read_bytes()
    files["mmproj-Seer-f16.gguf"] = b"tower"
    hub.resolve("owner/model:Q2_K")
    assert hub.downloads == ["mmproj-Seer-f16.gguf", "Seer-Q2_K.gguf"]


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_model_that_may_have_a_tower_brings_the_projector_that_is_named_after_none(
    hub, files, tmp_path, lists_files
):
    metadata = {key.replace("llama.", "qwen3vl."): value for key, value in METADATA.items()}
    metadata["general.architecture"] = "qwen3vl"
    files["Seer-Q2_K.gguf"] = write(tmp_path / "seer.gguf", metadata, TENSORS).read_bytes()
    hub.lists_files = lists_files
    hub.resolve("owner/model:Seer-Q2_K.gguf")
    assert hub.downloads == ["mmproj-F16.gguf", "Seer-Q2_K.gguf"]


def test_a_split_set_comes_whole_from_one_commit(hub, files):
    hub.after_download = lambda: hub.push({})
    path = Path(hub.resolve("owner/model:Q8_0"))
    assert hub.downloads == SPLIT
    (path.parents[1] / SPLIT[1]).unlink()
    assert hub.resolve("owner/model:Q8_0") == str(path)
    assert (path.parents[1] / SPLIT[1]).read_bytes() == files[SPLIT[1]]


def test_a_mirror_that_cannot_list_is_asked_for_the_usual_names_or_the_given_one(hub):
    hub.lists_files = hub.explains_errors = False
    assert Path(hub.resolve("owner/model:Q4_0")).name == "model-q4_0.gguf"
    assert "name the file, as in owner/model:FILE.gguf" in hub.resolve("owner/model:Q8_0")
    assert hub.resolve(f"owner/model:{SPLIT[0]}", "old").endswith(f"{COMMITS['old']}/{SPLIT[0]}")


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' of owner/model/new-Q2_K.gguf"),
        ({"tokenizer.ggml.pre": "superbpe"}, {}, "pre-tokenizer 'superbpe'"),
        ({}, {"output.weight": np.ones(4, np.int16)}, "of type I16"),
    ],
)
def test_what_cannot_be_served_is_refused_before_the_download(hub, files, tmp_path, metadata, tensors, cause):
    files["new-Q2_K.gguf"] = write(tmp_path / "new.gguf", METADATA | metadata, TENSORS | tensors).read_bytes()
    assert cause in hub.resolve("owner/model:Q2_K")
    assert hub.downloads == []


def test_another_machine_finds_the_same_file_in_its_own_cache(hub, tmp_path, monkeypatch):
    theirs = hub.resolve("owner/model:Q4_0")
    shutil.move(tmp_path / "home/hub", tmp_path / "ours")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "ours"))
    assert str(resolve_copy(theirs)) == theirs.replace("/home/hub/", "/ours/")


def test_a_type_is_found_inside_a_name_and_never_in_a_drafters(hub, files):
    files["Model-Q5_K_M-imat.gguf"] = files["eagle3-Q5_K_M.gguf"] = files["Model-BF16.gguf"]
    assert Path(hub.resolve("owner/model:Q5_K_M")).name == "Model-Q5_K_M-imat.gguf"


def test_a_download_from_a_later_commit_does_not_hide_an_earlier_one(hub, files):
    first = hub.resolve("owner/model:Q4_K_M")
    hub.push(files)
    assert Path(hub.resolve("owner/model:BF16")).parent != Path(first).parent
    hub.requests.clear()
    assert (hub.resolve("owner/model:Q4_K_M"), hub.requests) == (first, [])
