"""Adapters through the server and the engine, on a tiny model with a real tokenizer."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from tests.executor.drafting.eagle_heads import TorchHead
from tests.models.adapters import save_adapter
from tests.models.rounded import run_rounded
from tests.models.tiny import TOKENS, save_llama
from tests.support import start_server, wait_until
from tokenloom import Engine, RequestError, StartupError

LONG = TOKENS[:200]
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
STILL_CLOCK = {"logit_processors": ["unused=tests.models.still_clock:unused"]}


@pytest.fixture(scope="module")
def files(tmp_path_factory, model_dir):
    root = tmp_path_factory.mktemp("lora")
    save_llama(root / "base", vocab_size=49152, tie_word_embeddings=True, max_position_embeddings=4096)
    for path in model_dir.glob("tokenizer*"):
        shutil.copy(path, root / "base")
    save_adapter(root / "base", root / "a", seed=1)
    save_adapter(root / "base", root / "b", seed=2, r=8, target_modules=["q_proj", "down_proj"])
    save_llama(root / "narrow", hidden_size=64)
    save_adapter(root / "narrow", root / "foreign")
    return root


@pytest.fixture(scope="module")
def client(files):
    flags = ["--threads", 1, "--served-model-name", "base", "--enable-lora", "--max-lora-rank", 8]
    paths = ["--lora-paths", f"a={files / 'a'}", f"b={files / 'b'}"]
    with (
        start_server(*flags, *paths, model=files / "base") as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        yield client


def post(client, path, status=200, **body):
    response = client.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()


def bits(reply):
    return reply["meta_info"]["output_token_logprobs"]


def run(client, adapter, prompt=LONG, **fields):
    return post(
        client,
        "/generate",
        input_ids=prompt,
        lora_path=adapter,
        sampling_params=GREEDY,
        return_logprob=True,
        **fields,
    )


@pytest.fixture(scope="module")
def cold(client):
    return {name: bits(run(client, name, cache_salt=f"cold {name}")) for name in ("a", "b", None)}


def test_served_logprobs_match_peft(files, cold, tmp_path):
    reference = save_adapter(files / "base", tmp_path, seed=1)
    logprobs, tokens, _ = zip(*cold["a"], strict=True)
    text = [*LONG, *tokens[:-1]]
    exact, noisy = (
        result.logits[0, len(LONG) - 1 :].log_softmax(1)
        for result in (reference(torch.tensor([text])), run_rounded(reference, text, "bf16"))
    )
    bound = 4 * (noisy - exact).std().item()  # four deviations of what rounding does to a logprob
    assert logprobs == pytest.approx(exact[range(12), tokens].tolist(), abs=bound)


def test_adapters_never_share_cached_keys(client, cold):
    assert len({json.dumps(reply) for reply in cold.values()}) == 3
    for cached_tokens in (0, len(LONG) - 1):
        for name in cold:
            reply = run(client, name, cache_salt="shared")
            assert (bits(reply), reply["meta_info"]["cached_tokens"]) == (cold[name], cached_tokens)


def test_a_mixed_batch_has_each_adapters_own_bits(client, cold):
    names = ["a", None, "b", "a", "b"]
    replies = run(client, names, [LONG] * 5, cache_salt=[f"mixed {index}" for index in range(5)])
    assert [bits(reply) for reply in replies] == [cold[name] for name in names]


def test_an_adapter_reloaded_under_its_name_starts_cold(client, files, cold, tmp_path):
    for name in "ab":
        shutil.copytree(files / name, tmp_path, dirs_exist_ok=True)
        loaded = post(client, "/load_lora_adapter", lora_name="x", lora_path=str(tmp_path), pinned=True)
        assert (loaded["success"], loaded["loaded_adapters"]["x"]) == (True, str(tmp_path))
        reply = run(client, "x", cache_salt="reloaded")
        assert (bits(reply), reply["meta_info"]["cached_tokens"]) == (cold[name], 0)
    assert post(client, "/unload_lora_adapter", lora_name="x")["loaded_adapters"].keys() == {"a", "b"}
    assert bits(run(client, "b")) == cold["b"]  # which had the same content
    post(client, "/generate", 400, text="Hi", lora_path="x")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 6, "temperature": 0}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6, "temperature": 0},
        ),
        ("/generate", {"text": "Hi", "sampling_params": GREEDY}),
    ],
)
def test_chosen_by_model_or_lora_path(client, path, body):
    def text(**choice):
        reply = post(client, path, **body, **choice)
        assert reply.get("model") in (None, "base" if choice == {"model": "base"} else "a")
        [result] = reply.get("choices", [reply])
        return result.get("message") or result["text"]

    assert text(model="a") == text(model="base:a") == text(model="base", lora_path="a") != text(model="base")
    assert "base:c" in post(client, path, 404, **body, model="base:c")["error"]["message"]
    assert post(client, path, 400, **body, lora_path="c")["error"]["param"] == "lora_path"
    assert post(client, path, 400, **body, model="a", lora_path="b")["error"]["param"] == "lora_path"


def test_listed_with_their_parent(client, files):
    cards = client.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("base", None), ("a", "base"), ("b", "base")]
    assert client.get("/v1/models/a").json()["root"] == str(files / "a")


@pytest.mark.parametrize(
    ("name", "folder", "cause"),
    [
        ("a", "foreign", "this model needs"),
        ("a", "base", "no adapter_config.json"),
        ("a", "absent", "neither a folder"),
        ("a", "nul\0", "neither a folder"),
        ("base", "b", "a name of the base model"),
        ("", "b", "lora_name"),
    ],
)
def test_a_refused_adapter_harms_nothing(client, files, cold, name, folder, cause):
    refusal = post(client, "/load_lora_adapter", 400, lora_name=name, lora_path=str(files / folder))
    assert (refusal["success"], refusal["loaded_adapters"].keys()) == (False, {"a", "b"})
    assert cause in refusal["error_message"]
    assert bits(run(client, "a")) == cold["a"]


def test_the_worker_frees_an_unloaded_adapter_after_its_last_request(client, files, tmp_path):
    def load():
        return client.get("/v1/loads").json()["loads"][0]

    save_adapter(files / "base", tmp_path, seed=3)
    post(client, "/load_lora_adapter", lora_name="x", lora_path=str(tmp_path))
    expected = bits(run(client, "x"))
    client.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    with ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(run, client, "x")
            wait_until(lambda: load()["num_waiting_reqs"], "the request waits")
            post(client, "/unload_lora_adapter", lora_name="x")
            assert load()["lora"]["slots_total"] == 3
        finally:
            client.post("/continue_generation")
        assert bits(waiting.result()) == expected
    wait_until(lambda: load()["lora"]["slots_total"] == 2, "the adapter is freed", 20)


def test_adapters_outlive_the_weights(client, files, cold):
    post(client, "/update_weights_from_disk", model_path=str(shutil.copytree(files / "base", files / "copy")))
    assert bits(run(client, "a")) == cold["a"]
    client.post("/release_memory_occupation").raise_for_status()
    client.post("/resume_memory_occupation").raise_for_status()
    assert bits(run(client, "b")) == cold["b"]


def test_requests_finish_with_an_adapter_that_is_unloaded_under_them(files):
    with Engine(
        files / "base", threads=1, lora_paths={"a": str(files / "a")}, max_running_requests=1
    ) as engine:
        options = GREEDY | {"lora_path": "a", "max_new_tokens": 150, "n": 2, "temperature": 1, "seed": 0}
        expected = [reply.token_ids for reply in engine.generate(LONG, **options)]
        pieces = engine.stream(LONG, **options | {"max_new_tokens": 1000})
        found = [list(next(pieces).token_ids), []]
        engine.unload_lora_adapter("a")
        with pytest.raises(RequestError, match="not the name of a loaded adapter"):
            engine.generate(LONG, **options)
        for piece in pieces:
            found[piece.index] += piece.token_ids
            if len(found[1]) >= 150:
                break
        assert [tokens[:150] for tokens in found] == expected
        engine.load_lora_adapter("again", files / "a")  # while the first copy is still on its way out
        pieces.close()
        assert [
            reply.token_ids for reply in engine.generate(LONG, **options | {"lora_path": "again"})
        ] == expected
        with pytest.raises(RequestError, match="No adapter named 'a'"):
            engine.unload_lora_adapter("a")


def test_drafts_and_chunks_leave_the_bits_alone(files, cold):
    settings = {
        "speculative_num_steps": 3,
        "chunked_prefill_size": 37,
        "max_loras_per_batch": 1,
    } | STILL_CLOCK
    with Engine(
        files / "base", threads=1, lora_paths=[str(files / "a"), f"b={files / 'b'}"], **settings
    ) as engine:
        prompts = [{"input_ids": LONG, "lora_path": name} for name in (str(files / "a"), "b", None)]
        for _ in range(2):  # the second time, drafts come from the first's replies
            replies = engine.generate(prompts, **GREEDY, return_logprob=True)
            found = [[[one.logprob, one.token, None] for one in reply.logprobs] for reply in replies]
            assert found == list(cold.values())
        assert all(reply.drafts.accepted for reply in replies)


def test_a_draft_model_without_the_adapter_leaves_the_bits_alone(files, cold):
    drafts = {"speculative_draft_model_path": files / "base", "speculative_num_steps": 3} | STILL_CLOCK
    with Engine(files / "base", threads=1, speculative_algorithm="STANDALONE", **drafts) as engine:
        engine.load_lora_adapter("b", files / "b")
        [reply] = engine.generate(LONG, **GREEDY, lora_path="b", return_logprob=True)
    assert [[one.logprob, one.token, None] for one in reply.logprobs] == cold["b"]
    assert reply.drafts.drafted > reply.drafts.accepted


def test_an_eagle_head_leaves_an_adapters_bits_alone(files, tmp_path):
    head = TorchHead(save_llama(tmp_path), "EAGLE").save(tmp_path / "head")
    save_adapter(tmp_path, tmp_path / "a")
    shutil.copy(files / "base/tokenizer.json", tmp_path)
    prompts = [{"input_ids": LONG, "lora_path": name} for name in ("a", None)]
    found = []
    for settings in {"speculative_algorithm": "NONE"}, head | {"speculative_num_steps": 3}:
        with Engine(tmp_path, threads=1, lora_paths={"a": str(tmp_path / "a")}, **settings) as engine:
            found.append([each.logprobs for each in engine.generate(prompts, return_logprob=True, **GREEDY)])
    assert found[0] == found[1] and found[0][0] != found[0][1]


def test_a_bad_adapter_stops_the_start(files):
    with pytest.raises(StartupError, match=r"adapter 'x' cannot be loaded.*this model needs"):
        Engine(files / "base", threads=1, lora_paths=[f"x={files / 'foreign'}"])
