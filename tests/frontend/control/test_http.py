import base64
import json
import os
import tempfile
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import save

from tests.frontend.control.helpers import LONG, NORM, answer
from tests.support import start_server, wait_until

SAMPLING = {"max_new_tokens": 12, "sampling_seed": 1, "ignore_eos": True}
ADMIN_ROUTES = [
    "pause_generation",
    "continue_generation",
    "release_memory_occupation",
    "resume_memory_occupation",
    "update_weights_from_disk",
    "update_weights_from_tensor",
    "begin_weight_update",
    "end_weight_update",
    "update_weight_version",
    "set_internal_state",
]


@pytest.fixture(scope="module")
def http(old):
    flags = ("--threads", 1, "--api-key", "user-secret", "--admin-api-key", "admin-secret")
    admin = {"authorization": "Bearer admin-secret"}
    with (
        start_server(*flags, "--weight-version", "v0", model=old) as server,
        httpx.Client(base_url=server.url, timeout=120, headers=admin) as client,
    ):
        yield client


def post(http, path, **body):
    return http.post(path, json=body).raise_for_status().json()


def generate(http):
    meta = post(http, "/generate", input_ids=LONG, sampling_params=SAMPLING, return_logprob=True)["meta_info"]
    assert meta["weight_versions"] == [{"version": meta["weight_version"], "start": 0, "end": 12}]
    return [(token, logprob) for logprob, token, _ in meta["output_token_logprobs"]], meta["weight_version"]


def test_a_trainers_cycle(http, old, on_old, on_new, trained, threads):
    assert generate(http) == (answer(on_old), "v0")
    assert post(http, "/pause_generation", mode="retract")["status"] == "ok"
    assert post(http, "/release_memory_occupation", tags=["kv_cache", "weights", "cuda_graph"]) is None
    assert http.get("/is_paused").json()["is_paused"] and http.get("/is_sleeping").json()["is_sleeping"]
    waiting = threads.submit(generate, http)
    wait_until(lambda: http.get("/get_load").json()[0]["num_tokens"] == len(LONG), "it waits")
    assert http.get("/v1/loads").json()["num_unhandled_reqs"] == 1
    assert http.get("/flush_cache?timeout=1.5").text.startswith("Cache flushed.")

    assert post(http, "/begin_weight_update")["success"]
    for bucket in (dict(list(trained.items())[:5]), dict(list(trained.items())[5:])):
        taken = http.post("/update_weights_from_tensor?weight_version=v1", content=save(bucket)).json()
        assert taken["success"] and "/end_weight_update" in taken["message"]
    assert post(http, "/end_weight_update")["weight_version"] == "v1"
    post(http, "/resume_memory_occupation")
    post(http, "/continue_generation", torch_empty_cache=True)
    assert waiting.result() == (answer(on_new), "v1")

    updated = post(http, "/update_weights_from_disk", model_path=str(old), flush_cache=False, keep_pause=True)
    assert (updated["success"], updated["num_paused_requests"]) == (True, 0)
    assert http.get("/is_paused").json()["is_paused"]
    post(http, "/continue_generation")
    assert post(http, "/update_weight_version", new_version="v2")["new_version"] == "v2"
    assert generate(http) == (answer(on_old), "v2")


def test_every_reply_names_its_weights(http):
    version = http.get("/model_info").json()["weight_version"]
    bodies = {
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    }
    for path, body in bodies.items():
        reply = post(http, path, max_tokens=2, **body)
        assert reply["metadata"]["weight_version"] == reply["choices"][0]["weight_version"] == version
        events = http.post(path, json=body | {"max_tokens": 2, "stream": True}).text.split("data: ")
        assert json.loads(events[-2])["choices"][0]["weight_version"] == version
        assert {json.loads(event)["metadata"]["weight_version"] for event in events[1:-1]} == {version}
    scores = post(http, "/v1/score", query="a", items=["b"], label_token_ids=[5])
    assert scores["metadata"]["weight_version"] == version


def test_bad_calls_name_their_cause(http, trained):
    good = save({NORM: trained[NORM]})
    pickled = {"serialized_named_tensors": [base64.b64encode(b"\x80\x04N.").decode()]}
    for path, content, cause in [
        ("/update_weights_from_tensor", pickled, "never read"),
        ("/update_weights_from_tensor", b"", "safetensors"),
        ("/update_weights_from_tensor", good[:-1], "cut short"),
        ("/update_weights_from_tensor", save({"big": trained[NORM].repeat(70_000)}), "no tensor named big"),
        ("/update_weights_from_tensor?weight_version=%0A", good, "printable"),
        ("/update_weights_from_disk", {"model_path": "/no/such/folder\0"}, "neither a folder"),
        ("/update_weight_version", {"new_version": ""}, "printable"),
    ]:
        reply = http.post(path, content=content if isinstance(content, bytes) else json.dumps(content))
        assert (reply.status_code, reply.json()["success"]) == (400, False) and cause in reply.json()[
            "message"
        ]
    for path, body, cause in [
        ("/update_weights_from_tensor?version=1", {}, "version"),
        ("/update_weights_from_disk", {"model_path": "x", "is_async": True}, "is_async"),
        ("/pause_generation", {"mode": "nap"}, "mode"),
        ("/release_memory_occupation", {"tags": ["all"]}, "tags"),
        ("/flush_cache?timeout=nan", {}, "timeout"),
        ("/set_internal_state", {"server_args": {"threads": 1}}, "threads"),
    ]:
        reply = http.post(path, json=body)
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_loads_and_settings(http):
    assert post(http, "/set_internal_state", server_args={"max_running_requests": 5}) == [True]
    assert http.get("/get_internal_state").json()[0]["max_running_requests"] == 5
    [whole] = http.get("/v1/loads").json()["loads"]
    [part] = http.get("/v1/loads?include=core,disagg,queues&dp_rank=0").json()["loads"]
    assert whole.keys() - part.keys() == {"memory", "speculative"} and part["max_running_requests"] == 5
    assert [http.get(f"/v1/loads?{query}").status_code for query in ("include=gpu", "dp_rank=1")] == [
        400,
        400,
    ]
    families = text_string_to_metric_families(http.get("/v1/loads?format=prometheus").text)
    gauges = {family.name: family.samples[0].value for family in families}
    assert (gauges["sglang_max_running_requests"], gauges["sglang_queues_paused"]) == (5, 0)


def test_only_the_admin_key_steers_and_no_reply_shows_a_key(http):
    for route in ADMIN_ROUTES:
        assert http.post(f"/{route}", headers={"authorization": "Bearer user-secret"}).status_code == 401
    for path in ("/server_info", "/model_info", "/get_internal_state", "/v1/loads", "/openapi.json"):
        assert "-secret" not in http.get(path).raise_for_status().text


def test_a_killed_server_leaves_no_tensors_behind(old, trained, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        with start_server("--threads", 1, model=old) as server:
            url = f"{server.url}/update_weights_from_tensor"
            httpx.post(url, content=save(trained), timeout=120).raise_for_status()
            assert list(Path(folder).glob("*/*.safetensors"))
            server.process.kill()
            wait_until(lambda: not os.listdir(folder), "the tensors are removed")
