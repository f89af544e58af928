"""Replies in company, in pieces and under pressure, against the same requests on a cold, plain engine."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.api.helpers import HI, events, forced, generate, is_drained, post
from tests.frontend.control.helpers import answer, assert_no_page_is_held, bits, open_engine, wait_for
from tests.support import start_server, wait_until

LONG = [(index * index) % 250 + 3 for index in range(600)]
REPETITIVE = [5, 6, 7, 8] * 12
SEEDED = {"max_new_tokens": 24, "ignore_eos": True, "return_logprob": True}


@pytest.fixture(scope="module")
def cold(tiny_model):
    with open_engine(tiny_model, disable_radix_cache=True, speculative_algorithm="NONE") as engine:
        yield engine


@pytest.fixture(scope="module")
def engine(tiny_model):
    with open_engine(tiny_model) as engine:
        yield engine


def together(engine, threads, requests):
    """They wait behind a pause, so that all are there for the first step."""
    engine.pause_generation()
    calls = [threads.submit(engine.generate, prompt, **options) for prompt, options in requests]
    wait_for(engine, num_waiting_reqs=len(requests))
    engine.continue_generation()
    return [call.result()[0] for call in calls]


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("chunk_size", [7, 64, -1])
def test_a_long_prompt_scores_the_same_in_any_chunks_beside_decoding(
    engine, cold, threads, chunk_size, speculates
):
    scoring = {"max_new_tokens": 0, "return_logprob": True, "logprob_start_len": 0}
    (expected,) = cold.generate(LONG, **scoring)
    assert [entry.logprob is None for entry in expected.prompt_logprobs] == [True] + [False] * 599
    tested = engine if speculates else cold
    tested.set_internal_state(chunked_prefill_size=chunk_size)
    decoding = [(REPETITIVE[index:], {"max_new_tokens": 200, "ignore_eos": True}) for index in range(3)]
    *_, scored = together(tested, threads, [*decoding, (LONG, scoring)])
    tested.set_internal_state(chunked_prefill_size=512)
    assert scored.prompt_logprobs == expected.prompt_logprobs


def test_a_long_prompt_gives_the_same_bits_cached_and_after_a_flush(engine, cold):
    engine.flush_cache()
    replies = [engine.generate(LONG, seed=1, **SEEDED)[0] for _ in range(3)]
    engine.flush_cache()
    replies += engine.generate(LONG, seed=1, **SEEDED)
    assert [reply.cached_tokens for reply in replies] == [0, 599, 599, 0]
    assert list(map(bits, replies)) == [answer(cold, LONG, **SEEDED)] * 4


@pytest.mark.parametrize("thread_count", [1, 2, 3])
def test_no_number_of_neighbours_or_threads_changes_a_bit(tiny_model, cold, thread_count):
    with open_engine(tiny_model, threads=thread_count) as engine:
        for count in 0, 3, 15, 63:
            prompts = [LONG[:50], *(LONG[index : index + 9] for index in range(count))]
            assert bits(engine.generate(prompts, seed=1, **SEEDED)[0]) == answer(cold, LONG[:50], **SEEDED)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_speculation_gives_one_reply_in_any_batch(engine, cold, temperature):
    biased = {"seed": 5, "temperature": temperature, "logit_bias": dict.fromkeys(REPETITIVE, 9), **SEEDED}
    expected, accepted = answer(cold, REPETITIVE, **biased), 0
    for count in range(12):
        reply = engine.generate([REPETITIVE, *(REPETITIVE[index:] for index in range(count))], **biased)[0]
        assert bits(reply) == expected
        accepted += reply.drafts.accepted
    assert accepted


def test_a_grammar_rules_drafts_from_a_misleading_prompt_in_a_mixed_crowd(tiny_model, cold, threads):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    prompt, bound = '{"ok":"maybe"}' * 6, {"json_schema": {"type": "object", **schema}}
    requests = [(prompt, {"seed": seed, **SEEDED, **(bound if seed % 2 else {})}) for seed in range(16)]
    # Drafts follow the step times that an engine has measured, and other tests' steps would count.
    with open_engine(tiny_model) as engine:
        replies = together(engine, threads, requests)
    assert list(map(bits, replies)) == [answer(cold, prompt, **options) for _, options in requests]
    assert all(json.loads(reply.text)["ok"] in (True, False) for reply in replies[1::2])
    assert any(reply.drafts.accepted for reply in replies[1::2])


def test_mixed_priorities_that_outgrow_the_pool_all_finish_with_their_bits(tiny_model, cold, threads):
    options = SEEDED | {"max_new_tokens": 300, "seed": 1}
    requests = [(LONG[index : index + 100], options | {"priority": index % 3}) for index in range(16)]
    with open_engine(tiny_model, max_total_tokens=512, schedule_policy="priority") as engine:
        replies = together(engine, threads, requests)
        assert_no_page_is_held(engine)
    assert list(map(bits, replies)) == list(map(bits, cold.generate([one for one, _ in requests], **options)))


@pytest.fixture(scope="module")
def pinned(tiny_model):
    """A server that starts under an affinity mask of one CPU."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with start_server(model=tiny_model) as server, httpx.Client(base_url=server.url, timeout=120) as http:
            os.sched_setaffinity(0, allowed)
            yield server, http
    finally:
        os.sched_setaffinity(0, allowed)


def test_threads_follow_the_affinity_mask_and_are_logged(pinned, cold):
    server, http = pinned
    sampling = {"temperature": 1, "sampling_seed": 1, "max_new_tokens": 12, "ignore_eos": True}
    logprobs = generate(http, sampling, input_ids=LONG, return_logprob=True)["meta_info"][
        "output_token_logprobs"
    ]
    assert re.search(r"ready.*\(1 thread,", server.log())
    assert [(token, logprob) for logprob, token, _ in logprobs] == answer(cold, LONG, temperature=1)


@pytest.mark.parametrize("stop", [None, "}}}x"])
def test_streamed_arguments_keep_their_last_brace_under_drafts_and_a_held_stop(pinned, stop):
    _, http = pinned
    call = forced('<tool_call>{"name": "f", "arguments": {"a":{"b":1}}}')
    body = {"messages": HI, "tools": [{"type": "function", "function": {"name": "f"}}], "stop": stop, **call}
    (whole,) = post(http, "/v1/chat/completions", **body)["choices"][0]["message"]["tool_calls"]
    deltas = [event["choices"][0]["delta"] for event in events(http, "/v1/chat/completions", **body)]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    arguments = "".join(piece["function"]["arguments"] for piece in pieces)
    assert arguments == whole["function"]["arguments"] == '{"a":{"b":1}}'
    assert {piece["index"] for piece in pieces} == {0} and sum("id" in piece for piece in pieces) == 1


def test_a_session_with_a_dropped_turn_leaves_no_page_behind(pinned):
    _, http = pinned
    params = {"id": post(http, "/open_session", streaming=True)}
    generate(http, input_ids=LONG, session_params=params)
    endless = {"text": "a", "sampling_params": {"max_new_tokens": 30_000, "ignore_eos": True}, "stream": True}
    with http.stream("POST", "/generate", json=endless | {"session_params": params}) as response:
        next(response.iter_lines())
    assert generate(http, input_ids=[9], session_params=params)["meta_info"]["prompt_tokens"] == 607
    http.post("/close_session", json={"session_id": params["id"]}).raise_for_status()
    wait_until(lambda: is_drained(http), "the server is drained")
    (load,) = http.get("/v1/loads").json()["loads"]
    assert (load["num_used_tokens"], load["num_cached_tokens"]) == (0, 0)
