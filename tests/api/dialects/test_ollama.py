import math
import time
from datetime import datetime

import pytest

from tests.api.dialects.script import THOUGHT
from tests.api.dialects.wire import WEATHER, lines
from tests.api.helpers import COUNT, post
from tokenloom._api.ollama.keep_alive import idle_seconds

GREEDY = {"temperature": 0, "num_predict": 6}


def test_a_stream_is_the_default_and_has_each_call_whole(api):
    body = {
        "messages": [{"role": "user", "content": "Weather?"}],
        "tools": [{"function": WEATHER}],
        "logprobs": True,
    }
    *pieces, last = lines(api, "/api/chat", **body, keep_alive=-1)
    assert "".join(piece["message"].get("thinking", "") for piece in pieces) == THOUGHT
    (call,) = [call for piece in pieces for call in piece["message"].get("tool_calls", ())]
    assert call["function"] == {"index": 0, "name": "get_weather", "arguments": {"city": "Zürich"}}
    assert not any(piece["done"] for piece in pieces) and last["done"]
    logprobs = [entry for piece in (*pieces, last) for entry in piece.get("logprobs", ())]
    assert logprobs == post(api, "/api/chat", **body, stream=False)["logprobs"]
    assert len(logprobs) == last["eval_count"]


def test_a_call_that_is_cut_short_is_not_sent(api):
    body = {"messages": [{"role": "user", "content": "Weather?"}], "tools": [{"function": WEATHER}]}
    count = post(api, "/api/chat", **body, stream=False)["eval_count"]
    cut = post(api, "/api/chat", **body, stream=False, options={"num_predict": count - 10})
    assert cut["done_reason"] == "length" and "tool_calls" not in cut["message"]


def test_raw_leaves_the_template_out(api):
    reply = post(api, "/api/generate", prompt=COUNT, raw=True, options=GREEDY, stream=False)
    assert (reply["response"], reply["done_reason"]) == (" 6, 7,", "length")


def test_a_context_goes_before_the_next_prompt(api):
    first = post(api, "/api/generate", prompt="Greet me.", system="Be kind.", stream=False)
    second = post(api, "/api/generate", prompt="Again.", context=first["context"], stream=False)
    assert second["context"][: len(first["context"])] == first["context"]
    assert "Again." in post(api, "/detokenize", tokens=second["context"])["text"]


def test_a_seed_of_minus_one_is_random(api):
    body = {"prompt": "Hi", "options": {"seed": -1, "num_predict": 1}, "stream": False}
    assert post(api, "/api/generate", **body)["seed"] != post(api, "/api/generate", **body)["seed"]


def test_embeddings_are_those_of_openais_route(api):
    (expected,) = post(api, "/v1/embeddings", input="A cat.")["data"]
    assert post(api, "/api/embed", input="A cat.")["embeddings"] == [expected["embedding"]]
    assert api.post("/api/embed", json={"input": "a " * 999, "truncate": False}).status_code == 400


def test_num_ctx_cuts_what_is_embedded(api):
    replies = [post(api, "/api/embed", input="a " * 999, options={"num_ctx": limit}) for limit in (20, 8192)]
    assert [reply["prompt_eval_count"] for reply in replies] == [20, 256]


def test_num_ctx_ends_the_reply(api):
    reply = post(api, "/api/generate", prompt=COUNT, raw=True, options={"num_ctx": 20}, stream=False)
    assert (reply["prompt_eval_count"] + reply["eval_count"], reply["done_reason"]) == (20, "length")


def test_keep_alive_is_read_as_ollama_writes_it():
    given = None, 0, "0", "1h30m", "1.5s", "500ms", 90, -1, "-1m", 1e300
    assert list(map(idle_seconds, given)) == [None, 0, 0, 5400, 1.5, 0.5, 90, *[math.inf] * 3]


def test_keep_alive_says_when_a_model_leaves(api):
    def leaves():
        return {model["name"]: model["expires_at"] for model in api.get("/api/ps").json()["models"]}

    post(api, "/api/embed", input="A cat.", keep_alive="2h")
    assert abs(datetime.fromisoformat(leaves()["embed"]).timestamp() - time.time() - 7200) < 600
    for _ in range(2):  # the second finds it gone, and does not load it
        assert post(api, "/api/generate", model="embed", keep_alive=0)["done_reason"] == "unload"
        assert "embed" not in leaves()
    post(api, "/api/embed", input="A cat.")
    assert leaves()["embed"] == leaves()["rerank"]  # the server's own time again


def test_the_version_is_a_number_that_clients_can_compare(api):
    assert tuple(map(int, api.get("/api/version").json()["version"].split("."))) > (0, 6, 4)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"temprature": 0}}, "temprature"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"raw": True, "system": "Be kind."}, "system"),
        ({"context": [-1]}, "-1"),
        ({"options": {"num_ctx": 4}}, "num_ctx"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"shift": True}, "shift"),
    ],
)
def test_a_refusal_has_ollamas_shape(api, fields, cause):
    response = api.post("/api/generate", json={"prompt": "Hi", **fields})
    assert response.status_code == 400 and cause in response.json()["error"]
