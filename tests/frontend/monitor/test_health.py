"""Starting, ready, draining and stuck."""

import asyncio
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.api.helpers import refusal
from tests.frontend.monitor.helpers import body, last_event, scrape, stream
from tests.support import wait_until
from tokenloom import RequestError
from tokenloom._frontend.pooling.vectors import PoolingCall, pool

PROBES = ["/health", "/ready", "/health_generate"]


def statuses(http):
    return {http.get(path).status_code for path in PROBES}


def all_say(http, state):
    return all(state in refusal(http.get(path), 503) for path in PROBES)


def port_of(server):
    process = psutil.Process(server.process.pid)
    wait_until(lambda: any(one.status == "LISTEN" for one in process.net_connections()), "the port opens")
    return process.net_connections()[0].laddr.port


@pytest.fixture
def loading(serving, tmp_path, monkeypatch):
    monkeypatch.setenv("LOAD_GATE", str(tmp_path / "gate"))
    with serving(wait=False) as (server, http):
        http.base_url = f"http://127.0.0.1:{port_of(server)}"
        yield server, http, (tmp_path / "gate").touch


def test_while_the_model_loads_probes_say_starting_and_requests_wait(loading):
    server, http, finish_loading = loading
    with socket.create_connection((http.base_url.host, http.base_url.port)) as early:
        early.sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n")
        with socket.create_connection(early.getpeername()) as impatient:
            impatient.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # a reset
            impatient.sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n")
            assert all_say(http, "starting")
        assert http.head("/health").status_code == 503
        finish_loading()
        assert early.recv(100).startswith(b"HTTP/1.1 200")
    assert statuses(http) == {200} and "Traceback" not in server.log()


def test_sigterm_during_the_load_exits_0(loading):
    server, http, _ = loading
    assert all_say(http, "starting")
    server.process.terminate()
    assert server.process.wait(60) == 0 and "Traceback" not in server.log()


def test_sigterm_refuses_new_work_lets_streams_finish_and_exits_0(serving, tmp_path):
    with serving() as (server, http), stream(http, 50, gate=tmp_path / "gate") as response:
        server.process.terminate()
        wait_until(lambda: statuses(http) == {503}, "it drains")
        assert all_say(http, "draining")
        assert "draining" in refusal(httpx.post(f"{server.url}/generate", json=body(), timeout=120), 503)
        (tmp_path / "gate").touch()
        assert len(last_event(response)["output_ids"]) == 50
        assert server.process.wait(60) == 0 and "Traceback" not in server.log()


@pytest.mark.parametrize("rest", ["/pause_generation", "/release_memory_occupation"])
def test_a_resting_server_is_alive_and_sigterm_ends_what_waits(serving, rest):
    with ThreadPoolExecutor() as pool, serving("--watchdog-timeout", 0.05) as (server, http):
        assert http.post(rest).status_code == 200
        waiting = pool.submit(http.post, "/generate", json=body())
        wait_until(lambda: scrape(http)["num_queue_reqs"] == 1, "the request waits")
        with pytest.raises(TimeoutError):
            waiting.result(0.3)  # several times the watchdog's patience
        assert statuses(http) == {200}
        server.process.terminate()
        assert "shutting down" in refusal(waiting.result(), 503)
        assert server.process.wait(60) == 0 and "stuck" not in server.log()


def test_sigterm_in_a_wait_ends_what_is_held_once_the_rest_has_finished(serving):
    with ThreadPoolExecutor() as pool, serving() as (server, http), stream(http, 50, "dawdle") as response:
        pool.submit(http.post, "/pause_generation", json={"mode": "wait"})
        wait_until(lambda: http.get("/is_paused").json()["is_paused"], "it is paused")
        held = pool.submit(http.post, "/generate", json=body())
        wait_until(lambda: scrape(http)["num_queue_reqs"] == 1, "the request waits")
        server.process.terminate()
        assert len(last_event(response)["output_ids"]) == 50
        assert server.process.wait(10) == 0  # half of the grace
        assert "shutting down" in refusal(held.result(), 503)


def test_a_worker_that_takes_no_step_is_replaced(serving, tmp_path, monkeypatch):
    monkeypatch.setenv("LOAD_GATE", str(may_load := tmp_path / "load"))
    may_load.touch()
    with serving("--watchdog-timeout", 3, "--crash-dump-folder", tmp_path) as (server, http):
        may_load.unlink()
        with stream(http, gate=tmp_path / "gate"):
            wait_until((tmp_path / "gate.reached").exists, "the worker hangs")
        wait_until(lambda: http.get("/health").status_code == 503, "it is stuck, though the caller has left")
        assert all_say(http, "restarting") and all_say(http, "stuck")
        assert "stuck" in server.log() and list(tmp_path.glob("crash-*.jsonl"))
        may_load.touch()
        wait_until(lambda: statuses(http) == {200}, "it recovers")
        assert scrape(http)["num_aborted_requests_total"] == 1

        may_load.unlink()
        (worker,) = psutil.Process(server.process.pid).children()
        worker.send_signal(signal.SIGSTOP)
        assert "stuck" in refusal(http.get("/health_generate"), 503)
        wait_until(lambda: not worker.is_running(), "it is ended")


def test_health_stays_200_through_prefills_that_outlast_the_watchdog(serving, monkeypatch):
    monkeypatch.setenv("PROMPT_STEP_SECONDS", "0.04")  # so each prompt takes at least 4.4 seconds
    prompts = [[token] * 7000 for token in (100, 101)]
    flags = "--watchdog-timeout", 4, "--chunked-prefill-size", 64
    with ThreadPoolExecutor() as pool, serving(*flags) as (server, http):
        reply = pool.submit(http.post, "/generate", json=body(1, input_ids=prompts))
        seen = []
        wait_until(lambda: seen.append(statuses(http)) or reply.done(), "the prompts are read")
        assert reply.result().status_code == 200 and "stuck" not in server.log()
        assert len(seen) > 3 and set().union(*seen) == {200}


def test_a_drain_lets_in_the_rest_of_an_embedding_call_and_no_new_one(make_engine):
    async def drain_under_a_call(frontend):
        call = asyncio.create_task(pool(frontend, PoolingCall(inputs=[[1, 2]] * 300)))  # sent in slices
        await asyncio.sleep(0)
        frontend.health.drain()
        return await call

    with make_engine(is_embedding=True) as engine:
        runtime = engine._runtime
        assert len(runtime.run(lambda: drain_under_a_call(runtime.frontend))) == 300
        with pytest.raises(RequestError, match="draining"):
            engine.embed("Hi")
