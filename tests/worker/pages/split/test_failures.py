"""One side fails. Unless a test shortens it, the wait for a peer is longer than the client's."""

import contextlib
import random
import socket

import psutil
import pytest

from tests.api.router.launcher import free_ports
from tests.support import wait_until
from tests.worker.pages.split.helpers import (
    bits,
    body,
    moved,
    new_prompt,
    new_room,
    send_both,
    split,
    start_worker,
)
from tokenloom import Engine, StartupError
from tokenloom._worker.pages.split.channel import Channel
from tokenloom._worker.pages.split.frames import encode

SECRET = "a secret of some length"


def waiting_halves(prefill, decode, threads, request):
    """Both halves are under way, and the paused prefill worker has not begun."""
    decoding, reading = threads.submit(decode.post, request), threads.submit(prefill.post, request)
    wait_until(lambda: prefill.load()["num_waiting_reqs"], "prefill holds the request")
    wait_until(lambda: decode.gauge("decode_transfer_queue_reqs"), "decode waits for pages")
    return reading, decoding


def room_at(port):
    return {"bootstrap_host": "localhost", "bootstrap_port": port, "bootstrap_room": new_room()}


def test_decode_is_told_at_once_of_an_abort_on_prefill_and_recomputes(plain, prefill, decode, threads):
    request = body(new_prompt(), rid="one") | prefill.room()
    with prefill.paused():
        _, decoding = waiting_halves(prefill, decode, threads, request)
        prefill.post({"rid": "one"}, "/abort_request")
        reply = decoding.result().json()
    assert (bits(reply), moved(reply)) == (bits(plain.ask(request)), 0)
    prefill.wait_until_drained()
    decode.wait_until_drained()


def test_prefill_is_told_at_once_of_an_abort_on_decode(prefill, decode, threads):
    with prefill.paused():
        halves = waiting_halves(prefill, decode, threads, body(new_prompt(), rid="two") | prefill.room())
        decode.post({"rid": "two"}, "/abort_request")
        for half in halves:
            assert half.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
    prefill.wait_until_drained()
    decode.wait_until_drained()


def test_pages_wait_for_a_late_decode_half_or_for_its_abort(prefill, decode, threads):
    late, aborted = (body(new_prompt(), rid=rid) | prefill.room() for rid in ("late", "aborted"))
    for request in (late, aborted):
        prefill.ask(request)
    assert prefill.gauge("prefill_inflight_queue_reqs") == 2
    assert moved(decode.ask(late)) == 192
    with decode.paused():
        threads.submit(decode.post, aborted)
        wait_until(lambda: decode.gauge("decode_prealloc_queue_reqs"), "decode holds the request")
        decode.post({"rid": "aborted"}, "/abort_request")
    prefill.wait_until_drained()


def test_a_lone_half_times_out_and_both_sides_drain(model, plain):
    flags = ("--disaggregation-timeout", 0.3)
    with start_worker(model, "prefill", *flags) as prefill, start_worker(model, "decode", *flags) as decode:
        prefill.ask(body(new_prompt()) | prefill.room())
        request = body(new_prompt()) | prefill.room()
        assert bits(decode.ask(request)) == bits(plain.ask(request))
        with socket.create_server(("127.0.0.1", 0)) as mute:
            assert bits(decode.ask(request | room_at(mute.getsockname()[1]))) == bits(plain.ask(request))
        assert decode.gauge("recomputed_reqs") == 2
        prefill.wait_until_drained()
        decode.wait_until_drained()


def test_decode_recomputes_when_prefill_dies_or_is_not_there(model, plain, decode, threads):
    with start_worker(model, "prefill") as prefill:
        request = body(new_prompt()) | prefill.room()
        decoding = threads.submit(decode.ask, request)
        wait_until(lambda: prefill.gauge("prefill_prealloc_queue_reqs"), "decode waits in the room")
        [worker] = psutil.Process(prefill.server.process.pid).children()
        worker.kill()
        assert bits(decoding.result()) == bits(plain.ask(request))
        wait_until(lambda: "serves again" in prefill.server.log(), "it is back, at the port that it chose")
        assert moved(split(prefill, decode, body(new_prompt()))) == 192
    request = body(new_prompt()) | room_at(free_ports(1)[0])
    assert bits(decode.ask(request)) == bits(plain.ask(request))
    decode.wait_until_drained()


def test_prefill_answers_and_drains_when_decode_dies(model, prefill, threads):
    with start_worker(model, "decode") as decode, prefill.paused():
        request = body(new_prompt()) | prefill.room()
        threads.submit(decode.post, request)
        wait_until(lambda: prefill.gauge("prefill_prealloc_queue_reqs"), "decode waits in the room")
        reading = threads.submit(prefill.ask, request)
        wait_until(lambda: prefill.load()["num_waiting_reqs"], "prefill holds the request")
        server = psutil.Process(decode.server.process.pid)
        for process in [server, *server.children()]:
            with contextlib.suppress(psutil.NoSuchProcess):  # the worker ends with its server
                process.kill()
    assert len(reading.result()["output_ids"]) == 1
    prefill.wait_until_drained()


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_prefill_refuses_gives_an_error_and_no_tokens(prefill, decode, stream):
    request = body(new_prompt(12100), stream=stream, sampling_params={"n": 2})
    refused, reply = send_both(prefill, decode, request)
    assert refused.status_code == 400
    assert stream or reply.status_code == 400
    assert "The prefill worker refused the request: The prompt has 12100 tokens" in reply.text
    assert "output_ids" not in reply.text
    decode.wait_until_drained()


def test_a_refusal_by_the_prefill_worker_itself_reaches_decode(model, decode, threads):
    with start_worker(model, "prefill", "--max-queued-requests", 0, "--max-running-requests", 1) as prefill:
        with prefill.paused():
            first = threads.submit(prefill.ask, body(new_prompt()))
            wait_until(lambda: prefill.load()["num_waiting_reqs"], "the only place is taken")
            assert [one.status_code for one in send_both(prefill, decode, body(new_prompt()))] == [429, 429]
        first.result()


def test_control_calls_reach_a_request_that_waits_for_pages(plain, prefill, decode, threads):
    request = body(new_prompt()) | prefill.room()
    decoding = threads.submit(decode.ask, request)
    wait_until(lambda: decode.gauge("decode_transfer_queue_reqs"), "decode waits for pages")
    assert decode.post({"mode": "retract"}, "/pause_generation").is_success
    assert decode.load()["num_used_tokens"] == decode.gauge("decode_transfer_queue_reqs") == 0
    decode.post({}, "/continue_generation")
    assert bits(decoding.result()) == bits(plain.ask(request))
    prefill.ask(body(new_prompt()) | prefill.room())
    assert prefill.post({}, "/flush_cache").is_success
    assert prefill.load()["num_used_tokens"] == 0


@pytest.mark.parametrize("fault", ["flipped bit", "cut short"])
def test_only_the_pages_before_a_damaged_frame_are_used(plain, prefill, decode, threads, fault):
    request = body(new_prompt()) | prefill.room()
    prefill.ask(request)
    page_bytes = round(prefill.load()["memory"]["kv_cache_gb"] * 2**30 / 512)
    with socket.create_server(("127.0.0.1", 0)) as relay:
        decoding = threads.submit(decode.ask, request | {"bootstrap_port": relay.getsockname()[1]})
        with (
            relay.accept()[0] as near,
            socket.create_connection(("127.0.0.1", request["bootstrap_port"])) as far,
        ):
            near.sendall(far.recv(4096))  # the greeting

            def pass_on():
                with contextlib.suppress(OSError):
                    while data := near.recv(4096):
                        far.sendall(data)

            threads.submit(pass_on)
            data = bytearray(far.makefile("rb").read())
            place = 2 * len(encode(b"", 0, bytes(page_bytes))) + 100
            data[place] ^= 1
            with contextlib.suppress(OSError):  # decode hangs up as soon as it meets the damage
                near.sendall(data if fault == "flipped bit" else data[:place])
                near.shutdown(socket.SHUT_WR)
            reply = decoding.result()
    assert (bits(reply), moved(reply)) == (bits(plain.ask(request)), 64)


def test_pages_go_only_to_those_who_know_the_secret(model, plain, prefill, decode):
    with (
        start_worker(model, "prefill", "--cluster-secret", SECRET) as guarded,
        start_worker(model, "decode", "--cluster-secret", SECRET) as knowing,
    ):
        assert moved(split(guarded, knowing, body(new_prompt()))) == 192
        for pair in ((guarded, decode), (prefill, knowing)):
            request = body(new_prompt())
            reply = split(*pair, request)
            assert (bits(reply), moved(reply)) == (bits(plain.ask(request)), 0)
            assert "cluster_secret differs" in pair[1].server.log()
        assert guarded.gauge("transferred_tokens") == 192
    assert prefill.post({}, "/flush_cache").is_success


def test_noise_on_the_bootstrap_port_harms_nothing(prefill, decode):
    address = "127.0.0.1", prefill.room()["bootstrap_port"]
    with socket.create_connection(address) as noisy, socket.create_connection(address) as silent:
        Channel(silent, 30).greet_server(None)
        noisy.sendall(random.Random(0).randbytes(1000))
        assert moved(split(prefill, decode, body(new_prompt()))) == 192


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"bootstrap_host": "0.0.0.0"}, "must be a loopback address"),
        ({"bootstrap_host": None}, "needs bootstrap_host"),
        ({"bootstrap_room": -1}, "bootstrap_room"),
        ({"bootstrap_port": 70000}, "bootstrap_port"),
        ({"bootstrap_room": [1, 2]}, "2 entries for 1 prompts"),
    ],
)
def test_a_bad_pairing_is_refused(prefill, decode, fields, cause):
    response = decode.post(body(new_prompt()) | prefill.room() | fields)
    assert response.status_code == 400
    assert cause in response.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"disaggregation_bootstrap_host": "0.0.0.0"}, "needs cluster_secret"),
        ({"disaggregation_timeout": 300}, "below watchdog_timeout"),
        ({}, "Cannot listen for decode workers"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(model, prefill, settings, cause):
    taken = prefill.room()["bootstrap_port"]
    with pytest.raises(StartupError, match=cause):
        Engine(
            model, disaggregation_mode="prefill", disaggregation_bootstrap_port=taken, threads=1, **settings
        )
