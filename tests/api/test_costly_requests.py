"""Requests that are small to send and could be large to serve."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.api.helpers import COUNT, HI, forced, generate, is_drained, post, refusal
from tests.support import wait_until


def test_a_long_chain_of_rules_does_not_overflow_the_stack(http):
    rules = "start: T0\n" + "".join(f'T{i}: "a" T{i + 1}\n' for i in range(5000)) + 'T5000: "b"'
    assert set(generate(http, {"ebnf": rules}, text="a")["text"]) == {"a"}


def test_a_long_chain_of_references_does_not_overflow_the_stack(http):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(5000)}
    schema = {"$defs": links | {"d5000": {"const": 7}}, "$ref": "#/$defs/d0"}
    assert generate(http, {"json_schema": json.dumps(schema)}, text="a")["text"] == "7"


def test_an_oversize_grammar_is_refused(http):
    body = {"text": "a", "sampling_params": {"regex": "a" * 300_000}}
    assert "at most 262144 characters" in refusal(http.post("/generate", json=body))


@pytest.mark.parametrize("regex", ["(ab c){5000}", "[xy](ab c){5000}"])
def test_endless_forced_text_is_refused(http, regex):
    body = {"text": "a", "sampling_params": {"regex": regex}}
    assert "forces more than" in refusal(http.post("/generate", json=body))


def test_forced_text_may_spell_a_special_token(http):
    reply = generate(http, forced("<|im_end|><filename>x") | {"max_new_tokens": 30}, text="a")
    assert reply["text"] == "<|im_end|><filename>x"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}, "prompt logprobs"),
        ({"return_hidden_states": True}, "hidden states"),
    ],
)
def test_samples_count_towards_the_size_of_a_readout(http, fields, cause):
    body = {"input_ids": [100] * 300, "sampling_params": {"n": 128}, **fields}
    assert cause in refusal(http.post("/generate", json=body))


def test_one_failed_prompt_ends_its_batch_at_once(http):
    endless = {"max_new_tokens": 8000, "ignore_eos": True, "temperature": 5}
    body = {"text": ["a"] * 64, "sampling_params": [endless] * 63 + [{"regex": "(["}]}
    assert "regex" in refusal(http.post("/generate", json=body))
    wait_until(lambda: is_drained(http), "the others are aborted")


def test_a_call_cut_by_a_stop_string_is_not_reported_as_complete(http):
    city = {"type": "object", "properties": {"city": {"const": "Paris"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    body = {"messages": HI, "tools": tools, "tool_choice": "required", "stop": "ris", "temperature": 0}
    assert post(http, "/v1/chat/completions", **body)["choices"][0]["finish_reason"] == "stop"


def test_top_p_of_zero_is_greedy(http):
    greedy = generate(http, text="Once")["text"]
    assert generate(http, {"temperature": 2, "top_p": 0}, text="Once")["text"] == greedy


def test_health_answers_during_a_long_prompt_and_the_queue_times_out(start_server):
    flags = ["--threads", 1, "--max-running-requests", 1, "--queue-timeout", 0.2]
    with start_server(*flags) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        with ThreadPoolExecutor() as pool:
            long = pool.submit(generate, http, input_ids=list(range(100, 8100)), rid="long")
            wait_until(lambda: not is_drained(http), "the prompt is being read")
            assert http.get("/health").status_code == 200
            assert "queue_timeout" in refusal(http.post("/generate", json={"text": COUNT}), 503)
            http.post("/abort_request", json={"rid": "long"})
        meta = long.result()["meta_info"]
        assert (meta["finish_reason"]["type"], meta["completion_tokens"]) == ("abort", 0)


def test_aborting_retracted_requests_leaves_memory_flat(start_server):
    body = {
        "input_ids": [[100 + index] * 30 for index in range(8)],
        "sampling_params": {"max_new_tokens": 400, "ignore_eos": True},
        "stream": True,
    }
    resident = []
    with (
        start_server("--max-total-tokens", 512) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        (worker,) = psutil.Process(server.process.pid).children()
        for _ in range(6):
            with http.stream("POST", "/generate", json=body) as response:
                events = (json.loads(line[6:]) for line in response.iter_lines() if "{" in line)
                # Eight sequences outgrow the pool's 16 pages at their 65th token.
                next(event for event in events if event["meta_info"]["completion_tokens"] > 40)
            wait_until(lambda: is_drained(http), "the server is drained")
            resident.append(worker.memory_info().rss)
    assert resident[-1] - resident[1] < 8 << 20
