"""A split request gets one plain worker's reply, and its pages really travel."""

import random
import shutil

import pytest

from tests.api.router.launcher import free_ports
from tests.frontend.control.helpers import save_trained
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

LONGER = {"max_new_tokens": 70}


@pytest.mark.parametrize("length", [2, 32, 33, 64, 65, 700])
def test_every_whole_page_before_the_last_token_travels(plain, prefill, decode, length):
    request = body(new_prompt(length), top_logprobs_num=2)
    first, reply = (response.json() for response in send_both(prefill, decode, request))
    expected = plain.ask(request)
    assert bits(reply) == bits(expected)
    assert reply["meta_info"]["output_top_logprobs"] == expected["meta_info"]["output_top_logprobs"]
    assert first["output_ids"] == expected["output_ids"][:1]
    assert moved(reply) == (length - 1) // 32 * 32
    prefill.wait_until_drained()


def test_many_at_once_with_shared_prefixes_and_constraints(plain, prefill, decode, threads):
    shared, options = new_prompt(100), [{}, {"regex": "[a-f]{9}"}, {"frequency_penalty": 1.0}]
    requests = [
        body(shared + new_prompt(40 + 31 * index), sampling_params=options[index % 3]) for index in range(12)
    ]
    replies = list(threads.map(lambda request: split(prefill, decode, request), requests))
    for request, reply in zip(requests, replies, strict=True):
        assert bits(reply) == bits(plain.ask(request))
        assert moved(reply) + reply["meta_info"]["cached_tokens"] >= len(request["input_ids"]) - 32
    prefill.wait_until_drained()


def test_pages_that_decode_has_cached_are_not_sent(plain, prefill, decode):
    start = new_prompt(170)
    decode.ask(body(start))
    request, before = body(start + new_prompt(100)), prefill.gauge("transferred_tokens")
    reply = split(prefill, decode, request)
    assert bits(reply) == bits(plain.ask(request))
    assert (reply["meta_info"]["cached_tokens"], moved(reply)) == (170, 256 - 170)
    assert prefill.gauge("transferred_tokens") - before == 256 - 160


def test_pages_travel_while_the_prompt_is_still_being_read(prefill, decode, threads):
    request, before = body(new_prompt(11000)) | prefill.room(), decode.gauge("transferred_tokens")
    decoding = threads.submit(decode.ask, request)
    wait_until(lambda: prefill.gauge("prefill_prealloc_queue_reqs"), "decode waits in the room")
    prefill.ask({"server_args": {"chunked_prefill_size": 1}}, "/set_internal_state")
    reading = threads.submit(prefill.ask, request)
    wait_until(lambda: decode.gauge("transferred_tokens") > before, "the first page has come")
    with prefill.paused():
        assert prefill.load()["num_running_reqs"] == 1
        prefill.ask({"server_args": {"chunked_prefill_size": 48}}, "/set_internal_state")
    reading.result()
    assert moved(decoding.result()) == 10976


def test_batches_and_samples(plain, prefill, decode):
    request = body([new_prompt(100), new_prompt(70)], sampling_params={"n": 3})
    room = prefill.room()
    lists = {name: [value] * 2 for name, value in room.items()} | {"bootstrap_room": [new_room(), new_room()]}
    replies = split(prefill, decode, request | lists)
    assert list(map(bits, replies)) == list(map(bits, plain.ask(request)))
    assert list(map(moved, replies)) == [96, 0, 0, 64, 0, 0]
    one_room = split(prefill, decode, body([new_prompt(100), new_prompt(70)], bootstrap_room=2**63 - 1))
    assert list(map(moved, one_room)) == [96, 64]


def test_supplied_embeddings_are_part_of_the_key(plain, prefill, decode):
    width, rng = plain.http.get("/server_info").json()["hidden_size"], random.Random(0)
    one, two, three = ([[rng.random() for _ in range(width)] for _ in range(40)] for _ in range(3))
    reply = split(prefill, decode, body(None, input_embeds=one))
    assert (bits(reply), moved(reply)) == (bits(plain.ask(body(None, input_embeds=one))), 32)
    assert not moved(
        split(prefill, decode, body(None, input_embeds=two), decode_fields={"input_embeds": three})
    )


@pytest.mark.parametrize("field", ["input_ids", "cache_salt"])
def test_another_prompt_or_salt_gets_no_pages(plain, prefill, decode, field):
    request = body(new_prompt())
    differs = {field: "other" if field == "cache_salt" else new_prompt()}
    reply = split(prefill, decode, request, decode_fields=differs)
    assert (bits(reply), moved(reply)) == (bits(plain.ask(request | differs)), 0)
    assert "its prompt, adapter or cache salt differs" in decode.server.log()
    prefill.wait_until_drained()


def test_another_precision_gets_no_pages(model, prefill):
    with start_worker(model, "decode", "--quantization", "int8") as other:
        assert not moved(split(prefill, other, body(new_prompt())))
        assert "its weights, precision or numerics differ" in other.server.log()


def test_weights_match_by_content_and_follow_updates(model, decode, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copy)
    trained = save_trained(model, tmp_path / "trained")
    with start_worker(copy, "prefill", "--disable-radix-cache") as prefill:
        for folder, expected in ((None, 192), (trained, 0), (model, 192)):
            if folder:
                prefill.ask({"model_path": str(folder)}, "/update_weights_from_disk")
            assert moved(split(prefill, decode, body(new_prompt()))) == expected


def test_each_prefill_replica_is_found_by_room_or_by_name(model, plain, decode):
    port, _ = free_ports(2)
    with start_worker(model, "prefill", "--dp-size", 2, "--disaggregation-bootstrap-port", port) as prefill:
        for room, replica in ((10**6, None), (10**6 + 1, None), (10**6 + 2, 1)):
            request = body(new_prompt(), bootstrap_room=room, bootstrap_port=port)
            first, reply = send_both(
                prefill,
                decode,
                request | {"routed_dp_rank": replica},
                decode_fields={"routed_dp_rank": None, "disagg_prefill_dp_rank": replica},
            )
            assert first.json()["meta_info"]["dp_rank"] == (replica or room % 2)
            assert (bits(reply.json()), moved(reply.json())) == (bits(plain.ask(request)), 192)


def test_one_command_starts_both_roles(model, plain, threads):
    requests = [body(new_prompt(length)) for length in (20, 200, 500)]
    scored = body(new_prompt(), logprob_start_len=0)
    with start_worker(model, "both") as both:
        replies = list(threads.map(both.ask, requests))
        assert list(map(bits, replies)) == [bits(plain.ask(request)) for request in requests]
        assert list(map(moved, replies)) == [0, 192, 480]
        ours, theirs = (one.ask(scored)["meta_info"]["input_token_logprobs"] for one in (both, plain))
        assert ours == theirs
        assert 'transferred_tokens_total{model_name="tiny"} 672' in both.http.get("/metrics").text
        samples = both.ask(body(new_prompt(), sampling_params={"n": 3}))
        assert [moved(one) + one["meta_info"]["cached_tokens"] for one in samples] == [192, 199, 199]


def test_probes_and_requests_with_no_room_need_no_peer(plain, prefill, decode):
    request = body(new_prompt())
    for worker, mode in ((prefill, "prefill"), (decode, "decode"), (plain, "null")):
        assert worker.http.get("/health_generate").is_success
        for route in ("/server_info", "/model_info"):
            assert worker.http.get(route).json()["disaggregation_mode"] == mode
        assert bits(worker.ask(request)) == bits(plain.ask(request))
    assert (
        decode.http.get("/v1/loads?include=disagg").json()["loads"][0]["disaggregation"]["mode"] == "decode"
    )


def test_a_crowd_in_small_pools_with_aborts_keeps_its_bits_and_drains(model, plain, tmp_path, threads):
    rng, starts = random.Random(0), [new_prompt(100) for _ in range(3)]
    requests = [
        body(rng.choice(starts) + new_prompt(rng.randint(1, 200)), rid=str(index), sampling_params=LONGER)
        for index in range(48)
    ]
    flags = ("--max-total-tokens", 640, "--enable-hierarchical-cache", "--hicache-storage-dir", tmp_path)
    with start_worker(model, "both", "--chunked-prefill-size", 40, *flags) as both:
        replies = [threads.submit(both.ask, request) for request in requests]
        for index in range(0, len(requests), 4):
            replies[index].result()
            both.post({"rid": str(index + 6)}, "/abort_request")
        for request, reply in zip(requests, replies, strict=True):
            tokens, logprobs = bits(reply.result())
            assert len(tokens) == 70 or int(request["rid"]) % 4 == 2
            assert logprobs == bits(plain.ask(request))[1][: len(tokens)]
        assert both.gauge("transferred_tokens") > 0
        both.wait_until_drained()
