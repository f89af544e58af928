"""Models that load at their first request, and leave for room or after a time."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from tests.support import PROJECT, TOKENLOOM, copy_model, start_server, wait_until, worker_processes
from tokenloom._hub.store import models_in
from tokenloom._protocol.footprint import SERVER_BYTES
from tokenloom._serving.catalog import Catalog

ASK = {"prompt": "Hi", "max_tokens": 2, "seed": 1}


def as_embedder(model, folder):
    config = json.loads((model / "config.json").read_text()) | {"architectures": ["LlamaModel"]}
    return copy_model(model, folder, {"config.json": json.dumps(config).encode()})


def states(client):
    return {card["id"]: card["state"] for card in client.get("/v1/models").json()["data"]}


def ask(client, model):
    return client.post("/v1/completions", json=ASK | {"model": model})


def test_mixed_requests_under_a_cap_that_holds_two_of_four_models(tiny_model, tmp_path):
    models = [tiny_model, tiny_model, *[as_embedder(tiny_model, tmp_path / "embedder")] * 2]
    command = [sys.executable, PROJECT / "benchmarks/on_demand.py", *models, "--requests", "24"]
    printed = subprocess.check_output(command, text=True)
    assert int(re.search(r"24 requests succeeded.* (\d+) unloadings", printed)[1]) >= 2


def test_a_folder_is_offered_as_it_changes_and_a_broken_model_harms_no_other(tiny_model, tmp_path):
    copy_model(tiny_model, tmp_path / "team/good", {})
    copy_model(tiny_model, tmp_path / "cut", {"model.safetensors": b"\x10" + bytes(9)})
    copy_model(tiny_model, tmp_path / "wordless", {"tokenizer.json": b"{"})  # found only as it loads
    with (
        start_server("--keep-alive", "1s", model=f"--models-dir={tmp_path}") as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        assert states(client) == {"cut": "failed", "team/good": "unloaded", "wordless": "unloaded"}
        assert client.get("/server_info").status_code == 409 and not worker_processes(server.process.pid)
        for name, cause in ("cut", "truncated"), ("wordless", "tokenizer"):
            reply = ask(client, name)
            assert reply.status_code == 503 and cause in reply.text
            assert client.get("/health", params={"model": name}).status_code == 503
        assert ask(client, "HuggingFaceTB/SmolLM2-135M-Instruct").status_code == 404  # though it is cached
        first = ask(client, None).json()
        assert first["model"] == "team/good" and client.get("/health").status_code == 200

        client.post(
            "/update_weight_version", json={"model": "team/good", "new_version": "2"}
        ).raise_for_status()
        copy_model(tiny_model, tmp_path / "late", {})
        assert ask(client, "late").json()["choices"][0]["text"] == first["choices"][0]["text"]
        wait_until(lambda: states(client)["late"] == "unloaded", "the idle model has left")
        wait_until(lambda: len(worker_processes(server.process.pid)) == 1, "its worker has ended")
        assert states(client)["team/good"] == "ready"  # it would lose its version

        (tmp_path / "late/config.json").unlink()
        wait_until(lambda: "late" not in states(client), "it is no longer offered")
        workers = worker_processes(server.process.pid)
    assert server.process.returncode == 0 and not any(worker.is_running() for worker in workers)


def test_a_gguf_file_beside_its_checkpoint_has_a_name_of_its_own(tmp_path):
    (tmp_path / "m").mkdir()
    for name in "m/config.json", "m/model.safetensors", "m.gguf", "n.gguf":
        (tmp_path / name).touch()
    assert [model.name for model in models_in(tmp_path)] == ["m", "m.gguf", "n"]


def test_requests_that_meet_a_leaving_model_succeed_and_the_server_exits_once_its_files_are_gone(
    tiny_model, tmp_path, threads
):
    model = copy_model(tiny_model, tmp_path / "m", {})
    with (
        start_server("--keep-alive", "0", "--served-model-name", "m", model=model) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        replies = threads.map(lambda _: [ask(client, "m").status_code for _ in range(2)], range(3))
        assert list(replies) == [[200, 200]] * 3
        wait_until(lambda: server.log().count("Unloaded") == server.log().count("Loaded"), "it has left")
        (model / "model.safetensors").unlink()
        assert ask(client, "m").status_code == 503
        assert server.process.wait(30) == 1 and "No model can be served" in server.log()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-memory", "0.1"], "No model can be served. Not enough memory"),
        (["--models-dir", "absent"], "not a folder"),
        (["--keep-alive", "1", "--device", "cuda"], "--device cuda needs a server with one model"),
    ],
)
def test_a_server_that_can_serve_nothing_does_not_start(tiny_model, flags, cause):
    command = [*TOKENLOOM, "serve", tiny_model, "--port", "0", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and cause in ended.stderr.splitlines()[-1]


_EMBED_AT_ONCE = """
import sys, grpc
from tokenloom._api.grpc.scheduler_service import SCHEMA
from google.protobuf.message_factory import GetMessageClass
kind = GetMessageClass(SCHEMA.methods_by_name["Embed"].input_type)
call = grpc.insecure_channel(sys.argv[1]).unary_unary(f"/{SCHEMA.full_name}/Embed")
request = kind(request_id="a", tokenized={"input_ids": [5, 6]}).SerializeToString()
for answer in [call.future(request, timeout=60, metadata=[("model", name)]) for name in "ab"]:
    answer.result()
"""


def test_a_grpc_call_keeps_its_model_while_another_waits_for_the_room(tiny_model, tmp_path):
    for name in "ab":
        as_embedder(tiny_model, tmp_path / name)
    flags = "--max-total-tokens", 64, "--request-memory", 0.1, "--grpc-port", 0
    size = Catalog([], {"max_total_tokens": 64}, str(tmp_path), None).listings[0].memory_bytes
    most = (SERVER_BYTES + 1.5 * size) / 1e9 + 0.1
    with start_server(*flags, "--max-memory", most, model=f"--models-dir={tmp_path}") as server:
        address = server.log().partition("grpc://")[2].split()[0]
        subprocess.check_call([sys.executable, "-c", _EMBED_AT_ONCE, address])
        assert server.log().count("Unloaded") == 1
