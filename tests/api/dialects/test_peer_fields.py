"""Fields that clients of other servers send."""

import json

import pytest

from tests.api.dialects.wire import CITY, WEATHER
from tests.api.helpers import COUNT, HI, events, post, refusal

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
LONG = "A word or two. " * 200


def tokens(api, path, **fields):
    body = {"messages": HI} if path == CHAT else {"prompt": "a a a a"}
    limit = {} if fields.keys() & {"n_predict", "max_new_tokens", "max_tokens"} else {"max_tokens": 5}
    return post(api, path, **body, **limit, seed=4, return_token_ids=True, **fields)["choices"][0][
        "token_ids"
    ]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"guided_json": CITY}, SCHEMA),
        ({"guided_json": json.dumps(CITY)}, SCHEMA),
        ({"structured_outputs": {"json": CITY, "regex": None}}, SCHEMA),
        ({"json_schema": CITY}, SCHEMA),
        ({"response_format": {"type": "json_object", "schema": CITY}}, SCHEMA),
        ({"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}),
        ({"guided_regex": "[x-z]+"}, {"regex": "[x-z]+"}),
        ({"structured_outputs": {"choice": ["a.b", "c|d"]}}, {"regex": r"a\.b|c\|d"}),
        ({"grammar": 'root ::= "yes"'}, {"ebnf": 'root ::= "yes"'}),
        ({"repeat_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"n_predict": 2}, {"max_tokens": 2}),
        ({"logit_bias": [[300, 50]]}, {"logit_bias": {"300": 50}}),
    ],
)
def test_a_peers_spelling_means_what_ours_does(api, theirs, ours):
    assert tokens(api, COMPLETIONS, **theirs) == tokens(api, COMPLETIONS, **ours) != tokens(api, COMPLETIONS)


def test_what_cannot_change_a_reply_does_not(http):
    idle = {"store": True, "top_k": 0, "cache_prompt": True, "grammar": "", "typical_p": 1.0, "mirostat": 0}
    assert tokens(http, CHAT, **idle, reasoning_effort="high", verbosity="low") == tokens(http, CHAT)


def test_two_spellings_may_not_disagree(api):
    assert "n_predict" in refusal(api.post(CHAT, json={"messages": HI, "max_tokens": 1, "n_predict": 2}))


def test_minus_one_lifts_the_default_limit(api, saying):
    words = saying("1 " * 40)
    assert [len(tokens(api, COMPLETIONS, max_tokens=limit, **words)) for limit in (None, -1)] == [64, 81]


def test_allowed_tools_limit_a_forced_call(api):
    tools = [{"type": "function", "function": function} for function in (WEATHER, {"name": "wait"})]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    reply = post(api, CHAT, messages=HI, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "wait"


def test_prompt_logprobs_are_those_of_echo(api):
    body = {"prompt": COUNT, "max_tokens": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (echoed,) = post(api, COMPLETIONS, **body, echo=True, logprobs=2)["choices"]
    (choice,) = post(api, COMPLETIONS, **body, prompt_logprobs=2, logprobs=0)["choices"]
    first, *others = choice["prompt_logprobs"]
    as_echo = [{f"token_id:{id}": one["logprob"] for id, one in entry.items()} for entry in others]
    assert [first, *as_echo] == echoed["logprobs"]["top_logprobs"][:-1]
    for entry, own in zip(others, choice["prompt_token_ids"][1:], strict=True):
        best_first = sorted(entry.values(), key=lambda one: -one["logprob"])
        assert str(own) in entry and [one["rank"] for one in best_first] == [1, 2, 3][: len(entry)]
    assert [len(entry) for entry in choice["logprobs"]["top_logprobs"]] == [1]

    chat = post(api, CHAT, messages=HI, max_tokens=1, prompt_logprobs=0)
    assert (
        len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"] and not chat["choices"][0]["logprobs"]
    )


def test_streamed_token_ids_add_up(api):
    first, *rest = events(api, CHAT, messages=HI, max_tokens=5, seed=4, return_token_ids=True)
    assert first["prompt_token_ids"] == post(api, "/tokenize", messages=HI)["tokens"]
    assert [id for chunk in rest for id in chunk["choices"][0].get("token_ids", ())] == tokens(api, CHAT)


def test_usage_counts_a_predictions_tokens(api):
    body = {"prompt": COUNT, "max_tokens": 12, "temperature": 0}
    plain = post(api, COMPLETIONS, **body)
    predicted = post(
        api, COMPLETIONS, **body, prediction={"type": "content", "content": plain["choices"][0]["text"]}
    )
    assert "completion_tokens_details" not in plain["usage"]
    assert predicted["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] >= 10


def test_a_prompt_that_is_too_long_has_openais_code_or_is_cut(api):
    for path, body in (
        (COMPLETIONS, {"prompt": LONG * 2}),
        (CHAT, {"messages": [{"role": "user", "content": LONG * 2}]}),
    ):
        error = api.post(path, json=body).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith("This model's maximum context length is 1024 tokens")
        assert post(api, path, **body, truncate_prompt_tokens=9, max_tokens=1)["usage"]["prompt_tokens"] == 9
    assert api.post("/generate", json={"text": LONG * 2}).json()["error"]["code"] == 400


def test_the_flag_cuts_inputs_unless_the_request_objects(api):
    def count(**fields):
        return post(api, "/v1/embeddings", input=["A cat.", LONG], **fields)["usage"]["prompt_tokens"]

    assert (count(), count(truncate_prompt_tokens=20)) == (5 + 256, 5 + 20)
    assert "Input 1" in refusal(
        api.post("/v1/embeddings", json={"input": ["A cat.", LONG], "truncate": False})
    )


def test_input_type_chooses_a_prompt_if_the_model_has_one(api):
    def vector(text, **fields):
        return post(api, "/v1/embeddings", input=text, **fields)["data"][0]["embedding"]

    assert vector("A cat.", input_type="search_query") == vector("query: A cat.")
    assert vector("A cat.", input_type="passage") == vector("A cat.")


def test_documents_may_be_objects_and_be_cut(api):
    def scores(documents, **fields):
        results = post(api, "/rerank", query="Paris?", documents=documents, **fields)["results"]
        return [result["relevance_score"] for result in results]

    book = {"title": "Paris", "body": "A city.", "year": 1}
    assert scores([book], rank_fields=["title", "body"]) == scores(["title: Paris\nbody: A city."])
    assert scores(["Paris is a city in France."], max_tokens_per_doc=4) == scores(
        [{"text": "Paris is a city"}]
    )
    assert "rank_fields" in refusal(api.post("/v2/rerank", json={"query": "a", "documents": [book]}))
