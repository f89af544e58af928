"""Templates that leave text out, refuse ordinary conversations, or run away."""

import asyncio
import time
import tracemalloc

import pytest

from tests.frontend.chat.checkpoints import MISTRAL_TEMPLATE, conversation, open_chat, user
from tokenloom._frontend.chat import render_limits
from tokenloom._frontend.chat.template import Template
from tokenloom._protocol.errors import RequestError


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calls(content, *ids):
    made = [{"id": id, "function": {"name": "f", "arguments": f'{{"a": "{id}!"}}'}} for id in ids]
    return [
        say("assistant", content, tool_calls=made),
        *(say("tool", f"{id}?", tool_call_id=id) for id in ids),
    ]


def loop(body, start=""):
    return start + "{% for m in messages %}[{{ m.role[0] }}]" + body + "{% endfor %}"


@pytest.fixture
def chat_with(model_dir, tmp_path):
    def make(template, **settings):
        (tmp_path / "template.jinja").write_text(template, "utf-8")
        return open_chat(model_dir, chat_template=str(tmp_path / "template.jinja"), **settings)

    return make


TEXT, REFUSE = "{{ m.content or '' }}", "{{ raise_exception('No') }}"
CALL = "{{ m.tool_calls[0].function.arguments.values() | first }}"
FIRST_SYSTEM = loop("{% if m.role != 'system' or loop.first %}" + TEXT + "{% endif %}")


@pytest.mark.parametrize(
    ("template", "messages", "prompt"),
    [
        (FIRST_SYSTEM, [say("system", "a"), say("system", "a"), user("c")], "[s]a\n\na[u]c"),
        (
            FIRST_SYSTEM,
            [user("a"), say("assistant", "b"), say("system", "c"), user("d")],
            "[u]a[a]b[u]c\n\nd",
        ),
        (
            loop("{{ m.content if m.content is string else m.content[0].text }}"),
            [say("system", parts("a", "b")), user("c")],
            "[s]a\nb[u]c",
        ),
        (
            loop("{% if m.role in ('system', 'user') %}" + TEXT + "{% endif %}", "{# developer #}"),
            [say("developer", "a"), user("b")],
            "[s]a[u]b",
        ),
        (
            loop("{% if m.content is none %}" + CALL + "{% else %}{{ m.content }}{% endif %}"),
            [user("a"), *calls(None, "x"), *calls("b", "y")],
            "[u]a[a]x![t]x?[a]b[a]y![t]y?",
        ),
        (
            loop(
                "{% if m.tool_calls | length > 1 %}"
                + REFUSE
                + "{% elif m.tool_calls %}"
                + CALL
                + "{% endif %}"
                + TEXT
            ),
            [user("a"), *calls(None, "x", "y")],
            "[u]a[a]x![t]x?[a]y![t]y?",
        ),
        (
            loop(
                "{% if m.tool_calls %}"
                + CALL
                + "{% elif m.tool_call_id | length not in (0, 9) %}"
                + REFUSE
                + "{% endif %}"
                + TEXT
            ),
            [user("a"), *calls(None, "call_1")],
            "[u]a[a]call_1![t]call_1?",
        ),
        (
            loop("{% if (m.role == 'user') != (loop.index is odd) %}" + REFUSE + "{% endif %}" + TEXT),
            [say("system", "a"), user("b"), user("c")],
            "[u]a\n\nb\n\nc",
        ),
        (
            loop("{{ m.reasoning_content }}|" + TEXT),
            [say("assistant", [{"type": "thinking", "thinking": "a"}, *parts("b")])],
            "[a]a|b",
        ),
    ],
)
def test_a_conversation_is_reshaped_no_more_than_it_takes(chat_with, template, messages, prompt):
    assert chat_with(template).render(conversation(*messages)) == prompt


def test_a_system_message_that_is_refused_joins_the_users(chat_with):
    assert "[INST]a\n\nb[/INST]" in chat_with(MISTRAL_TEMPLATE).render(
        conversation(say("system", "a"), user("b"))
    )


def test_a_tool_gets_the_keys_that_a_template_reads_without_looking(chat_with):
    chat = chat_with(
        "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}" + loop(TEXT)
    )
    assert chat.render(conversation(tools=[{"type": "function", "function": {"name": "f"}}])) == "f[u]Hi"
    assert chat.render(conversation()) == "[u]Hi"


def test_what_no_arrangement_saves_is_refused_by_name(chat_with):
    chat = chat_with(loop("{% if m.role == 'user' %}" + TEXT + "{% endif %}"))
    with pytest.raises(RequestError, match=r"leaves out messages\[1\]"):
        chat.render(conversation(user("a"), say("assistant", "a"), user("b")))


def test_a_template_may_drop_an_earlier_thought_that_was_cut_short(chat_with):
    chat = chat_with(loop("{{ m.content.split('<think>')[0] }}"))
    assert chat.render(conversation(user("a"), say("assistant", "<think>b"), user("c"))) == "[u]a[a][u]c"


def test_a_requests_variables_win_over_the_operators(chat_with):
    chat = chat_with(
        loop(TEXT, "{{ enable_thinking }}"), default_chat_template_kwargs={"enable_thinking": False}
    )
    assert chat.render(conversation()) == "False[u]Hi"
    assert chat.render(conversation(reasoning_effort="low")) == "True[u]Hi"
    assert chat.render(conversation(chat_template_kwargs={"enable_thinking": 1})) == "1[u]Hi"


def repeat(start, step, end="", times=60):
    steps = f"{{% for i in range({times}) %}}{{% set n.v = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(v={start}) %}}{steps}{end}"


FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        FOREVER,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 'a' * 10 ** 9 }}",
        "{{ [1] * 10 ** 9 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10 ** 9) }}",
        "{{ 'a'.ljust(10 ** 9) }}",
        "{{ '%999999999d' % 1 }}",
        "{{ '{:>999999999}'.format(1) }}",
        "{{ ('a' * 30000) | replace('a', 'b' * 30000) }}",
        "{{ ('a' * 30000).join(['b'] * 30000) }}",
        "{{ [[1]] | tojson(indent=10 ** 9) }}",
        "{% set a = 'a' * 10 ** 6 %}{% for i in range(999) %}{{ a }}{% endfor %}",
        repeat("'a'", "n.v + n.v"),
        repeat("'a'", "n.v ~ n.v"),
        repeat("3", "n.v * n.v"),
        repeat("[1]", "[n.v, n.v]", "{{ n.v }}"),
        repeat("[]", "n.v + ['a' * 10 ** 6 ~ i]", times=999),
    ],
)
def test_a_runaway_template_is_stopped_within_its_memory(source, monkeypatch):
    monkeypatch.setattr(render_limits, "_SECONDS", 0.1)
    monkeypatch.setattr(render_limits, "_BYTES", 4 << 20)
    template = Template(source, {})
    template.check()
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="template was stopped"):
            template.render([], {})
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_memory_that_a_template_lets_go_is_not_counted():
    source = repeat("''", "n.v ~ 'a' * 1000", "{{ n.v | length }}", times=1000)
    assert Template(source, {}).render([], {}) == "1000000"


def test_a_chat_is_rendered_while_others_run_away(chat_with, monkeypatch):
    monkeypatch.setattr(render_limits, "_SECONDS", 0.3)
    chat = chat_with(f"{{% if wild %}}{FOREVER}{{% endif %}}" + loop(TEXT))

    async def ended(**variables):
        try:
            await chat.offload(lambda: chat.render(conversation(chat_template_kwargs=variables)))
        except RequestError:
            return time.monotonic(), False
        return time.monotonic(), True

    async def race():
        return await asyncio.gather(*(ended(wild=True) for _ in range(3)), ended())

    assert [is_rendered for _, is_rendered in sorted(asyncio.run(race()))] == [True, False, False, False]
