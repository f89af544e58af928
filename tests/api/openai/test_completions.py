import asyncio
import itertools
import math

import openai
import pytest
from openai.types import Completion

from tests.api.helpers import COUNT, events, forced, generate, is_drained, post
from tests.support import MODEL_ID, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK marks this whole route so


@pytest.fixture
def complete(client):
    def run(prompt=COUNT, extra=None, **options):
        options = {"temperature": 0, "max_tokens": 8, **options}
        return client.completions.create(model=MODEL_ID, prompt=prompt, extra_body=extra, **options)

    return run


@pytest.fixture
def both_ways(complete):
    """The first choice, after checking that the joined stream equals it."""

    def run(*arguments, **options):
        whole = complete(*arguments, **options).choices[0]
        pieces = [chunk.choices[0] for chunk in complete(*arguments, **options, stream=True)]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [piece.finish_reason for piece in pieces] == [*[None] * (len(pieces) - 1), whole.finish_reason]
        for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset") if whole.logprobs else ():
            joined = [entry for piece in pieces for entry in getattr(piece.logprobs, field)]
            assert joined == getattr(whole.logprobs, field)
        return whole

    return run


def test_a_reply_has_the_sdks_shape(http):
    reply = Completion.model_validate(post(http, "/v1/completions", prompt=COUNT, temperature=0, logprobs=1))
    (choice,) = reply.choices
    assert choice.text.startswith(" 6, 7, 8") and choice.finish_reason == "length"
    assert (reply.model, reply.usage.completion_tokens, reply.usage.total_tokens) == (MODEL_ID, 16, 30)
    assert choice.timings.keys() == {"queued", "prefill", "decode"}


def test_models_are_listed_and_retrieved(client):
    assert [model.id for model in client.models.list()] == [MODEL_ID]
    assert client.models.retrieve(MODEL_ID).max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match=MODEL_ID):
        client.completions.create(model="another", prompt=COUNT)


def test_usage_is_the_last_event(http):
    body = {"prompt": COUNT, "max_tokens": 3, "ignore_eos": True}
    *chunks, last = events(http, "/v1/completions", **body, stream_options={"include_usage": True})
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 3
    assert not any(chunk.get("usage") for chunk in chunks + events(http, "/v1/completions", **body))
    options = {"logprobs": 0, "stream_options": {"continuous_usage_stats": True}}
    running = events(http, "/v1/completions", **body, **options)
    sent = (len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in running)
    counts = [chunk["usage"]["completion_tokens"] for chunk in running]
    assert counts == list(itertools.accumulate(sent))
    assert counts in ([1, 2, 3], [1, 3])  # the second step may accept a draft


def test_no_part_of_a_stop_string_is_sent(both_ways):
    choice = both_ways(stop=["8, 9"], max_tokens=20)
    assert (choice.text, choice.finish_reason, choice.matched_stop) == (" 6, 7, ", "stop", "8, 9")
    assert both_ways(stop="8, 9", max_tokens=20, extra={"no_stop_trim": True}).text == " 6, 7, 8, 9"


def test_a_stop_string_inside_a_token_is_found(both_ways):
    assert (
        both_ways(stop=["ari"], max_tokens=30, extra=forced("The capital is Paris.")).text
        == "The capital is P"
    )


def test_text_held_back_for_a_stop_that_never_comes_is_kept(complete, both_ways):
    tokens = complete(max_tokens=12, logprobs=0).choices[0].logprobs.tokens
    for length in range(1, 13):
        assert both_ways(stop=[", 8x"], max_tokens=length).text == "".join(tokens[:length])


def test_characters_arrive_whole(both_ways):
    choice = both_ways(max_tokens=20, logprobs=1, extra=forced("🦉ż語"))
    assert choice.text == "🦉ż語" and choice.logprobs.tokens[0].startswith("bytes:\\xf0")
    assert "\ufffd" not in both_ways(max_tokens=1, extra=forced("🦉ż語")).text


@pytest.mark.parametrize("prompt", ["The sky is blue", "Żółw 🦉 is <|im_end|> here"])
def test_echo_scores_the_prompt(http, both_ways, prompt):
    choice = both_ways(prompt, echo=True, logprobs=1, max_tokens=1)
    logprobs = choice.logprobs
    assert choice.text == prompt + logprobs.tokens[-1]
    assert len(logprobs.tokens) == post(http, "/tokenize", prompt=prompt)["count"] + 1
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    for token, logprob, top in list(
        zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
    )[1:]:
        assert top[token] == logprob <= 0 and len(top) <= 2
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


@pytest.mark.parametrize("prompt", ["The sky is blue", "The"])
@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("logprobs", [None, 1])
def test_zero_tokens_generates_nothing(both_ways, prompt, echo, logprobs):
    choice = both_ways(prompt, max_tokens=0, echo=echo, logprobs=logprobs)
    assert (choice.text, choice.finish_reason) == (prompt if echo else "", "length")
    if logprobs:
        assert len(choice.logprobs.tokens) == (len(prompt.split()) if echo else 0)


def test_many_requests_for_zero_tokens_leave_nothing_behind(http, complete):
    reply = complete([f"{number} is" for number in range(200)], max_tokens=0, echo=True, logprobs=0)
    assert (len(reply.choices), reply.usage.completion_tokens) == (200, 0)
    assert is_drained(http)


@pytest.mark.parametrize("length", [31, 32, 33, 200])
def test_scores_are_the_same_cold_and_cached(http, complete, length):
    def score(ids):
        return complete(ids, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs

    ids = list(range(1000, 1000 + length))
    wait_until(lambda: is_drained(http), "the cache is flushed")
    cold = score([*ids, 500, 501])
    assert len(cold) == length + 2
    assert score(ids) == cold[:length] == score([*ids, 600])[:length]
    assert score([*ids, 500, 501]) == cold


def test_cached_tokens_are_reported(complete):
    first, second = (complete(list(range(2000, 2080)), max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 64 <= second.prompt_tokens_details.cached_tokens < 80


@pytest.mark.parametrize("options", [{"temperature": 0.01, "top_p": 0.3}, {"regex": "a"}])
def test_logprobs_are_finite_when_most_tokens_are_impossible(http, options):
    reply = post(http, "/v1/completions", prompt=COUNT, logprobs=5, max_tokens=2, **options)
    for top in reply["choices"][0]["logprobs"]["top_logprobs"]:
        assert len(top) >= 5 and all(map(math.isfinite, top.values()))


def test_samples_differ_and_repeat_with_their_seed(complete):
    options = {"n": 4, "seed": 7, "temperature": 1, "max_tokens": 12}
    reply = complete("Once upon a time", **options)
    streamed = [""] * 4
    for chunk in complete("Once upon a time", **options, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in reply.choices] == streamed and len(set(streamed)) == 4
    assert reply.usage.prompt_tokens == 4


def test_the_reported_seed_repeats_the_reply(complete):
    (first,) = complete("Once upon a time", temperature=1).choices
    assert complete("Once upon a time", temperature=1, seed=first.seed).choices[0].text == first.text


def test_a_seed_means_the_same_on_both_apis(http, complete):
    ids = post(http, "/tokenize", prompt="Once upon a time")["tokens"]
    texts = [complete(ids, temperature=1, seed=seed).choices[0].text for seed in (1, 2)]
    sampling = {"temperature": 1, "max_new_tokens": 8}
    assert texts == [
        generate(http, {**sampling, "sampling_seed": seed}, input_ids=ids)["text"] for seed in (1, 2)
    ]
    assert texts[0] != texts[1]


def test_a_batch_equals_its_prompts_alone(http, complete):
    prompts = [COUNT, "The sky is"]
    alone = [complete(prompt).choices[0].text for prompt in prompts]
    for batch in (prompts, post(http, "/tokenize", prompt=prompts)["tokens"]):
        choices = complete(batch, n=2).choices
        assert [(choice.index, choice.text) for choice in choices] == list(
            enumerate(sorted(alone * 2, key=alone.index))
        )


def test_concurrent_requests_each_end_on_their_own_stop(server, complete):
    stops = ["6", "7", "8", "9", "10", ", 7", ", 8", "9,"]
    options = {"model": MODEL_ID, "prompt": COUNT, "temperature": 0, "max_tokens": 16, "logprobs": 2}

    async def together():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
            return await asyncio.gather(
                *(sdk.completions.create(**options, n=2, stop=stop) for stop in stops)
            )

    (free,) = complete(max_tokens=16, logprobs=2).choices
    for stop, reply in zip(stops, asyncio.run(together()), strict=True):
        for choice in reply.choices:
            assert (choice.text, choice.matched_stop) == (free.text.partition(stop)[0], stop)
            assert choice.logprobs.top_logprobs == free.logprobs.top_logprobs[: len(choice.logprobs.tokens)]


@pytest.mark.parametrize("extra", [{"top_k": 1}, {"min_p": 1.0}, {"top_p": 1e-6}])
def test_a_narrow_filter_is_greedy(complete, extra):
    assert complete("Once", temperature=2, extra=extra).choices[0].text == complete("Once").choices[0].text


@pytest.mark.parametrize(
    "extra", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 2}]
)
def test_penalties_change_the_reply(complete, extra):
    assert complete("I think that", max_tokens=24, extra=extra).choices[0].text != (
        complete("I think that", max_tokens=24).choices[0].text
    )


def test_bias_and_the_controls_of_stop_tokens(complete):
    def run(**extra):
        reply = complete(logit_bias={"2": 100}, max_tokens=4, extra=extra)
        return reply.usage.completion_tokens, reply.choices[0].finish_reason

    assert [run(), run(min_tokens=2), run(ignore_eos=True)] == [(1, "stop"), (3, "stop"), (4, "length")]
    shown = complete(
        logit_bias={"2": 100}, max_tokens=2, extra={"ignore_eos": True, "skip_special_tokens": False}
    )
    assert shown.choices[0].text == "<|im_end|>" * 2
    (comma,) = complete(extra={"stop_token_ids": [28]}).choices
    assert (comma.text, comma.matched_stop) == (" 6", 28)


def test_ebnf_constrains_the_reply(both_ways):
    assert both_ways(extra={"ebnf": 'root ::= "yes" | "no"'}).text in ("yes", "no")


def test_hidden_states_are_the_last_vector(http, complete):
    (choice,) = complete(max_tokens=6, extra={"return_hidden_states": True}).choices
    assert (
        choice.hidden_states
        == generate(http, text=COUNT, return_hidden_states=True)["meta_info"]["hidden_states"][-1]
    )
