"""Downloads, from a small hub on loopback."""

import json
from pathlib import Path

import pytest

from tests.hub.stand_in import COMMITS, serve_hub

SHARDS = {"a.safetensors": b"first", "b.safetensors": b"second"}
INDEX = json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()
CONFIG = b'{"model_type": "llama"}'
FILES = {"config.json": CONFIG, "tokenizer.json": b"[]", "model.safetensors.index.json": INDEX, **SHARDS}


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path, FILES) as server:
        yield server


def test_files_are_fetched_by_name_once_and_a_missing_shard_again(hub):
    folder = Path(hub.resolve("owner/model"))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES

    hub.requests.clear()
    assert hub.resolve("owner/model") == str(folder)
    assert hub.requests == []

    (folder / "b.safetensors").unlink()
    assert "the hub cannot be reached" in hub.resolve("owner/model", HF_HUB_OFFLINE="1")
    assert hub.resolve("owner/model") == str(folder)
    assert (folder / "b.safetensors").read_bytes() == b"second"


def test_a_mirror_that_answers_a_plain_404_works_and_so_does_its_cache_offline(hub):
    hub.explains_errors = False
    folder = Path(hub.resolve("owner/model"))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES
    assert hub.resolve("owner/model", HF_HUB_OFFLINE="1") == str(folder)
    assert "the hub has no config.json" in hub.resolve("owner/other")


def test_a_sentence_model_brings_its_modules_and_a_mirror_is_asked_only_once(hub, monkeypatch):
    hub.explains_errors = False
    modules = [{"path": "", "type": "a.Transformer"}, {"path": "2_Dense", "type": "a.Dense"}]
    monkeypatch.delitem(FILES, "tokenizer.json")
    monkeypatch.setitem(FILES, "modules.json", json.dumps(modules).encode())
    for name in "vocab.txt", "sentence_bert_config.json", "2_Dense/config.json", "2_Dense/model.safetensors":
        monkeypatch.setitem(FILES, name, name.encode())
    folder = Path(hub.resolve("owner/model"))
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES
    hub.requests.clear()
    assert hub.resolve("owner/model") == str(folder)
    assert hub.requests == []

    (folder / "modules.json").unlink()  # as in a cache that transformers filled
    hub.resolve("owner/model")
    assert (folder / "modules.json").exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "'T5Model' of model_type 't5' is not supported"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_before_its_weights_come(hub, monkeypatch, config, cause):
    monkeypatch.setitem(FILES, "config.json", json.dumps(config).encode())
    assert cause in hub.resolve("owner/model")
    assert {path.rpartition("/")[2] for path in hub.requests} & FILES.keys() == {"config.json"}


def test_an_old_gptq_repository_is_checked_by_its_own_config_and_brings_its_own_file(hub, monkeypatch):
    monkeypatch.delitem(FILES, "model.safetensors.index.json")
    monkeypatch.setitem(FILES, "gptq_model-4bit-128g.safetensors", b"codes")
    monkeypatch.setitem(FILES, "quantize_config.json", b'{"bits": 3, "group_size": 128}')
    assert "3-bit weights" in hub.resolve("owner/model", "old")
    assert not [path for path in hub.requests if path.endswith(".safetensors")]

    monkeypatch.setitem(FILES, "quantize_config.json", b'{"bits": 4, "group_size": 128}')
    folder = Path(hub.resolve("owner/model"))
    assert (folder / "gptq_model-4bit-128g.safetensors").read_bytes() == b"codes"
    hub.requests.clear()
    assert hub.resolve("owner/model") == str(folder)
    assert hub.requests == []


def test_a_revision_picks_its_commit(hub):
    assert Path(hub.resolve("owner/model", "old")).name == COMMITS["old"]
    assert "at revision 'new': the hub has no such revision" in hub.resolve("owner/model", "new")


def test_an_unknown_model_is_named(hub):
    assert "'owner/other': it is not a folder, and the hub has no such repository" in hub.resolve(
        "owner/other"
    )


def test_a_cache_that_lacks_the_templates_gets_them_from_its_own_commit(hub, monkeypatch):
    templates = [
        "chat_template.jinja",
        *(f"additional_chat_templates/{n}.jinja" for n in ("rag", "tool_use")),
    ]
    for name in templates:
        monkeypatch.setitem(FILES, name, name.encode())
    hub.lists_files = True
    folder = Path(hub.resolve("owner/model"))
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES

    hub.push(dict.fromkeys(FILES, b"newer"))
    for lacking in templates[:1], templates[1:]:
        for name in lacking:
            (folder / name).unlink()
        assert hub.resolve("owner/model", HF_HUB_OFFLINE="1") == str(folder)
        assert hub.resolve("owner/model") == str(folder)
        assert {name: (folder / name).read_bytes() for name in FILES} == FILES


def test_the_tool_template_comes_from_a_hub_that_cannot_list(hub, monkeypatch):
    monkeypatch.setitem(FILES, "additional_chat_templates/tool_use.jinja", b"tools")
    assert Path(hub.resolve("owner/model"), "additional_chat_templates/tool_use.jinja").read_text() == "tools"


def test_a_push_during_a_download_changes_none_of_its_files(hub):
    hub.after_download = lambda: hub.push(dict.fromkeys(FILES, b"newer"))
    folder = Path(hub.resolve("owner/model"))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES
