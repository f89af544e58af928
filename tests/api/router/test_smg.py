"""The real router in front of two workers, in both of its modes, compared with direct requests."""

import contextlib
import ipaddress
import json

import httpx
import numpy as np
import openai
import psutil
import pytest

from tests.api.router.launcher import grpc_url, start_router
from tests.frontend.pooling.samples import MINILM
from tests.support import MODEL_ID, download_model, start_server, wait_until

ASK = [{"role": "user", "content": "Why is the sky blue?"}]
COUNT = "1, 2, 3, 4, 5,"
GREEDY = {"model": MODEL_ID, "temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def workers():
    flags = ("--grpc-port", 0, "--threads", 1, "--max-total-tokens", 8192)
    with start_server(*flags) as first, start_server(*flags) as second:
        yield first, second


@pytest.fixture(scope="module", params=["http", "grpc"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def router(mode, workers):
    urls = [worker.url if mode == "http" else grpc_url(worker) for worker in workers]
    with start_router("--worker-urls", *urls, workers=2) as running:
        yield running


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def routed(router):
    with sdk(router) as client:
        yield client


@pytest.fixture(scope="module")
def direct(workers):
    with sdk(workers[0]) as client:
        yield client


def bits(logprob):
    """Logprobs are float32, and the router prints them with fewer digits."""
    return np.float32(logprob).tobytes()


def chat_bits(entries):
    return [(e.token, bits(e.logprob), [(t.token, bits(t.logprob)) for t in e.top_logprobs]) for e in entries]


def chat(client, stream, **options):
    """Each choice's text, finish reason and logprobs, then the token counts."""
    options = GREEDY | {"messages": ASK} | options
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = client.chat.completions.create(**options)
    choices = {}
    for event in reply if stream else [reply]:
        usage = event.usage
        for choice in event.choices:
            whole = choices.setdefault(choice.index, {"text": "", "logprobs": []})
            whole["text"] += (choice.delta if stream else choice.message).content or ""
            whole["logprobs"] += chat_bits(choice.logprobs.content or []) if choice.logprobs else []
            whole["finish"] = choice.finish_reason
    return choices, (usage.prompt_tokens, usage.completion_tokens)


def complete(client, stream, **options):
    reply = client.completions.create(**GREEDY | {"prompt": COUNT, "stream": stream} | options)
    choices = {}
    for event in reply if stream else [reply]:
        for choice in event.choices:
            whole = choices.setdefault(choice.index, {"text": ""})
            whole["text"] += choice.text
            whole["finish"] = choice.finish_reason
    return choices


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def test_the_router_listens_on_loopback_and_lists_the_model(router, routed):
    listeners = [
        c.laddr.ip for c in psutil.Process(router.process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert listeners and all(ipaddress.ip_address(ip).is_loopback for ip in listeners)
    assert [model.id for model in routed.models.list()] == [MODEL_ID]


@both_ways
def test_chat_has_the_bits_of_a_direct_request_from_either_worker(routed, direct, workers, stream):
    options = {"logprobs": True, "top_logprobs": 2}
    expected = chat(direct, stream, **options)
    assert len(expected[0][0]["logprobs"]) == 8
    for worker in workers:
        httpx.post(f"{worker.url}/flush_cache?timeout=60", timeout=120).raise_for_status()
    assert [chat(routed, stream, **options) for _ in workers] == [expected, expected]
    for worker in workers:  # each has served one, and so has cached it
        with sdk(worker) as client:
            usage = client.chat.completions.create(**GREEDY | {"messages": ASK, "max_tokens": 1}).usage
        assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


@both_ways
def test_penalties_and_bias_reach_the_worker(routed, direct, stream):
    options = {"frequency_penalty": 0.7, "presence_penalty": 0.3, "logit_bias": {"28": -1.1}}
    options["extra_body"] = {"repetition_penalty": 1.9}
    assert (
        complete(routed, stream, **options) == complete(direct, stream, **options) != complete(direct, stream)
    )


@both_ways
def test_samples_are_told_apart(routed, direct, mode, stream):
    options = {"n": 3, "logprobs": True, "temperature": 0.9, "seed": 7}
    expected = chat(direct, stream, **options)
    assert sorted(expected[0]) == [0, 1, 2] and expected[0][0] != expected[0][1]
    if mode == "grpc":  # where the router drops the seed
        options["extra_body"] = {"rid": f"{stream}-seed=7"}
    assert chat(routed, stream, **options) == expected


@both_ways
def test_a_stop_string_ends_the_reply(routed, direct, stream):
    expected = complete(direct, stream, stop=["8,"], max_tokens=30)
    assert expected == {0: {"text": " 6, 7, ", "finish": "stop"}}
    assert complete(routed, stream, stop=["8,"], max_tokens=30) == expected


@both_ways
def test_a_json_schema_is_enforced(routed, direct, stream):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "pick", "schema": schema}}
    options = {"response_format": response_format, "max_tokens": 30}
    choices, _ = expected = chat(direct, stream, **options)
    assert json.loads(choices[0]["text"]).keys() == {"colour"} and choices[0]["finish"] == "stop"
    assert chat(routed, stream, **options) == expected


@both_ways
def test_a_forced_tool_is_called(routed, stream):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    function = {"name": "weather", "parameters": parameters | {"additionalProperties": False}}
    options = GREEDY | {"messages": ASK, "max_tokens": 40, "stream": stream}
    options["tools"] = [{"type": "function", "function": function}]
    options["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    reply = routed.chat.completions.create(**options)
    parts = [event.choices[0].delta for event in reply] if stream else [reply.choices[0].message]
    pieces = [call.function for part in parts for call in part.tool_calls or ()]
    assert pieces[0].name == "weather"
    assert json.loads("".join(piece.arguments or "" for piece in pieces)) == {"city": "Oslo"}


def test_embeddings_have_the_bits_of_a_direct_request(mode):
    flags = ("--grpc-port", 0, "--threads", 1, "--served-model-name", MINILM)
    with (
        start_server(*flags, model=download_model(MINILM)) as worker,
        start_router(
            "--worker-urls", worker.url if mode == "http" else grpc_url(worker), workers=1
        ) as router,
    ):
        vectors = []
        for server in (router, worker):
            with sdk(server) as client:
                reply = client.embeddings.create(model=MINILM, input="A blue sky", encoding_format="float")
            vectors.append(np.float32(reply.data[0].embedding).tolist())
    assert vectors[0] == vectors[1] and len(vectors[0]) == 384


def test_native_generate_passes_with_the_keys_that_the_router_adds(router, workers):
    body = {"model": MODEL_ID, "text": COUNT, "return_logprob": True}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 5}
    results = []
    for server in (router, workers[0]):
        result = httpx.post(f"{server.url}/generate", json=body, timeout=60).raise_for_status().json()
        result = result[0] if isinstance(result, list) else result  # the router's gRPC mode always lists
        logprobs = [bits(entry[0]) for entry in result["meta_info"]["output_token_logprobs"]]
        results.append((result["text"], result["output_ids"], logprobs))
    assert results[0] == results[1] and len(results[0][2]) == 5


def test_a_refusal_reaches_the_client(routed):
    with pytest.raises(openai.BadRequestError, match="regex"):
        complete(routed, False, extra_body={"regex": "("})


def test_a_client_that_leaves_frees_its_worker(routed, workers):
    def running():
        loads = [httpx.get(f"{worker.url}/v1/loads", timeout=120).json()["loads"][0] for worker in workers]
        return sum(load["num_running_reqs"] for load in loads)

    options = GREEDY | {
        "prompt": COUNT,
        "max_tokens": 8000,
        "stream": True,
        "extra_body": {"ignore_eos": True},
    }
    with contextlib.closing(routed.completions.create(**options)) as stream:
        next(stream)
        assert running() == 1
    wait_until(lambda: running() == 0, "the request is aborted", seconds=20)
