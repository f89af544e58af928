"""Requests that end early: the client leaves, the caller aborts, the queue is full, the server stops."""

import contextlib
import json
import signal
import socket

import httpx
import pytest

from tests.api.helpers import COUNT, HI, generate, is_drained, post, refusal
from tests.support import PROJECT, wait_until

ENDLESS = 4000
QUEUE = 3


@pytest.fixture(scope="module")
def narrow(start_server):
    """Runs one request at a time."""
    flags = ["--max-running-requests", 1, "--max-queued-requests", QUEUE, "--chunked-prefill-size", 16]
    processors = [f"{name}=tests.api.processors:{name}" for name in ("favour", "log_steps")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(PROJECT), prepend=":")
        with start_server(*flags, "--logit-processors", *processors) as running:
            yield running
            assert "Traceback" not in running.log()


@pytest.fixture
def http(narrow):
    with httpx.Client(base_url=narrow.url, timeout=120) as client:
        yield client
        client.post("/abort_request", json={"abort_all": True})
        wait_until(lambda: is_drained(client), "the server is drained")


def is_running(http, rid):
    """A batch with a repeated id is always refused, and the message names the first id that is taken."""
    body = {"text": ["a"] * 3, "rid": [rid, "twice", "twice"]}
    return rid in refusal(http.post("/generate", json=body))


@contextlib.contextmanager
def pending(http, rid, path="/v1/completions", **body):
    """A request whose client leaves, without reading, when the block ends."""
    data = json.dumps({"rid": rid, **body}).encode()
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
        wait_until(lambda: is_running(http, rid), "the request has arrived")
        yield
    wait_until(lambda: not is_running(http, rid), "the server has dropped the request")


def endless(log, **fields):
    logged = {"custom_logit_processor": "log_steps", "custom_params": {"path": str(log)}}
    return {"max_tokens": ENDLESS, "ignore_eos": True, **logged, **fields}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [("/v1/completions", {"prompt": COUNT, "n": 3}), ("/v1/chat/completions", {"messages": HI})],
)
def test_leaving_mid_decode_stops_the_work(http, tmp_path, path, fields, stream):
    log = tmp_path / "steps"
    with pending(http, "leaver", path, **endless(log, **fields, stream=stream)):
        wait_until(log.exists, "it decodes")
    assert is_drained(http)  # at the first try, since the worker hears of the abort before the flush
    assert log.stat().st_size < ENDLESS


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_mid_prefill_stops_the_work(http, tmp_path, stream):
    with pending(http, "leaver", **endless(tmp_path / "steps", prompt=[100] * ENDLESS, stream=stream)):
        assert not is_drained(http)
    wait_until(lambda: is_drained(http), "the server is drained")
    assert not (tmp_path / "steps").exists()


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_left_in_the_queue_never_runs(http, tmp_path, stream):
    with pending(http, "blocker", **endless(tmp_path / "blocker", prompt=COUNT)):
        wait_until((tmp_path / "blocker").exists, "the first request decodes")
        with pending(http, "leaver", **endless(tmp_path / "steps", prompt=COUNT, stream=stream)):
            pass
    wait_until(lambda: is_drained(http), "the server is drained")
    assert not (tmp_path / "steps").exists()


def test_a_full_queue_refuses_at_once_and_the_server_stays_healthy(http, tmp_path):
    with (
        pending(http, "blocker", **endless(tmp_path / "steps", prompt=COUNT)),
        contextlib.ExitStack() as queue,
    ):
        wait_until((tmp_path / "steps").exists, "the first request decodes")
        for place in range(QUEUE):
            queue.enter_context(pending(http, f"waiter{place}", prompt=COUNT))
        for stream in (False, True):
            response = http.post("/v1/completions", json={"prompt": COUNT, "stream": stream})
            assert "queue" in refusal(response, 429) and int(response.headers["retry-after"]) > 0
        assert http.get("/health_generate").status_code == 200


def data_lines(response):
    return (line.removeprefix("data: ") for line in response.iter_lines() if line)


def endless_stream(http, tokens=ENDLESS, **body):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True}
    return http.stream(
        "POST", "/generate", json={"text": COUNT, "sampling_params": sampling, "stream": True, **body}
    )


@pytest.mark.parametrize("target", [{"rid": "mine"}, {"abort_all": True}])
def test_an_aborted_request_ends_with_what_it_has(http, target):
    with endless_stream(http, rid="mine") as response:
        assert http.post("/abort_request", json={"rid": "another"}).status_code == 200
        assert is_running(http, "mine")
        http.post("/abort_request", json=target)
        *_, last, done = data_lines(response)
    result = json.loads(last)
    assert (result["meta_info"]["finish_reason"]["type"], done) == ("abort", "[DONE]")
    assert 0 < len(result["output_ids"]) < ENDLESS


def test_a_dropped_turn_leaves_its_session_as_it_was(http):
    params = {"id": post(http, "/open_session", streaming=True)}
    first = generate(http, text=COUNT, session_params=params, return_prompt_token_ids=True)
    with endless_stream(http, session_params=params, rid="dropped") as response:
        next(data_lines(response))
    wait_until(lambda: not is_running(http, "dropped"), "the server has dropped the turn")
    third = generate(http, input_ids=[100], session_params=params, return_prompt_token_ids=True)
    assert third["prompt_token_ids"] == [*first["prompt_token_ids"], *first["output_ids"], 100]


def test_a_named_logit_processor_gets_its_params(http):
    result = generate(http, {"custom_params": {"token": 777}}, text=COUNT, custom_logit_processor="favour")
    assert result["output_ids"] == [777] * 6
    body = {"prompt": COUNT, "custom_logit_processor": "favour", "stream": True}
    assert "KeyError" in refusal(http.post("/v1/completions", json=body))


def is_refusing(url):
    return httpx.post(f"{url}/generate", json={"text": COUNT, "rid": "long"}, timeout=120).status_code == 503


def test_sigterm_lets_streams_finish_and_a_second_signal_ends_them(start_server):
    with (
        start_server("--threads", 1) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
        endless_stream(http, rid="long") as long,
        endless_stream(http, tokens=60) as short,
    ):
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: is_refusing(server.url), "new work is refused")
        *_, last, done = data_lines(short)
        assert (json.loads(last)["meta_info"]["finish_reason"]["type"], done) == ("length", "[DONE]")
        server.process.send_signal(signal.SIGINT)
        *_, last, done = data_lines(long)
        assert (json.loads(last)["error"]["code"], done) == (503, "[DONE]")
        assert server.process.wait(60) == 0 and "Traceback" not in server.log()
