"""A server with a key, a short context, incremental streams and a checkpoint in Mistral's manner."""

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from tests.api.helpers import COUNT, HI, events, forced, generate, post, refusal
from tests.frontend.chat.checkpoints import MISTRAL_TEMPLATE, NOW, make_checkpoint

KEY = "sesame-4711"


@pytest.fixture(scope="module")
def folder(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return make_checkpoint(model_dir, folder, MISTRAL_TEMPLATE, markers=("[TOOL_CALLS]",), adds_bos=True)


@pytest.fixture(scope="module")
def configured(start_server, folder):
    flags = ("--api-key", KEY, "--context-length", 512, "--reasoning-parser", "qwen3")
    with start_server(*flags, "--incremental-streaming-output", model=folder) as running:
        yield running


@pytest.fixture(scope="module")
def http(configured):
    with httpx.Client(
        base_url=configured.url, headers={"authorization": f"Bearer {KEY}"}, timeout=120
    ) as client:
        yield client


@pytest.fixture(scope="module")
def client(configured):
    with openai.OpenAI(base_url=f"{configured.url}/v1", api_key=KEY) as sdk:
        yield sdk


def test_every_route_but_health_and_metrics_needs_the_key(configured, http, client):
    with httpx.Client(base_url=configured.url, timeout=120) as stranger:
        for path, operations in http.get("/openapi.json").json()["paths"].items():
            for method in operations.keys() - {"parameters"}:
                expected = 200 if path in ("/health", "/health_generate", "/ready", "/metrics") else 401
                assert stranger.request(method, path).status_code == expected, path
        assert "API key" in refusal(
            stranger.get("/v1/models", headers={"authorization": b"Bearer \xff"}), 401
        )
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key=KEY[:-1]).models.list()


def test_the_key_is_never_shown(configured, http):
    shown = [http.get(path).raise_for_status().text for path in ("/server_info", "/model_info")]
    assert KEY not in "".join(shown) + configured.log()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [512, 513])
def test_a_prompt_that_does_not_fit_is_refused_with_both_numbers(http, length, stream):
    for path, field in (("/v1/completions", "prompt"), ("/generate", "input_ids")):
        message = refusal(http.post(path, json={field: [100] * length, "stream": stream}))
        assert f"has {length} tokens" in message and "holds 512" in message


def test_the_reply_is_clamped_to_the_context(http):
    reply = post(http, "/v1/completions", prompt=[100] * 511, max_tokens=50, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")


def test_a_chat_has_exactly_one_bos(http, folder):
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        HI, add_generation_prompt=True, return_dict=False
    )
    assert expected.count(1) == 1 and post(http, "/tokenize", prompt="Hi")["tokens"][0] == 1
    assert post(http, "/tokenize", messages=HI)["tokens"] == expected
    assert post(http, "/v1/chat/completions", messages=HI, max_tokens=1)["usage"]["prompt_tokens"] == len(
        expected
    )


def test_text_offsets_skip_the_bos_that_the_tokenizer_added(http):
    reply = post(
        http, "/v1/completions", prompt="The sky", echo=True, logprobs=0, max_tokens=1, temperature=0
    )
    assert reply["choices"][0]["logprobs"]["text_offset"] == [0, 0, 3, 7]


def test_a_call_behind_a_special_token_is_parsed(client):
    options = {"model": "default", "messages": HI, "tools": [NOW], "tool_choice": "required", "seed": 1}
    (choice,) = client.chat.completions.create(**options, parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, call.function.arguments, choice.message.content) == ("now", "{}", None)
    assert len(call.id) == 9 and call.id.isalnum()


def test_reasoning_is_split_from_the_answer(client):
    text = "<think>\nA greeting.\n</think>\n\nHello"
    options = {"model": "default", "messages": HI, "temperature": 0}
    message = client.chat.completions.create(**options, extra_body=forced(text)).choices[0].message
    assert (message.reasoning_content, message.content) == ("A greeting.", "Hello")
    chunks = client.chat.completions.create(**options, extra_body=forced(text), stream=True)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "A greeting."
    assert "".join(delta.content or "" for delta in deltas) == "Hello"
    joined = client.chat.completions.create(
        **options, extra_body={**forced(text), "separate_reasoning": False}
    )
    assert joined.choices[0].message.content == text


def test_incremental_events_join_into_the_result(http):
    body = {"text": COUNT, "return_logprob": True}
    whole = generate(http, **body)
    streamed = events(http, "/generate", sampling_params={"temperature": 0, "max_new_tokens": 6}, **body)
    assert "".join(event["text"] for event in streamed) == whole["text"]
    logprobs = [entry for event in streamed for entry in event["meta_info"]["output_token_logprobs"]]
    assert logprobs == whole["meta_info"]["output_token_logprobs"]
