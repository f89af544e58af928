"""Readers that fall behind, and readers that stop."""

import asyncio
import json
import socket
from http.client import HTTPResponse

import psutil
import pytest

from tests.frontend.monitor.helpers import PROMPT, body, scrape
from tests.support import wait_until
from tokenloom import RequestError
from tokenloom._frontend.replies.reply_stream import ReplyStream
from tokenloom._protocol.generation import Delta
from tokenloom._protocol.worker import Finish

LONG = {"max_new_tokens": 400, "ignore_eos": True, "seed": 1, "n": 2, "return_logprob": True}


def is_running(engine, rid):
    try:
        engine.generate("Hi", rid=rid, max_new_tokens=0)
    except RequestError:
        return True
    return False


def test_a_late_reader_gets_few_pieces_that_join_to_the_same_reply(make_engine):
    with make_engine() as engine:
        options = LONG | {"return_hidden_states": True}
        expected = engine.generate(PROMPT, **options)
        reading = engine.stream(PROMPT, rid="late", **options)
        pieces = [next(reading)]
        wait_until(lambda: not is_running(engine, "late"), "the replies are written, unread")
        pieces += reading
        assert len(pieces) < 100
        for whole in expected:
            own = [piece for piece in pieces if piece.index == whole.index]
            assert "".join(piece.text for piece in own) == whole.text and own[-1].finish_reason == "length"
            for name in ("token_ids", "logprobs", "hidden_states"):
                assert [item for piece in own for item in getattr(piece, name)] == getattr(whole, name)

        unread = engine.stream(PROMPT, rid="unread", **LONG)
        next(unread)
        wait_until(lambda: not is_running(engine, "unread"), "the replies are written, unread")
    assert sum(piece.finish_reason == "length" for piece in unread) == 2  # and it did not block the shutdown


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_engine_stream_that_nobody_reads_is_aborted(make_engine, in_a_loop):
    options = {"max_new_tokens": 8000, "ignore_eos": True, "n": 32, "rid": "idle"}
    with make_engine(slow_reader_timeout=0.2) as engine:

        async def read_late():
            reading = engine.astream(PROMPT, **options)
            await anext(reading)
            wait_until(lambda: not is_running(engine, "idle"), "it is aborted")
            async for _ in reading:
                pass

        with pytest.raises(RequestError, match=r"nobody read it for 0\.2 seconds") as failure:
            if in_a_loop:
                asyncio.run(read_late())
            else:
                reading = engine.stream(PROMPT, **options)
                next(reading)
                wait_until(lambda: not is_running(engine, "idle"), "it is aborted")
                list(reading)
        assert failure.value.status == 408


def test_neither_a_steady_reader_nor_a_long_wait_is_aborted():
    class Loop(asyncio.SelectorEventLoop):
        now = 0.0

        def time(self):
            return self.now

    async def run():
        loop, abandoned = asyncio.get_running_loop(), []
        generation = ReplyStream(1, lambda: abandoned.append(loop.now), 300)

        async def advance(seconds):
            loop.now += seconds
            for _ in range(3):
                await asyncio.sleep(0)

        def write(count, tokens=(), finish=None):
            for _ in range(count):
                fields = {"tokens": list(tokens), "finish": finish}
                generation.deliver(Delta(index=0, rid="", seed=0, prompt_ids=[], cached_tokens=0, **fields))

        write(5)
        for _ in range(5):
            await advance(299)
            await anext(generation)
        await advance(1000)
        write(1000, tokens=[7])
        await advance(299)
        assert not abandoned
        await advance(2)
        assert abandoned
        write(1, finish=Finish("abort"))
        *before, failure = [delta async for delta in generation]
        assert sum(len(delta.tokens) for delta in before) == 1000 and failure.finish.status == 408

    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(run())


def unread_stream(http, **fields):
    """A cumulative stream, whose events soon fill the socket's buffers."""
    data = json.dumps(body(stream=True, return_logprob=True, top_logprobs_num=20, **fields)).encode()
    connection = socket.socket()
    connection.settimeout(120)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((http.base_url.host, http.base_url.port))
    head = f"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def test_an_unread_http_stream_costs_little_memory_and_holds_up_nobody(serving):
    with serving() as (server, http):
        expected = http.post("/generate", json=body(1000, sampling={"sampling_seed": 1})).json()
        scrape(http)
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        with unread_stream(http, tokens=1000, sampling={"sampling_seed": 1}) as connection:
            wait_until(lambda: scrape(http)["num_requests_total"] == 2, "the reply is written, unread")
            assert http.post("/generate", json=body()).status_code == 200
            assert process.memory_info().rss - before < 40e6  # an event for each token would take 300 MB
            response = HTTPResponse(connection)
            response.begin()
            *events, done, _ = response.read().split(b"\n\n")
    assert done == b"data: [DONE]" and len(events) < 500
    assert json.loads(events[-1].removeprefix(b"data: "))["output_ids"] == expected["output_ids"]


@pytest.mark.parametrize("tokens", [300, 8000], ids=["written", "running"])
def test_a_connection_that_is_blocked_in_send_is_dropped(serving, tokens):
    with (
        serving("--slow-reader-timeout", 1) as (server, http),
        unread_stream(http, tokens=tokens) as connection,
    ):
        process = psutil.Process(server.process.pid)

        def is_open():
            return any(one.raddr == connection.getsockname() for one in process.net_connections())

        assert connection.recv(1, socket.MSG_PEEK)  # so it was accepted, and the reply has begun
        wait_until(lambda: not is_open(), "it is dropped", 30)
        wait_until(lambda: scrape(http)["num_running_reqs"] == 0, "its work stops")
        assert scrape(http)["num_requests_total"] == 1 and "Traceback" not in server.log()
