import codecs
import json

import pytest
from transformers import AutoTokenizer

from tests.frontend.chat.checkpoints import (
    HERMES_TEMPLATE,
    LLAMA_TEMPLATE,
    MISTRAL_TEMPLATE,
    NOW,
    PARTS_TEMPLATE,
    WEATHER,
    conversation,
    make_checkpoint,
    open_chat,
    user,
)
from tokenloom._protocol.errors import RequestError, StartupError

TALK = [user(" Hi ż "), {"role": "assistant", "content": "Hello", "reasoning_content": "Greet"}, user("Bye")]
PREFILLED = [user("Count"), {"role": "assistant", "content": "1, 2, "}]


def tool_use(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        user("Is it cold?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "Minus five"},
    ]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture(scope="module")
def reference(model_dir):
    return AutoTokenizer.from_pretrained(model_dir)


@pytest.fixture(scope="module")
def chat(model_dir):
    return open_chat(model_dir)


@pytest.fixture
def chat_with(model_dir, tmp_path):
    def make(template):
        (tmp_path / "template.jinja").write_text(template, "utf-8")
        return open_chat(model_dir, chat_template=str(tmp_path / "template.jinja"))

    return make


@pytest.mark.parametrize(
    "template",
    [None, HERMES_TEMPLATE, LLAMA_TEMPLATE, MISTRAL_TEMPLATE],
    ids=["own", "hermes", "llama", "mistral"],
)
def test_prompts_equal_those_of_transformers(chat, chat_with, reference, template):
    ours = chat_with(template) if template else chat

    def theirs(messages, **options):
        return reference.apply_chat_template(messages, chat_template=template, tokenize=False, **options)

    assert ours.render(conversation(*TALK)) == theirs(TALK, add_generation_prompt=True)
    assert ours.render(conversation(*TALK, add_generation_prompt=False)) == theirs(TALK)
    assert ours.render(conversation(*TALK, chat_template_kwargs={"enable_thinking": True})) == theirs(
        TALK, add_generation_prompt=True, enable_thinking=True
    )
    assert ours.render(conversation(*PREFILLED, continue_final_message=True)) == theirs(
        PREFILLED, continue_final_message=True
    )
    if template:
        assert ours.render(conversation(*tool_use('{"city": "Łódź"}'), tools=[WEATHER, NOW])) == theirs(
            tool_use({"city": "Łódź"}), tools=[WEATHER, NOW], add_generation_prompt=True
        )


def test_parts_are_joined_for_a_template_that_takes_strings(chat):
    assert chat.render(conversation(user(parts("Hi")))) == chat.render(conversation(user("Hi")))
    assert chat.render(conversation(user(parts("a", "b")))) == chat.render(conversation(user("a\nb")))
    assert chat.render(conversation({"role": "system", "content": ""}, user("Hi"))).startswith(
        "<|im_start|>system\n<|im_end|>"
    )


def test_strings_become_parts_for_a_template_that_takes_parts(chat_with):
    chat = chat_with(PARTS_TEMPLATE)
    assert chat.render(conversation(user("Hi"))) == "user:\n(Hi)"
    assert chat.render(conversation(user(parts("a", "b")))) == "user:\n(a)(b)"


def test_null_content_is_empty(chat):
    assert "user\n<|im_end|>" in chat.render(conversation(user(None)))


def test_tools_calls_and_results_reach_a_template_that_knows_none(chat):
    system = {"role": "developer", "content": "Be brief."}
    prompt = chat.render(conversation(system, *tool_use('{"city": "Oslo"}'), tools=[WEATHER]))
    assert json.dumps(WEATHER["function"], ensure_ascii=False) in prompt
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in prompt
    assert "Minus five" in prompt and "Be brief." in prompt
    assert "None" not in prompt and "null" not in prompt
    assert prompt.count("<|im_start|>system") == 1


def test_tools_reach_a_template_that_mentions_them_but_prints_none(chat_with):
    chat = chat_with("{# no tools #}{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    assert '"name": "now"' in chat.render(conversation(tools=[NOW]))


def test_tool_choice_none_hides_the_tools(chat):
    assert chat.render(conversation(tools=[NOW], tool_choice="none")) == chat.render(conversation())


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (conversation(user([{"type": "image_url", "image_url": {"url": "x"}}])), "image_url"),
        (conversation(user([{"type": "text"}])), "no text"),
        (conversation(chat_template_kwargs={"messages": []}), "chat_template_kwargs"),
        (conversation(continue_final_message=True, add_generation_prompt=True), "both"),
        (conversation(user(None), continue_final_message=True), "no text to continue"),
        (conversation(*[user("a")] * 513), "513 messages"),
    ],
)
def test_what_cannot_be_rendered_is_refused(chat, bad, cause):
    with pytest.raises(RequestError, match=cause):
        chat.render(bad)


def test_a_templates_own_refusal_reaches_the_caller(chat_with):
    with pytest.raises(RequestError, match="Not today"):
        chat_with("{{ raise_exception('Not today') }}").render(conversation())


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_templates_run_in_the_sandbox(chat_with, template):
    with pytest.raises(RequestError, match="unsafe"):
        chat_with(template).render(conversation())


def test_a_message_is_text_and_never_a_template(chat):
    assert "{{ 6 * 7 }}" in chat.render(conversation(user("{{ 6 * 7 }}")))


def test_named_templates_and_template_files(model_dir, tmp_path):
    named = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "{{ tools | length }}"},
    ]
    folder = make_checkpoint(model_dir, tmp_path, named)
    assert open_chat(folder).render(conversation()) == "plain"
    assert open_chat(folder).render(conversation(tools=[NOW])) == "1"
    assert open_chat(folder, chat_template="tool_use").render(conversation(tools=[NOW, WEATHER])) == "2"
    (folder / "chat_template.jinja").write_text("from the file")
    assert open_chat(folder).render(conversation()) == "from the file"


def test_a_model_without_a_template_refuses_only_chat(model_dir, tmp_path):
    chat = open_chat(make_checkpoint(model_dir, tmp_path, None))
    with pytest.raises(RequestError, match="--chat-template"):
        chat.render(conversation())


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jinja", "ż\n{{ messages[0].content }}\n".encode()),
        ("t.jinja", codecs.BOM_UTF8 + "ż\r\n{{ messages[0].content }}\r\n".encode()),
        ("t.jinja", "ż\r\n{{ messages[0].content }}\r\n".encode("utf-16")),
        ("t.json", json.dumps({"chat_template": "ż\n{{ messages[0].content }}"}).encode("utf-8-sig")),
    ],
)
def test_an_override_reads_the_same_from_any_editor(model_dir, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert open_chat(model_dir, chat_template=str(tmp_path / name)).render(conversation()) == "ż\nHi"


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "No such file"), (b"", "empty"), (b"\n{% if %}", "line 2"), (b"\xc3(", "UTF-8")],
)
def test_a_bad_override_stops_the_start(model_dir, tmp_path, data, cause):
    if data is not None:
        (tmp_path / "t.jinja").write_bytes(data)
    with pytest.raises(StartupError, match=cause):
        open_chat(model_dir, chat_template=str(tmp_path / "t.jinja"))


@pytest.mark.parametrize("setting", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_stops_the_start(model_dir, setting):
    with pytest.raises(StartupError, match=r"mistral.*'klingon'"):
        open_chat(model_dir, **{setting: "klingon"})
