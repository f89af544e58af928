import jsonschema
import pytest
from safetensors import safe_open

from tests.api.helpers import COUNT, events, generate, post, refusal
from tests.support import MODEL_ID

SHORT = {"temperature": 0, "max_new_tokens": 6}
LOGPROBS = {
    "return_logprob": True,
    "logprob_start_len": 2,
    "top_logprobs_num": 2,
    "token_ids_logprob": [5, 6],
}


def timeless(result):
    varying = ("id", "e2e_latency", "timings", "seed", "cached_tokens")
    meta = {k: v for k, v in result["meta_info"].items() if k not in varying and not k.startswith("spec_")}
    return {**result, "meta_info": meta}


def test_a_result_has_sglangs_shape(http):
    result = generate(http, text=COUNT, rid="mine", return_prompt_token_ids=True)
    meta = result["meta_info"]
    assert (result["text"], len(result["output_ids"]), len(result["prompt_token_ids"])) == (" 6, 7,", 6, 14)
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", 14, 6)
    assert meta["finish_reason"] == {"type": "length", "length": 6}
    assert meta.keys() >= {
        "cached_tokens",
        "weight_version",
        "num_retractions",
        "e2e_latency",
        "timings",
        "seed",
    }


def test_a_batch_takes_a_value_for_each_prompt(http):
    results = post(
        http,
        "/generate",
        text=[COUNT, COUNT],
        sampling_params=[{**SHORT, "stop": "7"}, {**SHORT, "n": 2, "stop_token_ids": [28]}],
        return_logprob=[False, True],
        token_ids_logprob=[None, [5]],
        rid=["a", "b"],
    )
    metas = [result["meta_info"] for result in results]
    assert [(m["id"], m["finish_reason"]["matched"]) for m in metas] == [("a", "7"), ("b", 28), ("b", 28)]
    assert ["output_token_ids_logprobs" in meta for meta in metas] == [False, True, True]
    assert len(generate(http, text=[COUNT])) == 1 and len(generate(http, {"n": 2}, text=COUNT)) == 2


def test_logprobs_start_where_asked(http):
    result = generate(http, text=COUNT, **LOGPROBS, return_text_in_logprobs=True)
    meta = result["meta_info"]
    assert "".join(text for _, _, text in meta["input_token_logprobs"]) == COUNT[2:]
    assert [logprob is None for logprob, _, _ in meta["input_token_logprobs"]] == [True] + [False] * 11
    assert meta["input_top_logprobs"][0] is None and meta["input_token_ids_logprobs"][0] is None
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert [[token for _, token, _ in row] for row in meta["output_token_ids_logprobs"]] == [[5, 6]] * 6
    assert generate(http, text=COUNT, return_logprob=True)["meta_info"]["input_token_logprobs"] == []


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_scoring_a_reply_gives_the_logprobs_that_sampling_it_did(http, temperature):
    sampling = {"temperature": temperature, "max_new_tokens": 32, "sampling_seed": 3, "ignore_eos": True}
    sampled = generate(http, sampling, text="Once upon", return_logprob=True, return_prompt_token_ids=True)
    ids = sampled["prompt_token_ids"] + sampled["output_ids"]
    scored = generate(http, {"max_new_tokens": 0}, input_ids=ids, return_logprob=True, logprob_start_len=0)
    assert scored["meta_info"]["input_token_logprobs"][-32:] == sampled["meta_info"]["output_token_logprobs"]


def test_a_stream_is_cumulative(http):
    body = {"text": COUNT, **LOGPROBS, "return_hidden_states": True}
    streamed = events(http, "/generate", sampling_params=SHORT, **body)
    lengths = [len(event["output_ids"]) for event in streamed]  # a step may accept several tokens
    assert lengths == sorted({1, *lengths, 6})
    assert timeless(streamed[-1]) == timeless(generate(http, **body))
    assert {
        event["index"] for event in events(http, "/generate", text=["a", "b"], sampling_params=SHORT)
    } == {0, 1}


def test_hidden_states_are_a_matrix_and_then_vectors(http):
    prompt, *steps = generate(http, text=COUNT, return_hidden_states=True)["meta_info"]["hidden_states"]
    assert (len(prompt), len(steps), {len(row) for row in prompt + steps}) == (14, 5, {576})
    assert generate(http, text=COUNT, return_hidden_states="last")["meta_info"]["hidden_states"] == steps[-1]


def test_embeddings_stand_in_for_tokens(http, model_dir):
    ids = post(http, "/tokenize", prompt=COUNT)["tokens"]
    with safe_open(model_dir / "model.safetensors", "pt") as weights:
        rows = weights.get_tensor("model.embed_tokens.weight")[ids].float().tolist()
    expected = generate(http, input_ids=ids)["output_ids"]
    assert generate(http, input_embeds=rows)["output_ids"] == expected
    assert [result["output_ids"] for result in generate(http, input_embeds=[rows, rows])] == [expected] * 2


def test_a_salt_keeps_the_cache_apart(http):
    def cached(**salt):
        return generate(http, {"max_new_tokens": 1}, input_ids=list(range(3000, 3040)), **salt)["meta_info"][
            "cached_tokens"
        ]

    assert [cached(cache_salt="a"), cached(extra_key="a"), cached(cache_salt="b")] == [0, 0, 0]
    assert cached(cache_salt="a") > 0
    assert http.post("/flush_cache").text.startswith("Cache flushed.")
    assert cached(cache_salt="a") == 0


def test_a_session_continues_and_branches(http):
    session = post(http, "/open_session", capacity_of_str_len=1000)
    first = generate(http, text=COUNT, session_params={"id": session}, return_prompt_token_ids=True)
    history = first["prompt_token_ids"] + first["output_ids"]
    params = {"id": session, "rid": first["meta_info"]["id"]}
    for branch in ([100], [200]):
        turn = generate(http, input_ids=branch, session_params=params)
        assert turn["output_ids"] == generate(http, input_ids=history + branch)["output_ids"]
    assert "already open" in refusal(http.post("/open_session", json={"session_id": session}))
    assert http.post("/close_session", json={"session_id": session}).status_code == 200
    assert session in refusal(http.post("/generate", json={"text": "a", "session_params": params}))


def test_tokenize_and_detokenize_are_inverses(http):
    for prefix in ("", "/v1"):
        for prompt in ("Żółw 🦉", ["a b", "c"]):
            tokens = post(http, f"{prefix}/tokenize", prompt=prompt)["tokens"]
            assert post(http, f"{prefix}/detokenize", tokens=tokens)["text"] == prompt
    assert post(http, "/detokenize", tokens=[2], skip_special_tokens=False)["text"] == "<|im_end|>"


def test_health_and_info(http):
    assert [http.get(path).status_code for path in ("/health", "/health_generate", "/ready")] == [200] * 3
    assert http.get("/model_info").json() == http.get("/get_model_info").json()
    assert http.get("/model_info").json()["architectures"] == ["LlamaForCausalLM"]
    info = http.get("/get_server_info").json()
    assert (info["served_model_name"], info["context_length"], info["status"]) == (MODEL_ID, 8192, "ready")


def test_the_openapi_description_matches_the_server(http):
    description = http.get("/openapi.json").json()

    def validate(value, content):
        jsonschema.validate(
            value, {**content["application/json"]["schema"], "components": description["components"]}
        )

    for path, body in {
        "/generate": {"text": COUNT, "sampling_params": SHORT, **LOGPROBS},
        "/v1/completions": {"prompt": COUNT, "max_tokens": 1, "logprobs": 1, "echo": True},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    }.items():
        operation = description["paths"][path]["post"]
        validate(body, operation["requestBody"]["content"])
        validate(post(http, path, **body), operation["responses"]["200"]["content"])
        validate(http.post(path, json={}).json(), operation["responses"]["default"]["content"])
