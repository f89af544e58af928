import pytest

from tests.api.helpers import COUNT, HI, post, refusal
from tokenloom._frontend.requests.limits import MAX_BODY_BYTES

VALID = {
    "/v1/completions": {"prompt": COUNT, "max_tokens": 1},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 1},
    "/generate": {"text": COUNT, "sampling_params": {"max_new_tokens": 1}},
}


@pytest.mark.parametrize("path", [*VALID, "/tokenize", "/abort_request"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt": ', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "\\ud83d and more"}', "surrogate"),
        (b'{"prompt": "\\ude00"}', "surrogate"),
        (b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_body_is_refused(http, path, body, cause):
    assert cause in refusal(http.post(path, content=body))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/completions", {"prompt": None}, "prompt"),
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": ""}, "empty"),
        ("/v1/completions", {"prompt": [1, "a"]}, "mixes"),
        ("/v1/completions", {"prompt": [49152]}, "49152"),
        ("/v1/completions", {"prompt": [[2**70]]}, str(2**70)),
        ("/v1/completions", {"temperature": "hot"}, "temperature"),
        ("/v1/completions", {"temprature": 0}, "temprature"),
        ("/v1/completions", {"top_p": 2}, "top_p"),
        ("/v1/completions", {"n": 0}, "n must"),
        ("/v1/completions", {"n": 10**30}, "n must"),
        ("/v1/completions", {"max_tokens": -2}, "max_tokens"),
        ("/v1/completions", {"logprobs": -1}, "logprobs"),
        ("/v1/completions", {"logit_bias": {"cat": 1}}, "logit_bias"),
        ("/v1/completions", {"suffix": "end"}, "suffix"),
        ("/v1/completions", {"best_of": 3}, "best_of"),
        ("/v1/completions", {"regex": "(["}, "regex"),
        ("/v1/completions", {"custom_logit_processor": "absent"}, "absent"),
        ("/v1/chat/completions", {"messages": []}, "messages"),
        ("/v1/chat/completions", {"messages": [{"role": "wizard"}]}, "messages[0].role"),
        ("/v1/chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("/v1/chat/completions", {"mirostat": 2}, "mirostat"),
        ("/v1/chat/completions", {"top_logprobs": 2}, "logprobs"),
        ("/v1/chat/completions", {"tools": [{"type": "custom"}]}, "custom"),
        ("/v1/chat/completions", {"response_format": {"type": "json_schema"}}, "json_schema"),
        ("/v1/chat/completions", {"response_format": {"type": "text", "schema": {"a": 1}}}, "schema"),
        ("/generate", {"input_ids": [1]}, "exactly one"),
        ("/generate", {"text": None, "input_ids": [[1], 2]}, "input_ids"),
        ("/generate", {"text": None, "input_embeds": [[1.0]]}, "input_embeds"),
        ("/generate", {"sampling_params": {"max_length": 1}}, "max_length"),
        ("/generate", {"sampling_params": {"structural_tag": "x"}}, "structural_tag"),
        ("/generate", {"sampling_params": [{}, {}]}, "2 entries for 1"),
        ("/generate", {"return_logprob": True, "logprob_start_len": 99}, "logprob_start_len"),
        ("/generate", {"lora_path": "adapter"}, "lora_path"),
    ],
)
def test_a_refusal_names_its_cause_before_any_stream_opens(http, path, fields, cause, stream):
    assert cause in refusal(http.post(path, json={**VALID[path], **fields, "stream": stream}))


@pytest.mark.parametrize("path", VALID)
def test_what_routers_and_clients_add_is_tolerated(http, path):
    added = {"bootstrap_room": 7, "routed_dp_rank": 0, "lora_path": None, "return_routed_experts": False}
    if path != "/generate":
        added |= {"user": "me", "stop": None, "store": False, "metadata": {"a": "b"}}
    assert post(http, path, **VALID[path], **added)


def test_a_body_from_a_file_with_a_byte_order_mark_is_read(http):
    body = '{"prompt": "Hello"}'
    marked, plain = (http.post("/tokenize", content=body.encode(name)) for name in ("utf-8-sig", "utf-8"))
    assert (marked.status_code, marked.json()) == (200, plain.json())


@pytest.mark.parametrize("declared", [True, False])
def test_an_oversize_body_is_refused(http, declared):
    body = b" " * (MAX_BODY_BYTES + 1)
    assert "MiB" in refusal(http.post("/generate", content=body if declared else iter([body])), 413)


def test_unknown_routes_and_methods_are_errors_of_the_same_shape(http):
    assert "/v1/nothing" in refusal(http.get("/v1/nothing"), 404)
    response = http.get("/v1/completions")
    assert "POST" in refusal(response, 405) and response.headers["allow"] == "POST"


@pytest.mark.parametrize("tokens", [[-1], [49152], [[2**70]], [[1], 2]])
def test_bad_ids_are_not_detokenized(http, tokens):
    assert "oken" in refusal(http.post("/detokenize", json={"tokens": tokens}))
