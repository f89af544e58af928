"""Downloads, from a small hub on loopback that cannot list its files."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

SHARDS = {"a.safetensors": b"first", "b.safetensors": b"second"}
INDEX = json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()
CONFIG = b'{"model_type": "llama"}'
FILES = {"config.json": CONFIG, "tokenizer.json": b"[]", "model.safetensors.index.json": INDEX, **SHARDS}
COMMITS = {"main": "1" * 40, "old": "2" * 40}
RESOLVE = """
import sys, tokenloom
from tokenloom._serving.launch import resolve_config
try:
    print(resolve_config(dict(zip(["model_path", "revision"], sys.argv[1:]))).model_path)
except tokenloom.StartupError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = COMMITS.get(revision, revision)
        checks = {
            "RepoNotFound": repository == "/owner/model",
            "RevisionNotFound": commit in COMMITS.values(),
            "EntryNotFound": name in FILES,
        }
        error = next((code for code, passed in checks.items() if not passed), None)
        body = b"" if error else FILES[name]
        self.send_response(404 if error else 200)
        if not error:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        elif self.server.explains_errors:
            self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def resolve(*arguments, **variables):
            # huggingface_hub reads its settings once, on import, so each call is a process.
            environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
            environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
            command = [sys.executable, "-c", RESOLVE, *arguments]
            return subprocess.check_output(command, env=environment | variables, text=True).strip()

        server.requests, server.resolve, server.explains_errors = [], resolve, True
        yield server
        server.shutdown()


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
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_before_its_weights_come(hub, monkeypatch, config, cause):
    monkeypatch.setitem(FILES, "config.json", json.dumps(config).encode())
    assert cause in hub.resolve("owner/model")
    assert {path.rpartition("/")[2] for path in hub.requests} & FILES.keys() == {"config.json"}


def test_a_revision_picks_its_commit(hub):
    assert Path(hub.resolve("owner/model", "old")).name == COMMITS["old"]
    assert "at revision 'new': the hub has no such revision" in hub.resolve("owner/model", "new")


def test_an_unknown_model_is_named(hub):
    assert "'owner/other': it is not a folder, and the hub has no such repository" in hub.resolve(
        "owner/other"
    )
