import asyncio
import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.api.helpers import HI, events, forced, post, refusal
from tests.frontend.chat.checkpoints import NOW, WEATHER
from tests.support import MODEL_ID

CALL = '<tool_call>\n{"name": "weather", "arguments": {"a":{"b":1}}}\n</tool_call>'


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=4)


class Household(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or []]


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture
def both_ways(client):
    """The first choice, after checking that the SDK joins the stream into the same."""

    def run(messages=HI, extra=None, **options):
        options = {"model": MODEL_ID, "temperature": 0, "max_tokens": 80, "extra_body": extra, **options}
        (whole,) = client.chat.completions.create(messages=messages, **options).choices
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(messages=messages, **options, stream=True):
            state.handle_chunk(chunk)
        (joined,) = state.current_completion_snapshot.choices
        assert (joined.message.content or "") == (whole.message.content or "")
        assert calls_of(joined.message) == calls_of(whole.message)
        assert all(
            call.id for call in (*(joined.message.tool_calls or ()), *(whole.message.tool_calls or ()))
        )
        assert (joined.finish_reason, joined.logprobs) == (whole.finish_reason, whole.logprobs)
        return whole

    return run


def test_replies_and_chunks_have_the_sdks_shape(http):
    body = {"messages": HI, "max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    reply = ChatCompletion.model_validate(post(http, "/v1/chat/completions", **body))
    assert reply.usage.prompt_tokens == post(http, "/tokenize", messages=HI)["count"]
    streamed = events(
        http, "/v1/chat/completions", **body, n=2, ignore_eos=True, stream_options={"include_usage": True}
    )
    *chunks, last = map(ChatCompletionChunk.model_validate, streamed)
    assert last.choices == [] and last.usage.completion_tokens == 6
    for index in (0, 1):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")


def test_a_chat_ends_with_the_models_turn(both_ways):
    choice = both_ways([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in choice.message.content and "<|" not in choice.message.content
    assert (choice.finish_reason, choice.matched_stop) == ("stop", 2)


def test_logprobs_spell_the_reply(both_ways):
    choice = both_ways(logprobs=True, top_logprobs=3, extra=forced("Hi 🦉"))
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "Hi 🦉"
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_the_final_message_can_be_continued(both_ways):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    assert both_ways(messages, {"continue_final_message": True}, max_tokens=3).message.content == " 5,"


def test_the_async_client_streams_and_parses(server, both_ways):
    async def talk():
        options = {"model": MODEL_ID, "messages": HI, "temperature": 0, "max_tokens": 80}
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
            chunks = await sdk.chat.completions.create(**options, stream=True)
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
            parsed = await sdk.chat.completions.parse(**options, response_format=Pet)
            async with sdk.chat.completions.stream(
                **options, tools=[openai.pydantic_function_tool(Pet)], tool_choice=named("Pet")
            ) as stream:
                called = await stream.get_final_completion()
        return text, parsed.choices[0].message, called.choices[0].message

    text, parsed, called = asyncio.run(talk())
    assert text == both_ways().message.content
    assert isinstance(parsed.parsed, Pet) and isinstance(called.tool_calls[0].function.parsed_arguments, Pet)


def test_parse_returns_a_nested_pydantic_model(client):
    reply = client.chat.completions.parse(model=MODEL_ID, messages=HI, response_format=Household, seed=1, n=3)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Household] * 3


def test_json_object_gives_an_object(both_ways):
    messages = [{"role": "user", "content": 'Repeat this JSON: {"ok": true}'}]
    assert isinstance(
        json.loads(both_ways(messages, response_format={"type": "json_object"}).message.content), dict
    )


def test_a_stop_token_cannot_end_json_early(http):
    (word,) = post(http, "/tokenize", prompt="cat")["tokens"]
    schema = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 9}}, "required": ["a"]}
    reply = post(
        http,
        "/v1/chat/completions",
        messages=HI,
        temperature=0,
        response_format={
            "type": "json_schema",
            "json_schema": {"schema": {**schema, "additionalProperties": False}},
        },
        stop_token_ids=[word],
        logit_bias={word: 100},
    )
    assert reply["choices"][0]["finish_reason"] == "stop"
    jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), schema)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("json_schema", "cause"),
    [
        ({"schema": {"type": "string", "pattern": "(["}}, "pattern"),
        ({"name": "misplaced", "type": "object"}, "schema"),
        ({"schema": {"$ref": "#/$defs/nothing"}}, "$ref"),
        ({"schema": {"not": {}}}, "not"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(http, json_schema, cause, stream):
    body = {
        "messages": HI,
        "stream": stream,
        "response_format": {"type": "json_schema", "json_schema": json_schema},
    }
    assert cause in refusal(http.post("/v1/chat/completions", json=body))


def test_a_tool_with_a_bad_schema_is_refused_when_it_is_forced(http):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"$ref": "#/nothing"}}}
    body = {"messages": HI, "tools": [tool], "tool_choice": "required"}
    assert "nothing" in refusal(http.post("/v1/chat/completions", json=body))


@pytest.mark.parametrize("stop", [None, "}}x"])
def test_parallel_calls_follow_the_content(both_ways, stop):
    text = f'Wait.\n{CALL}\n<tool_call>{{"name": "now"}}</tool_call>'
    choice = both_ways(tools=[WEATHER, NOW], stop=stop, max_tokens=200, extra=forced(text))
    assert calls_of(choice.message) == [("weather", '{"a":{"b":1}}'), ("now", "{}")]
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")


def test_tool_choice_none_parses_nothing(both_ways):
    choice = both_ways(tools=[WEATHER], tool_choice="none", extra=forced(CALL))
    assert (choice.message.content, choice.message.tool_calls) == (CALL, None)


def test_a_named_tool_without_parameters_gets_empty_arguments(both_ways):
    choice = both_ways(tools=[WEATHER, NOW], tool_choice=named("now"))
    assert (calls_of(choice.message), choice.message.content) == ([("now", "{}")], None)


def test_a_required_call_is_valid_and_can_be_sent_back(client, both_ways):
    question = [{"role": "user", "content": "How warm is Oslo?"}]
    choice = both_ways(question, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False)
    (call,) = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
    history = [*question, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "9 C"}]
    answer = client.chat.completions.create(model=MODEL_ID, messages=history, tools=[WEATHER], max_tokens=1)
    assert answer.usage.completion_tokens == 1


def test_a_call_cut_short_reports_length(both_ways):
    assert both_ways(tools=[WEATHER], tool_choice="required", max_tokens=20).finish_reason == "length"


def test_one_text_part_is_the_plain_string(http):
    def ids(content):
        return post(http, "/tokenize", messages=[{"role": "user", "content": content}])["tokens"]

    assert ids([{"type": "text", "text": "Hi"}]) == ids("Hi")
