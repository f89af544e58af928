"""A chat model, an embedder and a reranker at one address."""

import subprocess
import sys

import httpx
import pytest

from tests.support import MODEL_ID, PROJECT, start_server

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
ONE_TOKEN = {"num_predict": 1}
CALLS = {
    MODEL_ID: ("/v1/chat/completions", HELLO | {"seed": 1, "logprobs": True}, "choices"),
    EMBEDDER: ("/v1/embeddings", {"input": ["one", "two words"]}, "data"),
    RERANKER: ("/v2/rerank", {"query": "fruit", "documents": ["a pear", "a bus"]}, "results"),
}
_OVER_GRPC = """
import sys, grpc
from tokenloom._api.grpc.runtime_service import SCHEMA
from google.protobuf.message_factory import GetMessageClass
method = SCHEMA.methods_by_name["TextEmbed"]
call = grpc.insecure_channel(sys.argv[1]).unary_unary(f"/{SCHEMA.full_name}/TextEmbed")
request = GetMessageClass(method.input_type)(text="one").SerializeToString()
print(len(GetMessageClass(method.output_type).FromString(call(request)).embedding))
try:
    call(request, metadata=[("model", "absent")])
except grpc.RpcError as error:
    print(error.code().name)
"""


def numbers(reply, key):
    return [entry | {"timings": None} for entry in reply.json()[key]]


@pytest.fixture(scope="module")
def shared():
    """The chat model comes last, and the shared settings suit only it."""
    flags = "--tool-call-parser", "hermes", "--context-length", 1024, "--grpc-port", 0
    with start_server(RERANKER, MODEL_ID, *flags, model=EMBEDDER) as server:
        yield server


@pytest.fixture(scope="module")
def client(shared):
    with httpx.Client(base_url=shared.url, timeout=120) as client:
        yield client


@pytest.mark.parametrize("model", CALLS)
def test_each_gives_the_bits_that_it_gives_alone_named_or_not_and_beside_busy_ones(client, model, threads):
    path, body, key = CALLS[model]
    with start_server(model=model) as alone:
        expected = numbers(httpx.post(alone.url + path, json=body, timeout=120), key)
    others = [threads.submit(client.post, path, json=body) for path, body, _ in CALLS.values()]
    for name in (model, f"{model}:latest", None):
        assert numbers(client.post(path, json=body | {"model": name}), key) == expected
    assert [other.result().status_code for other in others] == [200] * 3


def test_the_example_finds_its_source_with_standard_clients(shared):
    command = [sys.executable, PROJECT / "examples/rag.py", "When does the library close on Saturday?"]
    printed = subprocess.check_output([*command, "--url", shared.url], text=True)
    source, answer = printed.split("\n", 1)
    assert source == "Source: On Saturdays the library closes at 4 pm." and "4" in answer


def test_the_list_health_and_metrics_name_every_model(client):
    cards = client.get("/v1/models").json()["data"]
    assert [(card["id"], card["task"], card["state"], card["max_model_len"]) for card in cards] == [
        (EMBEDDER, "embed", "ready", 256),
        (RERANKER, "rerank", "ready", 512),
        (MODEL_ID, "generate", "ready", 1024),
    ]
    assert client.get(f"/v1/models/{RERANKER}").json() == cards[1]
    assert client.get("/health").text.splitlines() == [f"{card['id']}: ready" for card in cards]
    assert client.get("/health_generate", params={"model": EMBEDDER}).text == f"{EMBEDDER}: ready\n"
    metrics = client.get("/metrics").text
    assert all(f'sglang:prompt_tokens_total{{model_name="{name}"}}' in metrics for name in CALLS)


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/messages", HELLO), ("/api/chat", {"messages": HELLO["messages"]}), ("/pause_generation", {})],
)
def test_an_unknown_name_is_refused_with_the_names_that_there_are(client, path, body):
    reply = client.post(path, json=body | {"model": "absent"})
    assert reply.status_code == 404 and RERANKER in reply.text


@pytest.mark.parametrize(
    ("path", "body", "model"),
    [
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}, MODEL_ID),
        ("/v1/messages", HELLO, MODEL_ID),
        ("/api/chat", {"messages": HELLO["messages"], "stream": False, "options": ONE_TOKEN}, MODEL_ID),
        ("/api/generate", {"prompt": "Hi", "stream": False, "options": ONE_TOKEN}, MODEL_ID),
        ("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 1}}, MODEL_ID),
        ("/api/embed", {"input": "one"}, EMBEDDER),
        ("/api/embeddings", {"prompt": "one"}, EMBEDDER),
        ("/encode", {"text": "one"}, EMBEDDER),
        ("/v1/rerank", CALLS[RERANKER][1], RERANKER),
        ("/classify", {"text": "one"}, RERANKER),
    ],
)
def test_every_dialect_chooses_by_name_or_by_kind(client, path, body, model):
    """The metrics tell which model worked, since not every reply does."""

    def counts():
        lines = client.get("/metrics").text.splitlines()
        return {line for line in lines if line.startswith("sglang:prompt_tokens_total")}

    for name in model, None:
        before = counts()
        client.post(path, json=body | {"model": name}).raise_for_status()
        assert [line.split('"')[1] for line in counts() - before] == [model]
    assert client.post(path, json=body | {"model": "absent"}).status_code == 404


def test_a_control_call_reaches_only_the_model_that_it_names(client):
    client.post("/pause_generation", json={"model": EMBEDDER}).raise_for_status()
    paused = [client.get("/is_paused", params={"model": name}).json()["is_paused"] for name in CALLS]
    chat = client.post("/v1/chat/completions", json=HELLO)
    client.post("/continue_generation", params={"model": EMBEDDER}).raise_for_status()
    assert paused == [False, True, False] and chat.json()["model"] == MODEL_ID


def test_grpc_chooses_by_kind_or_by_metadata(shared):
    address = shared.log().partition("grpc://")[2].split()[0]
    assert subprocess.check_output([sys.executable, "-c", _OVER_GRPC, address], text=True).split() == [
        "384",
        "NOT_FOUND",
    ]
