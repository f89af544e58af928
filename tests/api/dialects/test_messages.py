import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.api.dialects.script import CALL, THOUGHT
from tests.api.dialects.wire import CITY, named_events
from tests.api.helpers import post

PATH = "/v1/messages"
TOOLS = [{"name": "locate", "input_schema": CITY}]


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def prompt_of(api, **body):
    receipt = post(api, PATH, **body, max_tokens=1, return_receipt=True)["receipt"]
    return post(api, "/detokenize", tokens=receipt["prompt_ids"], skip_special_tokens=False)["text"]


def test_blocks_open_and_close_in_order_and_fit_anthropics_types(api, saying):
    body = {**user("Go."), "tools": [{"name": "get_weather", "input_schema": CITY}], "max_tokens": 200}
    body |= saying(f"<think>{THOUGHT}</think>One moment.{CALL}")
    events = named_events(api, PATH, **body)
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    kinds = [(event["type"], event.get("index")) for event in events]
    blocks = [(f"content_block_{step}", index) for index in range(3) for step in ("start", "delta", "stop")]
    assert list(dict.fromkeys(kinds)) == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    whole = Message.model_validate(post(api, PATH, **body))
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use"]
    assert (whole.stop_reason, whole.usage.output_tokens) == (
        "tool_use",
        events[-2]["usage"]["output_tokens"],
    )


def test_stop_reasons(api):
    stopped = post(api, PATH, **user("Greet me."), stop_sequences=["lo"])
    assert (stopped["content"][0]["text"], stopped["stop_reason"], stopped["stop_sequence"]) == (
        "Hel",
        "stop_sequence",
        "lo",
    )
    assert post(api, PATH, **user("Greet me."), max_tokens=1)["stop_reason"] == "max_tokens"


def test_a_budget_closes_the_thought_before_a_forced_call(api, saying):
    body = {**user("Where?"), "tools": TOOLS, "tool_choice": {"type": "tool", "name": "locate"}}
    body |= saying("<think>One two three four five six seven eight") | {"temperature": 0}
    thought, call = post(api, PATH, **body, thinking={"type": "enabled", "budget_tokens": 3})["content"]
    assert thought["thinking"].startswith("One") and "five" not in thought["thinking"]
    assert call["name"] == "locate"


def test_a_last_message_of_the_assistant_is_continued(api):
    messages = [
        *user("Count.")["messages"],
        {"role": "assistant", "content": [{"type": "text", "text": "1, 2,"}]},
    ]
    assert prompt_of(api, messages=messages).endswith("assistant\n1, 2,")


def test_the_text_of_every_kind_of_block_reaches_the_prompt(api):
    blocks = [
        {
            "type": "tool_result",
            "tool_use_id": "a",
            "is_error": True,
            "content": [{"type": "text", "text": "alpha"}],
        },
        {
            "type": "document",
            "title": "beta",
            "source": {"type": "text", "media_type": "text/plain", "data": "gamma"},
        },
        {
            "type": "search_result",
            "source": "delta",
            "title": "zeta",
            "content": [{"type": "text", "text": "theta"}],
        },
    ]
    prompt = prompt_of(
        api, **user(blocks), system=[{"type": "text", "text": text} for text in ("iota", "kappa")]
    )
    assert all(
        word in prompt
        for word in ["Error:", "alpha", "beta", "gamma", "delta", "zeta", "theta", "iota", "kappa"]
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        (user([{"type": "document", "source": {"type": "base64", "data": ""}}]), "document"),
        (user([{"type": "tool_use", "id": "a", "name": "b"}]), "tool_use"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"temprature": 1}, "temprature"),
    ],
)
def test_a_refusal_has_anthropics_shape(api, fields, cause):
    response = api.post(f"{PATH}?beta=true", json={**user("Hi"), "stream": True, **fields})
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert cause in body["error"]["message"]
