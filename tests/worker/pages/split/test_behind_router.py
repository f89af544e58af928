"""The real `smg` router in its prefill/decode mode."""

import json

import httpx
import numpy as np
import pytest

from tests.api.router.launcher import grpc_url, start_router
from tests.worker.pages.split.helpers import Worker, body, new_prompt


@pytest.fixture(scope="module", params=["http", "grpc"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def router(mode, prefill, decode):
    first, second = (one.url if mode == "http" else grpc_url(one.server) for one in (prefill, decode))
    flags = ("--pd-disaggregation", "--prefill", first, prefill.room()["bootstrap_port"], "--decode", second)
    with start_router(*flags, workers=2) as server, httpx.Client(base_url=server.url, timeout=50) as http:
        yield Worker(server, http)


@pytest.fixture(autouse=True)
def pages_must_travel(router, prefill, decode):
    before = decode.load()["disaggregation"]
    yield
    after = decode.load()["disaggregation"]
    assert after["transferred_tokens"] > before["transferred_tokens"]
    assert after["recomputed_reqs"] == before["recomputed_reqs"]
    prefill.wait_until_drained()


def new_text():
    return "".join(chr(97 + token % 26) for token in new_prompt(150))


def logprobs(reply, name):
    """They are float32, and the router prints them with fewer digits."""
    return [(np.float32(entry[0] or 0), int(entry[1])) for entry in reply["meta_info"][name]]


def test_generate_with_prompt_logprobs(router, plain):
    request = body(new_prompt(), model="tiny", logprob_start_len=150, sampling_params={"temperature": 0})
    reply, expected = router.ask(request), plain.ask(request)
    reply = reply[0] if isinstance(reply, list) else reply
    assert reply["output_ids"] == expected["output_ids"]
    for name in ("input_token_logprobs", "output_token_logprobs"):
        assert logprobs(reply, name) == logprobs(expected, name)


@pytest.mark.parametrize("n", [1, 2])
def test_chat(router, plain, n):
    messages = [{"role": "user", "content": new_text()}]
    request = {
        "model": "tiny",
        "messages": messages,
        "max_tokens": 8,
        "temperature": 0,
        "n": n,
        "regex": "[a-z]+",
    }
    ours, theirs = (one.ask(request, "/v1/chat/completions")["choices"] for one in (router, plain))
    assert [one["message"]["content"] for one in ours] == [one["message"]["content"] for one in theirs]


def test_a_streamed_completion(router, plain):
    request = {"model": "tiny", "prompt": new_text(), "max_tokens": 8, "temperature": 0, "regex": "[a-z]+"}
    lines = router.post(request | {"stream": True}, "/v1/completions").text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    assert text == plain.ask(request, "/v1/completions")["choices"][0]["text"]


def test_a_list_of_prompts(router, plain):
    request = {"model": "tiny", "prompt": [new_text(), new_text()], "temperature": 0, "regex": "[a-z]{9}"}
    ours, theirs = (one.ask(request, "/v1/completions")["choices"] for one in (router, plain))
    assert [one["text"] for one in ours] == [one["text"] for one in theirs]
