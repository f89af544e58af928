"""`Engine` on a real model."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors import safe_open

from tokenloom import RequestError

COUNT = "1, 2, 3, 4, 5,"
LONG = "The loom weaves one thread at a time, and every thread has its place. " * 10
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SHORT = {"temperature": 0, "max_new_tokens": 12}
ENDLESS = {"ignore_eos": True, "max_new_tokens": None}


def joined(pieces, index=0):
    return "".join(piece.text for piece in pieces if piece.index == index)


def test_every_form_gives_the_same_reply(engine):
    (whole,) = engine.generate(COUNT, **SHORT)
    assert (whole.text, whole.finish_reason) == (" 6, 7, 8, 9,", "length")
    assert whole.timings.decode > 0
    assert engine.detokenize(whole.prompt_ids + whole.token_ids) == COUNT + whole.text
    assert joined(engine.stream(np.array(engine.tokenize(COUNT)), **SHORT)) == whole.text

    async def as_in_a_notebook():
        (blocking,) = engine.generate(COUNT, **SHORT)
        (awaited,) = await engine.agenerate(COUNT, **SHORT)
        return blocking.text, awaited.text, joined([piece async for piece in engine.astream(COUNT, **SHORT)])

    assert asyncio.run(as_in_a_notebook()) == (whole.text,) * 3


def test_every_form_of_chat_gives_the_same_reply(engine):
    (whole,) = engine.chat(QUESTION, **SHORT)
    assert "Paris" in whole.text
    assert (whole.finish_reason, whole.matched) == ("stop", whole.token_ids[-1])
    assert joined(engine.stream_chat(QUESTION, **SHORT)) == whole.text

    async def asynchronously():
        (awaited,) = await engine.achat(QUESTION, **SHORT)
        return awaited.text, joined([piece async for piece in engine.astream_chat(QUESTION, **SHORT)])

    assert asyncio.run(asynchronously()) == (whole.text,) * 2


def test_each_prompt_of_a_batch_ends_on_its_own_stop(engine):
    prompts = [{"text": COUNT, "stop": stop} for stop in ["7", "8, 9", ", 8x"]]
    results = engine.generate(prompts, n=2, top_logprobs_num=2, **SHORT)
    assert [result.text for result in results] == [" 6, "] * 2 + [" 6, 7, "] * 2 + [" 6, 7, 8, 9,"] * 2
    assert [result.matched for result in results[::2]] == ["7", "8, 9", None]
    assert all(result.logprobs == results[-1].logprobs[: len(result.token_ids)] for result in results)
    pieces = list(engine.stream(prompts, n=2, **SHORT))
    assert [joined(pieces, index) for index in range(6)] == [result.text for result in results]


def test_samples_differ_and_the_reported_seed_repeats_them_from_any_thread(engine):
    def sample(seed):
        return engine.generate("Once upon a time", n=4, temperature=1, max_new_tokens=16, seed=seed)

    first = sample(None)
    assert len({result.text for result in first}) > 1
    with ThreadPoolExecutor() as threads:
        for again in threads.map(sample, [first[0].seed] * 3):
            assert [result.token_ids for result in again] == [result.token_ids for result in first]


def test_scoring_a_reply_gives_the_logprobs_that_sampling_it_gave(engine):
    (reply,) = engine.generate(COUNT, temperature=0.7, seed=-3, max_new_tokens=8, return_logprob=True)
    (score,) = engine.generate(reply.prompt_ids + reply.token_ids, max_new_tokens=0, logprob_start_len=0)
    assert (score.token_ids, score.finish_reason, score.prompt_logprobs[0].logprob) == ([], "length", None)
    assert score.prompt_logprobs[len(reply.prompt_ids) :] == reply.logprobs


def test_a_cached_prompt_gives_the_same_bits_until_it_is_flushed(engine):
    def run(**options):
        return engine.generate(LONG, temperature=0, max_new_tokens=2, return_logprob=True, **options)[0]

    cold, cached, salted = run(), run(), run(cache_salt="mine")
    engine.flush_cache()
    results = [cold, cached, salted, run()]
    assert [result.cached_tokens > 0 for result in results] == [False, True, False, False]
    assert all(result.logprobs == cold.logprobs for result in results)


def test_characters_that_span_tokens_arrive_whole(engine):
    pieces = list(engine.stream("Write:", regex="🦉ż語", temperature=0))
    assert joined(pieces) == "🦉ż語" and pieces[0].token_ids and not pieces[0].text
    assert engine.generate("Write:", regex="🦉ż語", temperature=0, max_new_tokens=1)[0].text == ""


def test_schemas_and_tools_shape_a_chat(engine):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    (answer,) = engine.chat(QUESTION, json_schema=schema, temperature=0)
    assert json.loads(answer.text).keys() == {"city"}

    tool = {"type": "function", "function": {"name": "visit", "parameters": schema}}
    options = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    (answer,) = engine.chat(QUESTION, **options)
    (call,) = answer.tool_calls
    assert (answer.finish_reason, call.name, json.loads(call.arguments).keys()) == (
        "tool_calls",
        "visit",
        {"city"},
    )
    streamed = [
        part.arguments for piece in engine.stream_chat(QUESTION, **options) for part in piece.tool_calls
    ]
    assert "".join(streamed) == call.arguments


def test_a_registered_processor_and_a_bias_steer_the_reply(engine):
    (forced,) = engine.generate(COUNT, custom_logit_processor="force", custom_params={"token": 99}, **SHORT)
    (biased,) = engine.generate(COUNT, logit_bias={99: 100}, **SHORT)
    assert forced.token_ids == biased.token_ids == [99] * 12


def test_embeddings_in_place_of_tokens_give_the_same_states(engine, model_dir):
    with safe_open(model_dir / "model.safetensors", "pt") as weights:
        rows = weights.get_tensor("model.embed_tokens.weight")[engine.tokenize(COUNT)].float()
    (by_ids,) = engine.generate(COUNT, return_hidden_states=True, **SHORT)
    (by_rows,) = engine.generate({"input_embeds": rows}, return_hidden_states="last", **SHORT)
    assert len(by_ids.hidden_states) == len(rows) + 11
    assert (by_rows.text, by_rows.hidden_states) == (by_ids.text, by_ids.hidden_states[-1:])


def test_a_session_reuses_its_history_and_forgets_a_dropped_turn(engine):
    session = {"id": engine.open_session(streaming=True)}
    (first,) = engine.generate(LONG, session_params=session, **SHORT)
    dropped = engine.stream(" Then", session_params=session, **ENDLESS)
    next(dropped)
    dropped.close()
    (third,) = engine.generate(" Next", session_params=session, **SHORT)
    assert third.prompt_ids == first.prompt_ids + first.token_ids + engine.tokenize(" Next")
    assert third.cached_tokens > len(first.prompt_ids) - 32

    engine.close_session(session["id"])
    engine.flush_cache()
    with pytest.raises(RequestError, match="does not exist"):
        engine.generate("Hi", session_params=session)


def test_abort_ends_a_stream_with_what_it_has(engine):
    stream = engine.stream(COUNT, rid="endless", **ENDLESS)
    next(stream)
    with pytest.raises(RequestError):
        engine.flush_cache()
    engine.abort("endless")
    assert list(stream)[-1].finish_reason == "abort"
    engine.flush_cache()


def test_cancelling_a_task_aborts_its_replies(engine):
    async def cancel():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.agenerate(COUNT, n=3, rid="cancelled", **ENDLESS), 0.05)
        return await engine.agenerate(COUNT, rid="cancelled", **SHORT)

    assert asyncio.run(cancel())[0].finish_reason == "length"
    engine.flush_cache()  # refused if anything still ran


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (COUNT, {"max_tokens": 3}, "'max_tokens'; did you mean 'max_new_tokens'"),
        (COUNT, {"temperature": "hot"}, "temperature"),
        (COUNT, {"seed": 1.5}, r"\$\.seed"),
        (COUNT, {"regex": "(["}, "regex"),
        (COUNT, {"custom_params": {"f": print}}, "custom_params"),
        (COUNT, {"custom_logit_processor": "force"}, "KeyError"),
        ([1, "two"], {}, "input_ids"),
        (None, {}, "exactly one"),
        ([], {}, "no prompt"),
        ([1] * 3000, {}, "3000.*2048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_the_engine_goes_on(engine, prompt, options, cause):
    with pytest.raises(RequestError, match=cause):
        engine.generate(prompt, **options)
    with pytest.raises(RequestError, match=cause):
        list(engine.stream(prompt, **options))
    assert engine.generate(COUNT, temperature=0, max_new_tokens=2)[0].text == " 6"


def test_a_batch_numbers_its_rid(engine):
    assert [reply.rid for reply in engine.generate(["a", "b"], rid="x", **SHORT)] == ["x_0", "x_1"]
