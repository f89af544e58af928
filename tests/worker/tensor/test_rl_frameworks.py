"""The calls of slime and AReaL, in their order and with their fields, and TRL's own client."""

import base64
import math
import shutil

import httpx
import numpy as np
import pytest
from safetensors.torch import save

from tests.frontend.control.helpers import LONG, NORM, open_engine
from tests.support import start_server
from tests.worker.tensor.test_trainer_groups import start_trainer  # noqa: F401

FLAGS = "--threads", 1, "--max-total-tokens", 4096, "--tempered-logprobs", "--enable-memory-saver"
SAMPLING = {"temperature": 0.7, "max_new_tokens": 12, "sampling_seed": 1, "stop_token_ids": None}


@pytest.fixture(scope="module")
def shared(old):
    with start_server(*FLAGS, model=old) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        yield http


@pytest.fixture
def http(shared, old):
    post(shared, "/update_weights_from_disk", model_path=str(old), weight_version="old")
    post(shared, "/continue_generation")
    return shared


@pytest.fixture(scope="module")
def fresh(new):
    """What a server that started on the trained weights answers."""
    with start_server(*FLAGS, model=new) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        return rollout(http)


def post(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json() if response.content else None


def meta_of(http, **sampling):
    body = {"input_ids": LONG, "image_data": [], "return_logprob": True, "stream": False}
    return post(http, "/generate", sampling_params=SAMPLING | sampling, **body)["meta_info"]


def rollout(http):
    meta = meta_of(http, top_k=100_000_000, skip_special_tokens=False, spaces_between_special_tokens=False)
    return meta["output_token_logprobs"], meta["system_fingerprint"]


def send_buckets(http, trainer, trained, **fields):
    """Nothing is loaded for a bucket: the weights keep their identity."""
    identity, names = http.get("/server_info").json()["weights_identity"], list(trained)
    for bucket in names[:1], names[1:8], names[8:]:
        trainer.send(bucket, False)
        described = {"dtypes": ["float32"] * len(bucket), "shapes": [trained[name].shape for name in bucket]}
        post(http, "/update_weights_from_distributed", names=bucket, **described, **fields)
        assert http.get("/server_info").json()["weights_identity"] == identity


def join(http, port):
    place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    post(http, "/init_weights_update_group", **place, group_name="weight_update_group", backend="gloo")


def test_slime(http, fresh, new, trained, start_trainer):  # noqa: F811
    assert http.get("/get_server_info").json()["enable_memory_saver"] is True
    assert http.get("/health_generate").status_code == 200 and rollout(http) != fresh
    post(http, "/weights_checker", action="snapshot")
    with start_trainer(2) as trainer:
        join(http, trainer.port)
        for version in "1", "2":
            post(http, "/weights_checker", action="reset_tensors")
            assert "were not sent" in http.post("/weights_checker", json={"action": "compare"}).text
            http.get("/flush_cache").raise_for_status()
            post(http, "/release_memory_occupation")
            post(http, "/resume_memory_occupation", tags=["weights"])
            post(http, "/pause_generation")
            http.get("/flush_cache").raise_for_status()
            send_buckets(http, trainer, trained, flush_cache=False, weight_version=version)
            post(http, "/continue_generation")
            assert http.get("/get_weight_version").json() == {"weight_version": version}
            compared = http.post("/weights_checker", json={"action": "compare"})
            assert ("differ from the snapshot" in compared.text) == (version == "1") != compared.is_success
            post(http, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
            assert rollout(http) == fresh
            post(http, "/weights_checker", action="snapshot")
        post(http, "/destroy_weights_update_group", group_name="weight_update_group")


def test_areal(http, fresh, old, trained, start_trainer):  # noqa: F811
    before = rollout(http)
    with start_trainer(2) as trainer:
        join(http, str(trainer.port))
        post(http, "/pause_generation")
        send_buckets(http, trainer, trained, abort_all_requests=True)
        post(http, "/continue_generation")
        assert rollout(http) == fresh
        post(http, "/destroy_weights_update_group")
    post(http, "/pause_generation")
    post(http, "/update_weights_from_disk", model_path=str(old), abort_all_requests=True)
    post(http, "/continue_generation")
    assert rollout(http) == before


def test_generate_takes_other_servers_spellings(http):
    theirs = meta_of(
        http, max_new_tokens=None, n_predict=9, repeat_penalty=1.5, guided_json={"type": "array"}
    )
    ours = meta_of(http, max_new_tokens=9, repetition_penalty=1.5, json_schema='{"type": "array"}')
    assert theirs["output_token_logprobs"] == ours["output_token_logprobs"] != rollout(http)[0][:9]


def test_tied_weights_may_come_in_two_buckets(http, fresh, trained):
    post(http, "/pause_generation")
    for bucket in trained, {"lm_head.weight": trained["model.embed_tokens.weight"]}:
        http.post("/update_weights_from_tensor", content=save(bucket)).raise_for_status()
    post(http, "/continue_generation")
    assert rollout(http) == fresh


def test_buckets_that_cannot_be_loaded_keep_the_pause(http, old, new, trained, tmp_path):
    before, folder = rollout(http), shutil.copytree(old, tmp_path / "policy")
    post(http, "/update_weights_from_disk", model_path=str(folder), weight_version="old")
    post(http, "/pause_generation")
    http.post("/update_weights_from_tensor", content=save({NORM: trained[NORM]})).raise_for_status()
    shutil.copy(new / "model.safetensors", folder)
    assert (
        "have changed" in http.post("/continue_generation").text
        and http.get("/is_paused").json()["is_paused"]
    )
    post(http, "/continue_generation")
    assert rollout(http) == before and http.get("/get_weight_version").json()["weight_version"] == "old"


def test_logprobs_are_tempered_and_renormalised_over_the_top_p_tokens(http, old):
    meta = meta_of(http, top_p=0.8, custom_params={"return_top_p_token_ids": True})
    ids, offsets = (
        np.frombuffer(base64.b64decode(meta[f"top_p_token_{name}"]), "<i4") for name in ("ids", "offsets")
    )
    logprobs, tokens, _ = zip(*meta["output_token_logprobs"], strict=True)
    with open_engine(old) as plain:
        options = {"logprob_start_len": len(LONG) - 1, "token_ids_logprob": list(range(301))}
        [scored] = plain.generate(LONG + list(tokens), max_new_tokens=0, **options)
    for place, entry in enumerate(scored.prompt_logprobs[1:]):
        weights = np.exp(np.array([logprob for logprob, _ in entry.chosen]) / 0.7)
        order = np.argsort(-weights)
        kept = order[: np.searchsorted(np.cumsum(weights[order]) / weights.sum(), 0.8) + 1]
        assert set(ids[offsets[place] : offsets[place + 1]]) == set(kept)
        assert logprobs[place] == pytest.approx(
            math.log(weights[tokens[place]] / weights[kept].sum()), abs=1e-4
        )


def test_trls_client(http, monkeypatch):
    from trl.generation import vllm_client

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    client = vllm_client.VLLMClient(base_url=str(http.base_url))
    options = {"n": 2, "temperature": 0.7, "max_tokens": 12, "generation_kwargs": {"seed": 1}}
    expected, _ = rollout(http)
    rollouts = client.generate([LONG, LONG[:5]], **options)
    assert rollouts["prompt_ids"] == [LONG, LONG[:5]] and len(rollouts["completion_ids"]) == 4
    assert rollouts["completion_ids"][0] == [token for _, token, _ in expected]
    assert rollouts["logprobs"][0] == [[logprob] for logprob, _, _ in expected]

    masked = client.generate([LONG], **options, top_k=3, return_sampling_mask=True)
    pairs = zip(masked["completion_ids"][1], masked["sampling_mask"][1], strict=True)
    assert all(token in mask and len(mask) == 3 for token, mask in pairs)
    chats = client.chat([[{"role": "user", "content": "Hi"}]], **options, structured_outputs_regex="ab")
    assert chats["logprob_token_ids"][1] == [[token] for token in chats["completion_ids"][1]]
    assert len(chats["prompt_ids"][0]) == len(chats["completion_ids"][0]) == 2
    scores = client.get_sequence_logprobs([LONG[:9]], [4], top_logprobs=3)
    assert scores["actual_token_ids"] == [[[token] for token in LONG[4:9]]]
    assert np.isfinite(scores["actual_logprobs"]).all() and np.shape(scores["logprobs"]) == (1, 5, 3)
    assert client.get_world_size() == 1
    client.reset_prefix_cache()
    assert meta_of(http)["cached_tokens"] == 0
