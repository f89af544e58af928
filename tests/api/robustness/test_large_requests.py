"""Large requests are refused by name, or served without holding up the others."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.api.helpers import HI, generate, post, refusal
from tests.support import start_server

# Its work grows with the square of the messages.
TEMPLATE = (
    "{% for a in messages %}{% for b in messages if b.role == 'x' %}{% endfor %}{{ a.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def http(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "slow.jinja"
    template.write_text(TEMPLATE)
    with (
        start_server("--threads", 1, "--chat-template", template, model=tiny_model) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        yield client


def nested_schema(depth):
    return '{"type": "array", "items": ' * (depth - 1) + "{}" + "}" * (depth - 1)


@pytest.mark.parametrize("depth", [65, 900, 9000])
def test_a_schema_inside_a_string_has_the_limit_on_nesting(http, depth):
    body = {"text": "a", "sampling_params": {"json_schema": nested_schema(depth)}}
    assert "nested more than 64 levels" in refusal(http.post("/generate", json=body))


def test_a_schema_at_the_limit_is_enforced(http):
    assert generate(http, {"json_schema": nested_schema(64)}, text="a")["text"].startswith("[")


def test_arguments_of_any_depth_are_rendered(http):
    for depth in range(940, 1000):  # around the depth at which Python's parser gives up
        call = {
            "id": "1",
            "type": "function",
            "function": {"name": "f", "arguments": "[" * depth + "]" * depth},
        }
        assert (
            post(http, "/tokenize", messages=[{"role": "assistant", "tool_calls": [call]}])["count"]
            > 2 * depth
        )


def test_too_many_json_items_are_refused_but_text_that_looks_like_them_is_not(http):
    items = "[" + "[]," * (1 << 20) + "[]]"
    body = f'{{"prompt": "a", "custom_labels": {items}}}'
    assert "more than 1048576 strings, arrays and objects" in refusal(http.post("/tokenize", content=body))
    assert post(http, "/tokenize", prompt="a", custom_labels=items)["count"] == 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HI * 1300, "max_tokens": 1}),
        ("/tokenize", {"messages": HI * 1300}),
        ("/tokenize", {"prompt": "a few words " * 100_000}),
    ],
    ids=["chat", "rendering", "tokenizing"],
)
def test_many_replies_begin_and_end_while_one_huge_request_is_read(http, path, body):
    """With the event loop held, only the few that fit before and after it could end first."""
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(http.post, path, content=json.dumps(body))
        overtaking = 0
        while not sending.done():
            generate(http, {"max_new_tokens": 1}, input_ids=[5])
            overtaking += 1
    assert sending.result().is_success and overtaking > 20
