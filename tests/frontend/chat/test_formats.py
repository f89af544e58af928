"""Formats that are read off a template. These are written in their families' manner, or in nobody's."""

import functools
import json
import logging
import os
import random
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.frontend.chat.checkpoints import NOW, conversation, make_checkpoint, open_chat, user
from tests.frontend.chat.test_parsers import cut_at_random
from tests.support import wait_until
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._frontend.chat.events import CallArguments, CallStart, Reasoning, Text
from tokenloom._frontend.chat.template import Template
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta, GenerationRequest, SamplingParams
from tokenloom._protocol.worker import Finish

BARE = "{{ v if v is string else v | tojson }}"
JSON = "{{ c.arguments | tojson }}"
GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def each(text, between=""):
    return (
        f"{{% for k, v in c.arguments | items %}}{text}{{{{ '{between}' if not loop.last }}}}{{% endfor %}}"
    )


def template(call, before="", between="", after="", thought="<think>@</think>", text="@", head=""):
    calls = (
        f"{before}{{% for t in m.tool_calls %}}{{% set c = t.function %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}"
    )
    return (
        head + "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role != 'assistant' %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>"
        "{% else %}<|im_start|>assistant{% if m.reasoning_content %}"
        + thought.replace("@", "{{ m.reasoning_content }}")
        + "{% endif %}{% if m.content %}"
        + text.replace("@", "{{ m.content }}")
        + "{% endif %}{% if m.tool_calls %}"
        + calls
        + "{% endif %}<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    ).replace("\n", "{{ '\\n' }}")


QWEN = template(
    "<tool_call>\n<function={{ c.name }}>\n"
    + each(f"<parameter={{{{ k }}}}>\n{BARE}\n</parameter>\n")
    + "</function>\n</tool_call>",
    between="\n",
)
FAMILIES = {
    "qwen-xml": (QWEN, ("<tool_call>", "</tool_call>", "<think>", "</think>")),
    "qwen-xml-spelled": (QWEN, ()),
    "gemma4": (
        template(
            "<|tool_call>call:{{ c.name }}{{ show(c.arguments) }}<tool_call|>",
            thought="<|channel>thought\n@\n<channel|>",
            head=GEMMA_VALUE,
        ),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "pythonic": (
        template(
            "{{ c.name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")",
            "<|tool_call_start|>[",
            ", ",
            "]<|tool_call_end|>",
        ),
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "inkling": (
        template(
            '<|message_model|>{{ c.name }}<|content_invoke_tool_json|>{"name":"{{ c.name }}","args":'
            + JSON
            + "}<|end_message|>",
            thought="<|message_model|><|content_thinking|>@<|end_message|>",
            text="<|message_model|><|content_text|>@<|end_message|>",
        ),
        (
            "<|message_model|>",
            "<|content_invoke_tool_json|>",
            "<|end_message|>",
            "<|content_thinking|>",
            "<|content_text|>",
        ),
    ),
    "atem": (
        template(
            '{{ " " }}to={{ c.name }}<|message|><atem:invoke name="{{ c.name }}">'
            + each(f'<atem:parameter name="{{{{ k }}}}">{BARE}</atem:parameter>')
            + "</atem:invoke>",
            between="<|eom|><|start|>assistant",
            thought=" to=self<|message|>@<|eom|><|start|>assistant",
            text=" to=user<|message|>@{% if m.tool_calls %}<|eom|><|start|>assistant{% endif %}",
        ),
        ("<|message|>", "<|eom|>", "<|start|>"),
    ),
    "glm": (
        template(
            "<tool_call>{{ c.name }}"
            + each(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{BARE}</arg_value>")
            + "</tool_call>"
        ),
        ("<tool_call>", "</tool_call>", "<arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "minicpm5": (
        template(
            '<function name="{{ c.name }}">'
            + each(
                "<param name=\"{{ k }}\">{% if v is string and '<' in v %}<![CDATA[{{ v }}]]>"
                f"{{% else %}}{BARE}{{% endif %}}</param>"
            )
            + "</function>"
        ),
        (),
    ),
    "typed-tags": (
        template(
            "<run n={{ loop.index }} f={{ c.name }}>"
            + each(f"<with {{{{ k }}}} as={{{{ 'text' if v is string else 'data' }}}}>{BARE}</with>")
            + "</run>",
            "<runs>",
            after="</runs>",
            thought="<hmm>@</hmm>",
        ),
        (),
    ),
    "name-last": (
        template('<do>{"input": ' + JSON + ', "tool": "{{ c.name }}"}</do>', thought="[PLAN]@[/PLAN]"),
        (),
    ),
}
SCHEMA = {
    "type": "object",
    "$defs": {"Place": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}},
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer"},
        "mode": {"enum": ["a", "ab"]},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["code"],
}
EDIT = {"type": "function", "function": {"name": "now_edit", "parameters": SCHEMA}}
FULL = {"code": "12", "count": 3, "mode": "a", "note": None, "place": {"x": 0.5}, "tags": ["ż", "1"]}
AWKWARD = {"code": ' if a<b:\n\tsay("it\'s \\n", {1}) </parameter> </arg_value> 😀\n', "note": "7"}


class Family:
    def __init__(self, model_dir, folder, source, markers=()):
        make_checkpoint(model_dir, folder, source, markers=markers)
        self.folder, self.template = folder, Template(source, {})
        self.chat, self.tokenizer = open_chat(folder), Tokenizer(folder)

    @functools.cached_property
    def compiler(self):
        return GrammarCompiler(str(self.folder), 49152, [2])

    def written(self, *calls, **message):
        made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        text = self.template.render([{"role": "assistant", "tool_calls": made, **message}], {})
        return text.removeprefix("<|im_start|>assistant").removesuffix("<|im_end|>")

    def prepare(self, *messages, schema=None, tools=(EDIT, NOW), **options):
        settings = GenerationRequest(sampling=SamplingParams(json_schema=schema))
        return self.chat.prepare(conversation(*messages, tools=tools, **options), settings)

    def read(self, pieces, *messages, **options):
        parser, calls = self.prepare(*messages, **options).new_parser(), []
        replies = [parser.feed(piece, number == len(pieces)) for number, piece in enumerate(pieces, 1)]
        for piece in (piece for reply in replies for piece in reply.tool_calls):
            calls += [[piece.name, ""]] if piece.name else []
            calls[-1][1] += piece.arguments
        return "".join(one.reasoning for one in replies), "".join(one.content for one in replies), calls

    def matcher(self, **options):
        return self.compiler.matcher(self.prepare(**options).request.grammar)[0]

    def allows(self, text, **options):
        matcher, tokens = self.matcher(**options), self.tokenizer.encode(text, False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def typed(reply):
    return *reply[:2], [(name, json.loads(arguments)) for name, arguments in reply[2]]


@pytest.fixture(scope="module")
def family_named(model_dir, tmp_path_factory):
    return functools.cache(lambda name: Family(model_dir, tmp_path_factory.mktemp(name), *FAMILIES[name]))


@pytest.fixture(params=FAMILIES)
def family(family_named, request):
    return family_named(request.param)


def test_thoughts_text_and_typed_calls_are_read_however_they_are_cut(family):
    assert family.chat.format.warning is None
    calls = [("now_edit", FULL), ("now", {}), ("now_edit", AWKWARD)]
    for thought, content, made in (
        ("Hm.", "So.", calls),
        ("", "", calls),
        ("Hm.", "", calls),
        ("Hm.", "So.", []),
    ):
        text = family.written(*made, reasoning_content=thought, content=content)
        for pieces in [text], list(text):
            assert typed(family.read(pieces)) == (thought, content, made)


def test_a_string_streams_before_its_call_ends(family_named):
    for name in "qwen-xml", "gemma4", "pythonic", "glm":
        family = family_named(name)
        begun = family.written(("now_edit", {"code": "first second"})).partition("second")[0]
        (piece,) = family.prepare().new_parser().feed(begun, False).tool_calls
        assert (piece.name, piece.arguments) == ("now_edit", '{"code": "first ')


def test_damaged_replies_read_the_same_however_they_are_cut(family):
    generator = random.Random(3)
    whole = family.written(("now_edit", FULL | AWKWARD), ("now", {}), reasoning_content="Hm.", content="So.")
    for _ in range(40):
        text = "".join(generator.choices(cut_at_random(whole, generator), k=4))
        assert family.read(cut_at_random(text, generator)) == family.read([text]), text


def test_a_forced_call_is_in_the_models_own_format_and_fits_its_schema(family):
    def allows(*calls, **options):
        text = family.written(*calls).replace('{"input": {}, "tool": "now"}', '{"tool": "now", "input": {}}')
        return family.allows(text, tool_choice="required", **options)

    assert allows(("now", {}), ("now", {})) and not allows(
        ("now", {}), ("now", {}), parallel_tool_calls=False
    )
    if "<do>" not in family.template.source:  # a grammar puts the name first
        assert allows(("now_edit", FULL), ("now_edit", {"code": "a\nb", "mode": "ab", "note": "abc"}))
        for wrong in {"count": "x"}, {"mode": "b"}, {"note": "abcd"}, {"place": {}}, {"other": 1}:
            assert not allows(("now_edit", {"code": "x"} | wrong)), wrong
    assert not allows(("now_edit", {})) and not family.allows("Hello", tool_choice="required")


def test_whatever_a_forced_call_allows_is_read_back_valid(family):
    generator = random.Random(4)
    listed = SCHEMA["properties"] | {"code": {"type": "string", "format": "date"}, "tags": {"const": [1]}}
    schema = SCHEMA | {"properties": listed}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    spelled = [family.tokenizer.encode(char, False)[0] for char in map(chr, [10, *range(32, 127)])]
    candidates = spelled + list(family.tokenizer.added_tokens)
    for _ in range(4):
        matcher, tokens = family.matcher(**options), []
        while not matcher.is_accepting():
            forced = matcher.compute_ff_tokens()
            tokens += forced or [
                generator.choice([one for one in candidates if matcher.validate_tokens([one])])
            ]
            assert matcher.consume_tokens(forced or tokens[-1:])
        _, content, [(_, arguments)] = typed(family.read([family.tokenizer.decode(tokens, False)], **options))
        assert not content
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


def test_a_strict_tool_leaves_thought_and_text_free(family):
    strict = [{"type": "function", "function": NOW["function"] | {"strict": True}}]
    assert family.allows(family.written(reasoning_content="Hm.", content="So."), tools=strict)
    if "<do>" not in family.template.source:
        assert family.allows(family.written(("now", {}), reasoning_content="Hm."), tools=strict)
        assert not family.allows(family.written(("now", {"x": 1})), tools=strict)


def test_a_model_thinks_before_a_schema_only_on_request(family):
    text, schema = family.written(reasoning_content="Hm.", content="[1]"), '{"type": "array"}'
    assert family.prepare(schema=schema, tools=[]).request.grammar is None
    assert family.allows(text, schema=schema, tools=[], think_first=True)
    assert not family.allows(text.replace("[1]", "1"), schema=schema, tools=[], think_first=True)
    assert family.read([text], schema=schema, tools=[], think_first=True) == ("Hm.", "[1]", [])


def test_harmony_is_read_with_its_recipient_in_either_place(model_dir, tmp_path):
    source = template(
        "{{ ' ' }}to=functions.{{ c.name }}<|channel|>commentary json<|message|>" + JSON,
        thought="<|channel|>analysis<|message|>@<|end|><|start|>assistant",
        text="<|channel|>final<|message|>@",
    )
    markers = "<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"
    family, next_message = Family(model_dir, tmp_path, source, markers), "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>Hm.{next_message}"
    own = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
    for call in own, "<|channel|>commentary to=functions.now<|message|>{}", family.written(("now", {})):
        text = f"{thought}<|channel|>commentary<|message|>So.{next_message}"
        assert family.read(list(text + call)) == ("Hm.", "So.", [["now", "{}"]])
    assert family.allows(own, tool_choice="required")
    assert family.allows(thought + own, tool_choice="required", think_first=True)


@pytest.mark.parametrize(
    ("call", "city"),
    [
        ('{"name": "{{ c.name }}", "arguments": ' + JSON + "}", 'a, "b" }'),
        ('{"name": "{{ c.name }}", "arguments": {{ c.arguments }}}', "it's }"),
        ("{{ c.name }}(" + each("{{ k }}={{ v }}", ", ") + ")", 'Oslo, "N" (a, b=1), x'),
        (
            "{{ c.name }}(" + each("{{ k }}=" + """{{ '"' ~ v ~ '"' if v is string else v }}""", ", ") + ")",
            'a "b"',
        ),
        ("{{ c.name }}(" + each("{{ k }}={{ v | tojson }}") + ")", "a, b=1"),
    ],
)
def test_a_bare_list_of_calls_is_read_as_rendered_and_as_well_formed(model_dir, tmp_path, call, city):
    family = Family(model_dir, tmp_path, template(call, "[", ", ", "]"))
    calls = [("now_edit", {"code": city, "count": 3}), ("now", {})]
    well_formed = f"[now_edit(code={json.dumps(city)}, count=3), now()]"
    if call.startswith('{"'):
        well_formed = json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])
    for text in family.written(*calls), well_formed:
        for pieces in [text], list(text):
            assert typed(family.read(pieces)) == ("", "", calls)
    assert family.allows(well_formed, tool_choice="required")
    strict = [{"type": "function", "function": NOW["function"] | {"strict": True}}]
    assert family.allows("See [1].", tools=strict) and not family.allows("[now 1", tools=strict)
    assert family.chat.format.warning is None
    assert family.read(list("[1] and [now]")) == ("", "[1] and [now]", [])


def test_the_first_families_keep_their_grammars_unless_asked(model_dir, tmp_path):
    family = Family(model_dir, tmp_path, *FAMILIES["qwen-xml"])
    family.chat = open_chat(tmp_path, model_type="qwen3_moe")
    own, hermes = family.written(("now", {})), '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    strict = [{"type": "function", "function": NOW["function"] | {"strict": True}}]
    for options in {"tool_choice": "required"}, {"tools": strict}:
        assert family.allows(hermes, **options) and not family.allows(own, **options)
        assert family.read(list(hermes), **options) == ("", "", [["now", "{}"]])
        assert not family.allows("<think>Hm.</think>" + hermes, **options)
        assert family.allows("<think>Hm.</think>" + own, think_first=True, **options)
    family.chat = open_chat(tmp_path, model_type="qwen3_moe", tool_call_parser="qwen3_coder")
    assert family.allows(own, tool_choice="required")


def test_a_call_in_a_thought_counts_only_if_the_thought_never_closes(family_named):
    family = family_named("qwen-xml")
    call = family.written(("now", {}))
    assert family.read(list(f"<think>So <tool_call> it is.\n{call}")) == (
        "So <tool_call> it is.",
        "",
        [["now", "{}"]],
    )
    assert family.read(list(f"<think>Maybe {call}?</think>No.")) == (f"Maybe {call}?", "No.", [])


def test_a_continued_thought_is_reasoning(family_named):
    def read(begun):
        messages = user("Hi"), {"role": "assistant", "content": begun}
        return family_named("qwen-xml").read([" add.</think>Two."], *messages, continue_final_message=True)

    assert read("<think>First,") == (" add.", "Two.", [])
    assert read("<think>Hm.</think>First,") == ("", " add.</think>Two.", [])


def test_events_count_the_thoughts_tokens(family_named):
    for name in "qwen-xml", "qwen-xml-spelled":
        family = family_named(name)
        thought = family.tokenizer.encode("<think>Let me see.</think>", False)
        rest = " So." + family.written(("now", {}))
        tokens = thought + family.tokenizer.encode(rest, False)
        text, finish = family.tokenizer.decode(tokens, False), Finish("stop", matched=2)
        result = Delta(index=0, rid="", seed=0, prompt_ids=[], cached_tokens=0, text=text, tokens=tokens)
        result.finish = finish
        update = family.prepare().read_whole(result)
        assert [type(event) for event in update.events] == [Reasoning, Text, CallStart, CallArguments]
        assert (update.reasoning_tokens, update.finish_reason) == (len(thought), "tool_calls")


def test_a_budget_and_a_switch_reach_the_worker(family_named):
    family = family_named("qwen-xml")
    assert family.prepare().request.thinking is None
    assert family.prepare(reasoning_effort="high").request.thinking is None
    assert family.prepare(thinking_budget=5).request.thinking.tokens == 5
    assert family.prepare(reasoning_effort="none").request.thinking.tokens == 0  # this template has no switch


def test_a_stored_reading_reads_a_reply_as_its_request_did(family_named):
    family, settings = family_named("glm"), GenerationRequest(sampling=SamplingParams(return_receipt=True))
    reading = family.chat.prepare(conversation(tools=[EDIT]), settings).request.reading
    parser = open_chat(family.folder).parser_for(json.loads(json.dumps(reading)))
    reply = parser.feed(family.written(("now_edit", FULL), reasoning_content="Hm."), True)
    assert (reply.reasoning, json.loads(reply.tool_calls[0].arguments)) == ("Hm.", FULL)


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(family_named):
    family = family_named("glm")
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "now"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert family.prepare(tool_choice=choice).request.text == family.prepare().request.text
    assert family.allows(family.written(("now", {}), ("now", {})), tool_choice=choice)
    assert not family.allows(family.written(("now_edit", FULL)), tool_choice=choice)


def test_only_a_strict_tool_is_refused_for_a_keyword_and_is_named(family_named):
    def tool(name, strict):
        parameters = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
        return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}

    family, strict = family_named("glm"), {"type": "function", "function": NOW["function"] | {"strict": True}}
    assert family.prepare(tools=[strict, tool("plain", False)]).relaxed == ("uniqueItems",)
    with pytest.raises(RequestError, match=r"'picky'.*uniqueItems"):
        family.prepare(tools=[tool("picky", True)])


SILENT = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (
            {"open": "<c>", "content": "json", "transform": {"type": "function", "function": "{content}"}},
            '<c>{"name": "now_edit", "arguments": {"code": "1", "count": 2}}</c>',
        ),
        (
            {
                "open_pattern": r"\s*<c>\s*<f=(?P<name>[^>\n]+)>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"},
                "transform": NAMED,
            },
            "<c>\n<f=now_edit>\n<p=code>\n1\n</p>\n<p=count>2</p></c>",
        ),
        (
            {
                "open_pattern": r"<c>call:(?P<name>\w+)",
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
                "transform": NAMED,
            },
            "<c>call:now_edit{code:<q>1<q>,count:2}</c>",
        ),
        (
            {"open_pattern": r"<c>(?P<name>\w+)\n", "content": "kv-lines", "transform": NAMED},
            "<c>now_edit\ncode: 1\ncount: 2\n</c>",
        ),
        ({"open": "<c>", "content": "python-call-list"}, "<c>[now_edit(code='1', count=2)]</c>"),
    ],
)
def test_a_response_template_gives_the_format_that_a_template_does_not_show(model_dir, tmp_path, calls, text):
    family = Family(model_dir, tmp_path, SILENT)
    fields = {
        "thinking": {"open": "<t>", "close": "</t>"},
        "tool_calls": calls | {"close": "</c>", "repeats": True},
    }
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["response_template"] = {"start_anchor": "Hi", "fields": fields}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    family.chat = open_chat(tmp_path)
    call = ("now_edit", {"code": "1", "count": 2})
    assert typed(family.read(list(f"<t>Hm.</t>So.{text}{text}"))) == ("Hm.", "So.", [call, call])
    assert family.chat.format.warning is None


def test_a_format_that_is_not_understood_is_said_at_the_start(model_dir, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "tokenloom"):
        Family(model_dir, tmp_path, template("{{ c.arguments.values() | join(' ') }} to {{ c.name }}"))
        wait_until(lambda: "--tool-call-parser" in caplog.text, "it warns")


@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP does not name llama.cpp's source")
def test_llama_cpps_templates_lose_no_text_and_are_read_back():
    script, folder = Path(__file__).parents[3] / "benchmarks/templates.py", os.environ["LLAMA_CPP"]
    run = subprocess.run(
        [sys.executable, script, Path(folder, "models/templates")], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    unread = [line for line in run.stdout.lower().splitlines() if "not read back" in line]
    served = ("qwen", "gemma", "lfm", "gpt-oss", "granite", "llama", "mistral", "minicpm", "glm", "muse")
    assert not [line for line in unread if any(family in line for family in served)]
