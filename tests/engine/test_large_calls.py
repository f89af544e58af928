"""Lists of conversations, thousands of prompts, and other servers' spellings."""

import json

import pytest

from tests.release import checkpoints
from tests.release.replies import SCHEMA, SHORT, open_engine
from tokenloom import RequestError

REPLY = {"max_new_tokens": 8, "seed": 1}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with open_engine(checkpoints.save(tmp_path_factory.mktemp("calls") / "llama", "llama")) as engine:
        yield engine


def said(text):
    return [{"role": "user", "content": text}]


def test_a_list_of_conversations_gets_each_ones_replies(tiny):
    together = tiny.chat([said("a"), said("b")], n=2, rid="both", **REPLY)
    alone = [reply for text in "ab" for reply in tiny.chat(said(text), n=2, **REPLY)]
    assert [reply.token_ids for reply in together] == [reply.token_ids for reply in alone]
    assert [(reply.index, reply.rid) for reply in together[1:3]] == [(1, "both_0"), (2, "both_1")]
    with pytest.raises(RequestError, match="Conversation 1: "):
        tiny.chat([said("a"), [{"content": "b"}]])


def test_a_chat_takes_a_response_format(tiny):
    wanted = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": SCHEMA}}
    [reply] = tiny.chat(said("a"), response_format=wanted, max_new_tokens=99, seed=1)
    assert json.loads(reply.text).keys() == {"name", "on"} and not reply.relaxed_keywords
    wanted["json_schema"]["schema"] = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    assert tiny.chat(said("a"), response_format=wanted, **REPLY)[0].relaxed_keywords == ("uniqueItems",)
    wanted["json_schema"]["strict"] = True
    with pytest.raises(RequestError, match="uniqueItems"):
        tiny.chat(said("a"), response_format=wanted)


def test_five_thousand_prompts_are_answered_and_a_long_one_is_named(tiny):
    prompts = [[6 + index % 200] for index in range(5000)]
    replies = tiny.generate(prompts, max_new_tokens=1, temperature=0)
    assert [reply.prompt_ids for reply in replies] == prompts
    prompts[4500] = [7] * 600
    with pytest.raises(RequestError, match="Prompt 4500: The prompt has 600 tokens"):
        tiny.generate(prompts)


def test_other_servers_spellings_give_the_same_reply(tiny):
    [theirs] = tiny.generate(SHORT, guided_regex="[a-z]+", repeat_penalty=1.5, n_predict=8, top_k=0, seed=1)
    [ours] = tiny.generate(SHORT, regex="[a-z]+", repetition_penalty=1.5, **REPLY)
    assert theirs.token_ids == ours.token_ids
    with pytest.raises(RequestError, match="also given"):
        tiny.generate(SHORT, n_predict=1, **REPLY)
