import json
import random

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.dialects.script import ANSWER, CALL, THOUGHT
from tests.api.dialects.wire import KEYS, WEATHER, named_events
from tests.api.helpers import post, refusal
from tokenloom._api.openai.responses import store
from tokenloom._api.openai.responses.items import Item
from tokenloom._protocol.errors import RequestError

PATH = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER}]


def checked_stream(api, **body):
    """The response, once its events fit OpenAI's types and add up to it."""
    events = named_events(api, PATH, **body)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1]["response"]
    for index, item in enumerate(response["output"]):
        added, *between, done = [event for event in events if event.get("output_index") == index]
        assert (added["item"]["id"], done["item"]) == (item["id"], item)
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in between) == text
    return response


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_thought_a_message_and_calls_are_items(api, saying):
    words = saying(f"<think>{THOUGHT}</think>One moment.\n{CALL}\n{CALL}") | {"max_output_tokens": 200}
    for response in (
        checked_stream(api, input="Go.", tools=TOOLS, **words),
        post(api, PATH, input="Go.", tools=TOOLS, **words),
    ):
        thought, message, first, second = response["output"]
        assert (thought["content"][0]["text"], message["content"][0]["text"].strip()) == (
            THOUGHT,
            "One moment.",
        )
        assert json.loads(first["arguments"]) == json.loads(second["arguments"]) == {"city": "Zürich"}
        assert first["call_id"] != second["call_id"] and response["status"] == "completed"


def test_custom_tools_take_free_text_and_namespaces_come_back(api, saying):
    patch = '*** Begin Patch\n+print("é")\n'
    lark = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "patch", "format": lark},
        {"type": "namespace", "name": "sky", "description": "", "tools": TOOLS},
    ]
    words = saying(calling("patch", input=patch) + calling("sky__get_weather", city="Oslo"))
    response = checked_stream(api, input="Go.", tools=tools, max_output_tokens=200, **words)
    custom, function = response["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", patch)
    assert (function["namespace"], function["name"]) == ("sky", "get_weather")
    assert response["relaxed_keywords"] == ["format"]

    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Patched."}
    later = post(
        api,
        PATH,
        input=[result],
        previous_response_id=response["id"],
        max_output_tokens=1,
        return_receipt=True,
    )
    prompt = post(api, "/detokenize", tokens=later["receipt"]["prompt_ids"])["text"]
    assert all(text in prompt for text in ("Begin Patch", "sky__get_weather", "Patched."))


def test_a_custom_tool_is_held_to_its_regex(api):
    tool = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": "7|[0-3]{4}"},
    }
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "pin"}]}
    other = {"type": "function", "name": "other"}
    body = {"tools": [other, tool], "tool_choice": choice, "parallel_tool_calls": False, "temperature": 0}
    (call,) = post(api, PATH, input="A PIN, please.", reasoning={"effort": "none"}, **body)["output"]
    assert call["input"] == "7" or (len(call["input"]) == 4 and set(call["input"]) <= set("0123"))


def test_every_way_to_send_a_turn_back_gives_one_prompt(api):
    question = {"role": "user", "content": "Weather?"}
    first = post(api, PATH, input=[question], tools=TOOLS, include=["reasoning.encrypted_content"])
    thought, call = first["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "sunny"}
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    references = [{"type": "item_reference", "id": thought["id"]}, {"id": call["id"]}]
    ways = [{"input": [question, *turn, result]} for turn in (first["output"], [sealed, call], references)]
    ways.append({"input": [result], "previous_response_id": first["id"]})
    replies = [post(api, PATH, tools=TOOLS, return_receipt=True, seed=1, **way) for way in ways]
    assert all(reply["receipt"] == replies[0]["receipt"] for reply in replies)
    assert replies[0]["output"][0]["content"][0]["text"] == ANSWER
    assert THOUGHT in post(api, "/detokenize", tokens=replies[0]["receipt"]["prompt_ids"])["text"]


def test_instructions_are_not_carried_over(api):
    told, plain = (post(api, PATH, input="Greet me.", instructions=text) for text in ("Be kind.", None))
    counts = [post(api, f"{PATH}/input_tokens", previous_response_id=one["id"]) for one in (told, plain)]
    assert counts[0] == counts[1]


def test_only_its_own_caller_reads_a_response(api):
    own = post(api, PATH, input="Greet me.")
    bob = {"x-api-key": KEYS["bob"]}
    for attempt in (
        api.get(f"{PATH}/{own['id']}", headers=bob),
        api.delete(f"{PATH}/{own['id']}", headers=bob),
        api.post(PATH, json={"input": "Hi", "previous_response_id": own["id"]}, headers=bob),
        api.post(PATH, json={"input": [{"id": own["output"][0]["id"]}]}, headers=bob),
        api.get(f"{PATH}/{post(api, PATH, input='Greet me.', store=False)['id']}"),
    ):
        assert "not found" in refusal(attempt, 404)
    assert api.get(f"{PATH}/{own['id']}").json() == own


def test_deleting_a_response_leaves_the_items_of_the_one_before(api):
    first = post(api, PATH, input="Greet me.")
    second = post(api, PATH, input="Again.", previous_response_id=first["id"])
    assert api.delete(f"{PATH}/{second['id']}").json()["deleted"]
    assert post(api, f"{PATH}/input_tokens", input=[{"id": first["output"][0]["id"]}])["input_tokens"]
    assert "not found" in refusal(api.post(PATH, json={"input": [{"id": second["output"][0]["id"]}]}), 404)


def test_prewarming_generates_nothing(api):
    response = post(api, PATH, input="Greet me.", prompt_cache_options={"prewarm": True})
    assert (response["output"], response["usage"]["output_tokens"]) == ([], 0)


def test_a_reply_that_is_cut_short_is_incomplete(api):
    response = checked_stream(api, input="Greet me.", max_output_tokens=1)
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_logprobs_are_those_of_the_message(api, saying):
    body = {"input": "Well?", "top_logprobs": 2, **saying("<think>Hmm.</think>Yes, it is")}
    streamed, whole = (
        reply["output"][1]["content"][0]["logprobs"]
        for reply in (checked_stream(api, **body), post(api, PATH, **body))
    )
    assert streamed == whole and len(whole[0]["top_logprobs"]) == 2
    assert "".join(entry["token"] for entry in whole) == "Yes, it is<|im_end|>"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "mcp"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"type": "computer_call_output", "output": {}}]}, "computer_call_output"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}, "file_id"),
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"n": 2}, "n is not"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
    ],
)
def test_what_we_lack_is_refused_by_name(api, fields, cause):
    assert cause in refusal(api.post(PATH, json={"input": "Hi", "stream": True, **fields}))


def test_the_store_keeps_the_latest_responses_that_fit(monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 20_000)
    monkeypatch.setattr(store, "MAX_RESPONSES", 8)
    draw, kept, sizes, histories = random.Random(0), store.Store(), {}, {}

    def has(find, *arguments):
        try:
            return bool(find(*arguments))
        except RequestError:
            return False

    for number in range(150):
        new = Item(id=f"item{number}", role="user", content="x" * draw.choice([1, 100, 3000]))
        parent = draw.choice([None, *sizes])
        if not has(kept.history, parent, [new]):
            continue
        name, history = f"r{number}", kept.history(parent, [new])
        kept.add({"id": name}, history)
        size = len(f'{{"id":"{name}"}}') + sum(item.size for item in history)
        if size <= 20_000:
            sizes[name], histories[name] = size, [*histories.get(parent, ()), new]
        while sum(sizes.values()) > 20_000 or len(sizes) > 8:
            del sizes[next(iter(sizes))]
        assert [one for one in histories if has(kept.response, one)] == list(sizes)
        for one in sizes:
            assert [item.item() for item in kept.history(one, [])] == histories[one]
        held = {item.id for one in sizes for item in histories[one]}
        assert {
            id for id in (f"item{n}" for n in range(number + 1)) if has(kept.history, None, [Item(id=id)])
        } == held
