"""Clients that hold a connection without making a request of it."""

import contextlib
import json
import select
import socket
import sys

import httpx
import pytest

from tests import support

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
LOW_LIMITS = """
import resource, sys
from tokenloom._api.transport import server
from tokenloom._cli import main
from tokenloom._frontend.requests import limits
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 120))
limits.RECEIVE_SECONDS = server._KEEP_ALIVE_SECONDS = float(sys.argv.pop(1))
main()
"""


@contextlib.contextmanager
def limited_server(model, seconds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "TOKENLOOM", [sys.executable, "-c", LOW_LIMITS, str(seconds)])
        with support.start_server("--threads", 1, model=model) as server:
            yield httpx.URL(server.url)
            assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def patient(tiny_model):
    with limited_server(tiny_model, 600) as url:
        yield url


@pytest.fixture(scope="module")
def impatient(tiny_model):
    with limited_server(tiny_model, 0.5) as url:
        yield url


def connect(url, start=b""):
    connection = socket.create_connection((url.host, url.port), timeout=120)
    connection.sendall(start)
    return connection


def refusal(connection):
    """The status and message of the last words on a connection."""
    with connection, connection.makefile("rb") as file:
        head, body = file.read().split(b"\r\n\r\n")
    error = json.loads(body)["error"]
    assert int(head.split()[1]) == error["code"]
    return error["code"], error["message"]


def is_served(connection):
    return connection.recv(4096).startswith(b"HTTP/1.1 200")


def test_one_connection_too_many_is_told_the_limit_and_the_others_go_on(patient):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(connect(patient)) for _ in range(40)]
        assert refusal(connect(patient, HEALTH)) == (
            503,
            "The server has reached its limit of 40 connections.",
        )
        for connection in held:
            connection.sendall(HEALTH)
            assert is_served(connection)
    support.wait_until(lambda: httpx.get(patient.join("/health")).is_success, "there is room again")


@pytest.mark.parametrize(
    "start",
    [
        b"GET /" + b"a" * 70_000,
        b"GET /health HTTP/1.1\r\nname: " + b"a" * 70_000 + b"\r\n\r\n",
        b"GET /health HTTP/1.1\r\nendless: " + b"a" * 600_000,
        b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 12_000,
        b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\n" + b"a: b\r\n" * 12_000,
    ],
    ids=["url", "header", "endless header", "many headers", "trailers"],
)
def test_a_large_head_is_refused(patient, start):
    assert refusal(connect(patient, start)) == (431, "The URL and headers are larger than 64 KiB.")


def test_heads_below_the_limit_do_not_add_up(patient):
    with httpx.Client(base_url=patient, headers={"name": "a" * 60_000}) as http:
        assert all(http.post("/tokenize", json={"prompt": "a" * 70_000}).is_success for _ in range(3))


def test_what_is_not_http_gets_the_usual_shape_of_error(patient):
    assert refusal(connect(patient, b"\x16\x03\x01 hello")) == (400, "The request is not valid HTTP.")


def test_endless_pipelining_drops_the_connection(patient):
    with connect(patient, HEALTH * 1000) as connection, contextlib.suppress(ConnectionResetError):
        assert connection.makefile("rb").read().count(b"200 OK") < 1000


@pytest.mark.parametrize(
    "start", [b"GET /health HTTP/1.1\r\nname: ", b"POST /generate HTTP/1.1\r\ncontent-length: 999999\r\n\r\n"]
)
def test_a_request_that_trickles_is_refused(impatient, start):
    connection = connect(impatient, start)
    while not select.select([connection], [], [], 0.1)[0]:
        connection.sendall(b"a")
    assert refusal(connection) == (408, "The request came too slowly: less than 64 KiB in 0.5 seconds.")


@pytest.mark.parametrize("start", [b"", b"\r\n"])
def test_a_connection_that_asks_for_nothing_is_closed(impatient, start):
    with connect(impatient, start) as connection:
        assert connection.recv(1) == b""


def test_waiting_for_a_reply_is_not_idling(impatient):
    body = b'{"text": "a", "sampling_params": {"max_new_tokens": 1}}'
    httpx.post(impatient.join("/pause_generation")).raise_for_status()
    with connect(
        impatient, b"POST /generate HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    ) as held:
        for _ in range(2):
            with connect(impatient) as idle:
                assert idle.recv(1) == b""
        httpx.post(impatient.join("/continue_generation")).raise_for_status()
        assert is_served(held)
