"""The grammars of tool calls, run by the worker's own compiler over real tokens."""

import functools

import pytest

from tests.frontend.chat.checkpoints import (
    HERMES_TEMPLATE,
    LLAMA_TEMPLATE,
    MISTRAL_TEMPLATE,
    NOW,
    WEATHER,
    conversation,
    make_checkpoint,
    open_chat,
)
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._frontend.chat.formats import HERMES, LLAMA3, MISTRAL, MISTRAL_NAME_FIRST
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams

HERMES_MARKERS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
FAMILIES = {
    "hermes-spelled": (HERMES, HERMES_TEMPLATE, (), False),
    "hermes-tokens": (HERMES, HERMES_TEMPLATE, HERMES_MARKERS, False),
    "llama3": (LLAMA3, LLAMA_TEMPLATE, ("<|python_tag|>",), True),
    "mistral": (MISTRAL, MISTRAL_TEMPLATE, ("[TOOL_CALLS]",), True),
    "mistral-name-first": (
        MISTRAL_NAME_FIRST,
        MISTRAL_TEMPLATE + "{# [ARGS] #}",
        ("[TOOL_CALLS]", "[ARGS]"),
        True,
    ),
}
GOOD, BAD, EMPTY = ("weather", '{"city": "Oslo"}'), ("weather", '{"city": 1}'), ("now", "{}")
SCHEMA = '{"type": "array", "items": {"type": "integer"}}'


class Family:
    def __init__(self, model_dir, folder, name):
        self.form, template, markers, special = FAMILIES[name]
        make_checkpoint(model_dir, folder, template, markers=markers, special=special)
        self.chat = open_chat(folder)
        self.tokenizer = Tokenizer(folder)
        self.compiler = GrammarCompiler(str(folder), 49152, [2])

    def prepare(self, schema=None, tools=(WEATHER, NOW), **options):
        settings = GenerationRequest(sampling=SamplingParams(json_schema=schema))
        return self.chat.prepare(conversation(tools=tools, **options), settings)

    def allows(self, text, **options):
        matcher, _ = self.compiler.matcher(self.prepare(**options).request.grammar)
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.fixture(scope="module")
def family_named(model_dir, tmp_path_factory):
    return functools.cache(lambda name: Family(model_dir, tmp_path_factory.mktemp(name), name))


@pytest.fixture(params=FAMILIES)
def family(family_named, request):
    return family_named(request.param)


def test_required_allows_only_valid_calls(family):
    write, allows = family.form.write, functools.partial(family.allows, tool_choice="required")
    assert allows(write([GOOD])) and allows(write([GOOD, EMPTY, GOOD]))
    assert not allows(write([BAD])) and not allows(write([("now", '{"x": 1}')])) and not allows("Hello")
    assert not allows(write([GOOD, EMPTY]), parallel_tool_calls=False)


def test_a_named_choice_allows_one_call_of_that_function(family):
    choice = {"type": "function", "function": {"name": "now"}}
    allowed = [
        family.allows(family.form.write(calls), tool_choice=choice)
        for calls in ([EMPTY], [GOOD], [EMPTY] * 2)
    ]
    assert allowed == [True, False, False]


def test_a_strict_tool_leaves_text_free_and_holds_calls_to_the_schema(family):
    strict = [{"type": "function", "function": {**WEATHER["function"], "strict": True}}]
    write, allows = family.form.write, functools.partial(family.allows, tools=strict)
    assert allows("Hello <b>, [1]") and allows(write([GOOD])) and allows(write([GOOD, GOOD]))
    assert not allows(write([BAD]))


def test_a_schema_beside_tools_allows_either(family):
    assert family.allows("[1, 2]", schema=SCHEMA) and family.allows(family.form.write([GOOD]), schema=SCHEMA)
    assert not family.allows('["1"]', schema=SCHEMA)


def test_markers_survive_detokenizing_and_other_special_tokens_do_not(family):
    turn = family.prepare()
    written = family.form.write([GOOD])
    tokens = family.tokenizer.encode(
        "So<|endoftext|>" + family.form.opener + written.removeprefix(family.form.opener), False
    )
    reply = turn.new_parser().feed(
        family.tokenizer.decode(tokens, turn.request.sampling.skip_special_tokens), True
    )
    assert reply.content == "So" and [(call.name, call.arguments) for call in reply.tool_calls] == [GOOD]


@pytest.mark.parametrize("name", ["hermes-spelled", "hermes-tokens"])
def test_an_open_thought_comes_before_the_constraint(family_named, name):
    allows = functools.partial(family_named(name).allows, chat_template_kwargs={"enable_thinking": True})
    assert allows("Hm.\n</think>\n\n" + HERMES.write([GOOD]), tool_choice="required")
    assert allows("Hm.\n</think>\n\n[1]", schema=SCHEMA, tools=[])
    assert not allows("Hm.\n</think>\n\nOne", schema=SCHEMA, tools=[])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [], "tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "later"}}}, "'later'"),
        ({"tools": [NOW, NOW]}, r"tools\[1\]"),
        ({"tools": [{"type": "function", "function": {"parameters": {}}}]}, "name"),
    ],
)
def test_impossible_tools_are_refused(family_named, options, cause):
    with pytest.raises(RequestError, match=cause):
        family_named("hermes-spelled").prepare(**options)
