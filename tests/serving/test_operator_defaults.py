"""Other names for a model, and options for the requests that give none."""

import json

import httpx
import pytest

from tests.support import copy_model, start_server
from tokenloom import Engine, StartupError

PREFERRED = {"temperature": 2, "seed": 5, "max_tokens": 9, "presence_penalty": -2}
TEMPLATE = "{{ greeting }} {{ mood }}{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    files = {"chat_template.jinja": TEMPLATE.encode(), "generation_config.json": b'{"temperature": 0.01}'}
    (folder / "a.yaml").write_text(
        f"served-model-name: own\nmodel-aliases: [other, '*']\n"
        f"preferred-sampling-params: {json.dumps(PREFERRED)}\n"
        "default-chat-template-kwargs:\n  greeting: hello\n  mood: calm\n"
    )
    with start_server(
        "--config",
        folder / "a.yaml",
        "--context-length",
        200,
        model=copy_model(tiny_model, folder / "m", files),
    ) as server:
        yield lambda path, body: httpx.post(server.url + path, json=body, timeout=120).json()


@pytest.fixture
def chat(served):
    body = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "logprobs": True}
    return lambda **options: served("/v1/chat/completions", body | options)


@pytest.mark.parametrize("name", ["other", "own:latest", "gpt-4o"])
def test_any_name_gets_the_model(chat, name):
    assert chat(model=name)["model"] == "own"


def test_the_operator_fills_in_and_a_request_wins(chat):
    def tokens(**options):
        return chat(**options)["choices"][0]["logprobs"]["content"]

    assert len(tokens()) == 9 and tokens() == tokens(**PREFERRED)
    for own in {"temperature": 0.01}, {"seed": 6}, {"max_tokens": 3}, {"presence_penalty": 0}:
        assert tokens(**{"max_tokens": 60} | own) != tokens(max_tokens=60), own
    assert chat(min_tokens=12)["usage"]["completion_tokens"] == 12


def test_the_native_route_takes_the_operators_length_unless_it_sets_or_lifts_its_own(served):
    def length(**own):
        body = {"input_ids": [1, 2], "sampling_params": {"ignore_eos": True, **own}}
        return len(served("/generate", body)["output_ids"])

    assert [length(), *(length(max_new_tokens=own) for own in (3, -1, None))] == [9, 3, 198, 198]


def test_template_variables_are_merged_by_name(chat):
    assert chat()["usage"]["prompt_tokens"] == len("hello calmHi")
    assert chat(chat_template_kwargs={"mood": "x"})["usage"]["prompt_tokens"] == len("hello xHi")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"top_p": 7}, "top_p must be"), ({"regex": "a"}, "cannot set 'regex'"), ({"seed": "x"}, "not valid")],
)
def test_a_bad_default_stops_the_start(tiny_model, options, cause):
    with pytest.raises(StartupError, match=cause):
        Engine(tiny_model, preferred_sampling_params=options)
