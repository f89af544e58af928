"""One request gives the same tokens in every dialect, whole or streamed."""

import json

import pytest

from tests.api.dialects.wire import CITY, lines, named_events
from tests.api.helpers import events, post

TOOL = {"name": "locate", "description": "Finds a city.", "parameters": CITY}
SYSTEM, QUESTION, THOUGHT, AGAIN = "Be brief.", "Where is Oslo?", "Let me see.", "Tell me more."
ARGUMENTS = {"city": "Oslo"}
OPTIONS = {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "seed": 7, "return_receipt": True}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def bodies(schema):
    call = {"name": "locate", "arguments": json.dumps(ARGUMENTS)}
    use = {"type": "tool_use", "id": "c1", "name": "locate", "input": ARGUMENTS}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Norway"}
    start = [say("system", SYSTEM), say("user", QUESTION)]
    chat = {
        "messages": [
            *start,
            say("assistant", None, reasoning_content=THOUGHT, tool_calls=[{"id": "c1", "function": call}]),
            say("tool", "Norway", tool_call_id="c1"),
            say("user", AGAIN),
        ],
        "tools": [{"type": "function", "function": TOOL}],
        "max_tokens": 12,
    }
    responses = {
        "instructions": SYSTEM,
        "input": [
            say("user", [{"type": "input_text", "text": QUESTION}]),
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
            {"type": "function_call", "call_id": "c1", **call},
            {"type": "function_call_output", "call_id": "c1", "output": "Norway"},
            say("user", AGAIN),
        ],
        "tools": [{"type": "function", **TOOL, "strict": False}],
        "max_output_tokens": 12,
    }
    messages = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: 1"},
            {"type": "text", "text": SYSTEM},
        ],
        "messages": [
            say("user", QUESTION),
            say("assistant", [{"type": "thinking", "thinking": THOUGHT, "signature": ""}, use]),
            say("user", [result, {"type": "text", "text": AGAIN, "cache_control": {"type": "ephemeral"}}]),
        ],
        "tools": [{"name": "locate", "description": TOOL["description"], "input_schema": CITY}],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "max_tokens": 12,
    }
    ollama = {
        "messages": [
            *start,
            say(
                "assistant", "", thinking=THOUGHT, tool_calls=[{"function": call | {"arguments": ARGUMENTS}}]
            ),
            say("tool", "Norway", tool_name="locate"),
            say("user", AGAIN),
        ],
        "tools": chat["tools"],
        "options": OPTIONS | {"num_predict": 12, "num_ctx": 4096},
    }
    if schema:
        chat |= {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            "think_first": True,
        }
        responses["text"] = {"format": {"type": "json_schema", "name": "city", "schema": schema}}
        messages["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        ollama["format"] = schema
    return [
        {"model": "chat", **body}
        for body in (chat | OPTIONS, responses | OPTIONS, messages | OPTIONS, ollama)
    ]


@pytest.mark.parametrize("schema", [None, CITY], ids=["free", "schema"])
def test_every_dialect_gives_the_same_receipt(api, schema):
    chat, responses, messages, ollama = bodies(schema)
    expected = post(api, "/v1/chat/completions", **chat, return_token_ids=True)
    receipt = expected["choices"][0]["receipt"]
    prompt = post(api, "/detokenize", tokens=expected["prompt_token_ids"])["text"]
    assert all(text in prompt for text in (SYSTEM, QUESTION, THOUGHT, "Norway", AGAIN, TOOL["description"]))
    assert len(expected["choices"][0]["token_ids"]) > 4

    assert events(api, "/v1/chat/completions", **chat)[-1]["choices"][0]["receipt"] == receipt
    replies = [
        post(api, "/v1/responses", **responses),
        named_events(api, "/v1/responses", **responses)[-1]["response"],
        post(api, "/v1/messages", **messages),
        named_events(api, "/v1/messages", **messages)[-2],
        post(api, "/api/chat", **ollama, stream=False),
        lines(api, "/api/chat", **ollama)[-1],
    ]
    for reply in replies:
        assert (reply["receipt"], reply["system_fingerprint"]) == (receipt, expected["system_fingerprint"])


def test_only_on_request_are_the_oldest_turns_dropped_and_no_more_than_need_be(api):
    turns = [[say("user", f"Question {n}. " + "word " * 400), say("assistant", "Yes.")] for n in range(6)]
    first, last = say("system", SYSTEM), say("user", "Greet me.")
    whole, kept = ([first, *(one for turn in turns[start:] for one in turn), last] for start in (0, 4))
    options = {"seed": 1, "max_tokens": 1, "return_receipt": True}
    expected = post(api, "/v1/responses", input=kept, **options)["receipt"]
    for given in whole, kept:
        assert post(api, "/v1/responses", input=given, truncation="auto", **options)["receipt"] == expected
    assert lines(api, "/api/chat", messages=whole, truncate=True, options=options)[-1]["receipt"] == expected
    assert api.post("/v1/responses", json={"input": whole}).status_code == 400
    assert api.post("/api/chat", json={"messages": whole}).status_code == 400
    assert api.post("/v1/responses", json={"input": "word " * 2000, "truncation": "auto"}).status_code == 400


def test_every_dialect_names_a_keyword_that_it_relaxed(api):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    chat, responses, messages, ollama = bodies(schema)
    replies = [
        post(api, "/v1/chat/completions", **chat),
        events(api, "/v1/chat/completions", **chat)[0],
        post(api, "/v1/completions", prompt="A list:", guided_json=schema, max_tokens=1),
        post(api, "/v1/responses", **responses),
        post(api, "/v1/messages", **messages),
        post(api, "/api/chat", **ollama, stream=False),
    ]
    loose = {"guided_json": schema, "max_new_tokens": 1}
    replies += [each["meta_info"] for each in post(api, "/generate", text=["A", "B"], sampling_params=loose)]
    assert [reply["relaxed_keywords"] for reply in replies] == [["uniqueItems"]] * len(replies)

    chat["response_format"]["json_schema"]["strict"] = responses["text"]["format"]["strict"] = True
    for path, body in ("/v1/chat/completions", chat), ("/v1/responses", responses):
        refused = api.post(path, json=body)
        assert refused.status_code == 400 and "uniqueItems" in refused.text


def test_every_dialect_turns_thinking_off_and_on(api):
    user = {"messages": [say("user", "Greet me.")]}

    def counts(is_on):
        effort, kind = ("low", "adaptive") if is_on else ("none", "disabled")
        return {
            post(api, "/v1/chat/completions", **user, reasoning_effort=effort)["usage"]["prompt_tokens"],
            post(api, "/v1/responses/input_tokens", input="Greet me.", reasoning={"effort": effort})[
                "input_tokens"
            ],
            post(api, "/v1/messages/count_tokens", **user, thinking={"type": kind})["input_tokens"],
            post(api, "/api/chat", **user, think=is_on, stream=False)["prompt_eval_count"],
        }

    (on,), (off,) = counts(True), counts(False)
    assert on < off  # the template then writes an empty thought


def test_every_dialect_counts_the_tokens_of_a_thought(api, saying):
    thought = "<think>Hmm, yes.</think>"
    options, expected = saying(f"{thought}Yes."), len(saying(thought)["custom_params"]["tokens"])
    user = {"messages": [say("user", "Well?")], **options}
    chat = events(api, "/v1/chat/completions", **user, stream_options={"include_usage": True})[-1]
    assert [
        post(api, "/v1/chat/completions", **user, n=2)["usage"]["completion_tokens_details"][
            "reasoning_tokens"
        ]
        / 2,
        chat["usage"]["completion_tokens_details"]["reasoning_tokens"],
        post(api, "/v1/responses", input="Well?", **options)["usage"]["output_tokens_details"][
            "reasoning_tokens"
        ],
        post(api, "/v1/messages", **user)["usage"]["output_tokens_details"]["thinking_tokens"],
    ] == [expected] * 4


def test_every_dialect_reports_a_failure_in_the_middle_of_a_stream(api):
    failing = {"custom_params": {"tokens": [1000] * 8 + [10**9]}}  # the processor raises at the last
    user = {"messages": [say("user", "Well?")]}
    failed = named_events(api, "/v1/responses", input="Well?", **failing)[-1]
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert "IndexError" in failed["response"]["error"]["message"]
    assert "IndexError" in named_events(api, "/v1/messages", **user, **failing)[-1]["error"]["message"]
    assert "IndexError" in lines(api, "/api/chat", **user, options=failing)[-1]["error"]
