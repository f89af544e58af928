import json

import pytest

from tests.api.grpc.clients import COUNT, connect, failure
from tests.frontend.monitor.test_tracing import CALLER, TRACE, grpc_collector
from tests.support import MODEL_ID, start_server, wait_until

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1, "max_new_tokens": 6}
SAMPLING |= {"frequency_penalty": 0.123456789, "presence_penalty": -0.3, "n": 2}
HI = [{"role": "user", "content": "Hi"}]


def meta(reply):
    return {name: json.loads(value) for name, value in reply.meta_info.items()}


@pytest.mark.parametrize("stream", [False, True])
def test_float32_fields_give_the_bits_of_the_same_decimals_in_json(rpc, prompt, stream):
    body = {"text": COUNT, "return_logprob": True, "sampling_params": SAMPLING | {"sampling_seed": 3}}
    expected = [
        (one["text"], one["output_ids"], one["meta_info"]["output_token_logprobs"])
        for one in rpc.post("/generate", **body)
    ]
    fields = {"sampling_params": SAMPLING | {"seed": 3}, "return_logprob": True, "stream": stream}
    replies = list(rpc.runtime.Generate(input_ids=prompt, return_text=True, **fields))
    assert [reply.finished for reply in replies] == [False] * (len(replies) - 1) + [True]
    last = {meta(reply)["index"]: reply for reply in replies}
    assert [
        (last[i].text, last[i].output_ids, meta(last[i])["output_token_logprobs"]) for i in (0, 1)
    ] == expected
    texts = {meta(reply)["index"]: reply.text for reply in rpc.runtime.TextGenerate(text=COUNT, **fields)}
    assert [texts[0], texts[1]] == [text for text, *_ in expected]


def test_a_float32_is_read_as_the_decimal_that_was_written(rpc):
    _, details = failure(rpc.runtime.TextGenerate, text="a", sampling_params={"top_p": 1.1})
    assert details == "top_p must be from 0 to 1, not 1.1."


def test_a_choice_is_taken_literally_and_hints_are_accepted(rpc):
    values = ["a.b (c)", "[x|y]*"]
    sampling = {"guided_decoding": {"choice": {"values": values}}, "n": 4, "temperature": 5, "seed": 1}
    hints = {"session_id": "s", "routing_key": "r", "routed_dp_rank": 0, "kv_hints": {"message_id": "m"}}
    texts = [reply.text for reply in rpc.runtime.TextGenerate(text="Say:", sampling_params=sampling, **hints)]
    assert len(texts) == 4 and set(texts) <= set(values)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_thinking_tokens": 0}, "max_thinking_tokens"),
        ({"require_reasoning": True}, "require_reasoning"),
        ({"video_data": ["v"]}, "video_data"),
        ({"sampling_params": {"regex": "a", "guided_decoding": {"ebnf": "b"}}}, "guided_decoding"),
        ({"sampling_params": {"guided_decoding": {"choice": {}}}}, "choice"),
        ({"sampling_params": {"n": 0}, "stream": True}, "n must"),
        ({"input_ids": []}, "empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rpc, fields, named):
    code, details = failure(rpc.runtime.Generate, **{"input_ids": [1]} | fields)
    assert code == "INVALID_ARGUMENT" and named in details


def test_tokens_models_and_info_are_those_of_http(rpc, prompt):
    tokens = rpc.runtime.Tokenize(text=COUNT)
    assert (tokens.tokens, tokens.count, tokens.input_text) == (prompt, len(prompt), COUNT)
    assert rpc.runtime.Tokenize(text="", add_special_tokens=False).count == 0
    assert rpc.runtime.Detokenize(tokens=prompt).text == COUNT
    assert failure(rpc.runtime.Detokenize, tokens=[-1])[0] == "INVALID_ARGUMENT"
    (card,) = rpc.runtime.ListModels().models
    assert (card.id, card.max_model_len, card.HasField("parent")) == (MODEL_ID, tokens.max_model_len, False)
    assert json.loads(rpc.runtime.GetModelInfo().json_info) == rpc.http.get("/model_info").json()
    assert json.loads(rpc.runtime.GetServerInfo().json_info)["served_model_name"] == MODEL_ID
    assert [load["dp_rank"] for load in json.loads(rpc.runtime.GetLoad().json_info)] == [0]


def test_openai_bodies_are_answered_as_over_http(rpc):
    body = {"messages": HI, "max_tokens": 4, "seed": 5, "logprobs": True}
    (expected,) = rpc.post("/v1/chat/completions", **body)["choices"]
    (whole,) = rpc.runtime.ChatComplete(json_body=json.dumps(body).encode())
    (choice,) = json.loads(whole.json_chunk)["choices"]
    assert (whole.finished, whole.status_code) == (True, 200)
    assert (choice["message"], choice["logprobs"]) == (expected["message"], expected["logprobs"])

    body = {"prompt": COUNT, "max_tokens": 4, "temperature": 0, "stream": True}
    *events, end = rpc.runtime.Complete(json_body=json.dumps(body).encode())
    assert "".join(json.loads(event.json_chunk)["choices"][0]["text"] for event in events) == " 6, "
    assert (end.json_chunk, end.finished) == (b"", True) and not any(event.finished for event in events)


def test_an_openai_body_may_be_as_large_as_over_http(rpc):
    (reply,) = rpc.runtime.Complete(json_body=b'{"prompt": "Hi", "max_tokens": 1}'.ljust(20 << 20))
    assert reply.status_code == 200


@pytest.mark.parametrize("body", [b"{", b"\xff", b"[]", b'{"stream": true, "wrong": 1}'])
def test_bad_json_gives_status_400(rpc, body):
    for name in ("ChatComplete", "Complete"):
        (reply,) = getattr(rpc.runtime, name)(json_body=body)
        assert (reply.finished, reply.status_code, json.loads(reply.json_chunk)["error"]["code"]) == (
            True,
            400,
            400,
        )
    for name in ("OpenAIEmbed", "OpenAIClassify", "Score", "Rerank"):
        reply = getattr(rpc.runtime, name)(json_body=body)
        assert (reply.status_code, json.loads(reply.json_body)["error"]["code"]) == (400, 400)


def test_a_cancelled_openai_stream_aborts_its_request(rpc):
    body = {"prompt": COUNT, "max_tokens": 8000, "ignore_eos": True, "stream": True}
    stream = rpc.runtime.Complete(json_body=json.dumps(body).encode())
    next(stream)
    stream.cancel()
    wait_until(lambda: rpc.running() == 0, "it is aborted", seconds=10)


def test_a_reader_that_stops_is_aborted_and_delays_nobody():
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    fields = {"sampling_params": {"ignore_eos": True, "max_new_tokens": 8000}, "stream": True}
    with (
        start_server("--grpc-port", 0, "--threads", 1, "--slow-reader-timeout", 1) as worker,
        connect(worker, options=small_window) as slow,
        connect(worker) as rpc,
    ):
        stream = slow.runtime.TextGenerate(text=COUNT, return_logprob=True, top_logprobs_num=20, **fields)
        next(stream)
        (other,) = rpc.runtime.TextGenerate(text=COUNT, sampling_params={"max_new_tokens": 2})
        assert other.finished
        wait_until(lambda: rpc.running() == 0, "it is aborted", seconds=30)
        code, details = failure(lambda: stream)
    assert code == "DEADLINE_EXCEEDED" and "nobody read" in details


def test_a_watcher_sees_a_pause_and_new_weights(rpc, admin, model_dir):
    states = rpc.runtime.WatchEngineState()
    first = next(states)
    assert (
        first.healthy and not first.is_pause and json.loads(first.server_info.json_info)["status"] == "ready"
    )
    assert failure(admin.runtime.PauseGeneration, mode="nap")[0] == "INVALID_ARGUMENT"
    assert admin.runtime.PauseGeneration(mode="retract").message
    try:
        paused = next(states)
        assert (paused.is_pause, paused.revision, paused.instance_id) == (
            True,
            first.revision + 1,
            first.instance_id,
        )
        assert rpc.scheduler.GetServerInfo().is_paused and rpc.runtime.FlushCache().success
        waiting = rpc.runtime.TextGenerate(
            text=COUNT, sampling_params={"max_new_tokens": 3, "temperature": 0}
        )
        refused = admin.runtime.UpdateWeightsFromDisk(model_path=str(model_dir / "nowhere"))
        assert not refused.success and "nowhere" in refused.message
        assert admin.runtime.UpdateWeightsFromDisk(model_path=str(model_dir)).success
        assert not waiting.done()
    finally:
        admin.runtime.ContinueGeneration()
    assert [reply.text for reply in waiting] == [" 6,"]
    assert any(not state.is_pause for state in states)
    for version in ("2", "default"):
        admin.post("/update_weight_version", new_version=version)
        assert json.loads(next(states).model_info.json_info)["weight_version"] == version
    states.cancel()


def test_both_services_start_and_stop_a_profile(rpc, admin, tmp_path):
    for name, stub in (("runtime", admin.runtime), ("scheduler", admin.scheduler)):
        assert stub.StartProfile(output_dir=str(tmp_path / name)).message
        list(rpc.runtime.TextGenerate(text=COUNT, sampling_params={"max_new_tokens": 2}))
        assert stub.StopProfile().message
        assert any((tmp_path / name).iterdir())
    assert not admin.scheduler.StopProfile().success


def test_trace_headers_continue_the_callers_trace():
    spans, headers = [], {"Traceparent": f"00-{TRACE}-{CALLER}-01"}
    body = json.dumps({"prompt": COUNT, "max_tokens": 1, "stream": True}).encode()
    with grpc_collector(spans) as endpoint:
        flags = ("--grpc-port", 0, "--threads", 1, "--enable-trace", "--otlp-traces-endpoint", endpoint)
        with start_server(*flags) as worker, connect(worker) as rpc:
            list(rpc.runtime.Complete(json_body=body, trace_headers=headers))
            list(
                rpc.runtime.Generate(
                    input_ids=[1], sampling_params={"max_new_tokens": 1}, trace_headers=headers
                )
            )
            list(rpc.runtime.Complete(json_body=body))
    assert [span.parent_span_id.hex() for span in spans if span.name == "request"] == [CALLER, CALLER, ""]
