"""A large request is read in pieces and in turn, and its memory goes when it does."""

import asyncio
import gc
import json
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.frontend.scripted import ScriptedWorker, in_loop, request
from tokenloom._api.sglang.generate_request import GenerateRequest
from tokenloom._api.transport.http import _while_connected
from tokenloom._frontend.callers import Caller, calling
from tokenloom._frontend.offload import offload
from tokenloom._frontend.requests import collector, json_bodies
from tokenloom._frontend.requests.budget import Budget
from tokenloom._protocol.errors import RequestError

MB = 10**6


def random_json(rng, depth):
    kind = rng.randrange(5 if depth else 3)
    if kind < 2:
        return rng.choice([0, -1.5e3, True, None, 2**40, 'a,"]', "é\0"])
    if kind == 2:
        return [rng.choice([1, 0.25, False]) for _ in range(rng.randrange(30))]
    items = [random_json(rng, depth - 1) for _ in range(rng.randrange(5))]
    return items if kind == 3 else {f"k{index}": item for index, item in enumerate(items)}


def test_json_in_pieces_is_read_and_refused_as_it_is_whole(monkeypatch):
    monkeypatch.setattr(json_bodies, "_PIECE_BYTES", 8)
    rng = random.Random(1)
    for _ in range(1500):
        data = bytearray(
            b" " + json.dumps(random_json(rng, 3), indent=rng.choice([None, 1])).encode() + b"\n"
        )
        if rng.random() < 0.3:
            data[rng.randrange(len(data))] = rng.choice(b',[]"1 ')
        try:
            expected = msgspec.json.decode(data)
        except msgspec.DecodeError:
            with pytest.raises(msgspec.DecodeError):
                json_bodies.load_json(bytes(data))
        else:
            assert json_bodies.load_json(bytes(data)) == expected


def random_numbers(rng, depth):
    if not depth:
        return rng.choice([1, 2, 3] * 30 + [0.5, "a", None, [4]])
    return [random_numbers(rng, depth - 1) for _ in range(rng.randrange(7))]


def outcome(convert, value, to):
    try:
        return repr(convert(value, to))
    except msgspec.ValidationError as error:
        return f"refused: {error}"


def test_arrays_typed_in_pieces_are_taken_and_refused_as_they_are_whole(monkeypatch):
    monkeypatch.setattr(json_bodies, "_PIECE_NUMBERS", 3)
    rng, refused = random.Random(2), 0
    for _ in range(1500):
        numbers = random_numbers(rng, rng.randint(1, 3))
        name = rng.choice(["input_ids", "input_embeds", "priority", "text", "unknown"])
        value, to = rng.choice(
            [({name: numbers, "stream": True}, GenerateRequest), (numbers, list[list[float]] | None)]
        )
        expected = outcome(msgspec.convert, value, to)
        assert outcome(json_bodies.typed, value, to) == expected
        refused += expected.startswith("refused")
    assert 300 < refused < 1200


@in_loop
async def test_a_keys_large_calls_take_turns_and_no_other_waits_for_them(monkeypatch):
    monkeypatch.setattr("tokenloom._frontend.offload._LONGEST_HUGE_TURN", 600)
    budget, may_end, ran = Budget(1), threading.Event(), []
    alice, bob = Caller("alice"), Caller("bob")

    async def call(name, caller, megabytes, work=lambda: None):
        with calling(caller), budget.account() as account:
            await account.add(megabytes * MB, "its test")
            await offload(lambda: (ran.append(name), work()))

    first = asyncio.create_task(call("first", alice, 100, may_end.wait))
    leaves, last = (asyncio.create_task(call(name, alice, 100)) for name in ("leaves", "last"))
    try:
        await asyncio.gather(call("other key", bob, 100), call("smaller", alice, 10), call("small", alice, 1))
        assert "last" not in ran
        leaves.cancel()
    finally:
        may_end.set()
    await asyncio.gather(first, last)
    assert sorted(ran) == ["first", "last", "other key", "small", "smaller"]
    assert budget.used == 0


@in_loop
async def test_a_turn_passes_on_if_its_work_waits_or_gets_no_thread(monkeypatch):
    monkeypatch.setattr("tokenloom._frontend.offload._LONGEST_HUGE_TURN", 0.01)
    budget, may_end = Budget(1), threading.Event()

    async def call(work, threads=None):
        with budget.account() as account:
            await account.add(100 * MB, "its test")
            return await offload(work, threads)

    assert await asyncio.gather(call(lambda: may_end.wait(60)), call(may_end.set)) == [True, None]
    with ThreadPoolExecutor() as ended:
        pass
    with pytest.raises(RuntimeError):
        await call(int, ended)
    assert budget.used == 0 and not any(turn.locked() for turn in budget.turns.values())


@in_loop
async def test_a_request_that_is_aborted_while_it_is_prepared_is_aborted_as_it_starts(tokenizer):
    worker = ScriptedWorker(tokenizer)
    asked = [request(rid=rid, stop_token_ids=list(range(5000))) for rid in ("kept", "unwanted")]
    starting = asyncio.create_task(worker.frontend.generate(asked))
    await asyncio.sleep(0)
    assert not worker.submits
    worker.frontend.abort("unwanted")
    await starting
    assert worker.aborted == [worker.submits[1].id]


def test_one_long_first_item_does_not_make_a_piece_of_every_other(monkeypatch):
    calls = []
    monkeypatch.setattr(json_bodies, "_convert", lambda value, to: calls.append(to) or value)
    value = [[0] * 200_000] + [0] * 400_000
    assert json_bodies.typed(value, list) == value
    assert len(calls) < 2000


class Held:
    """Stands for a request's memory."""


@pytest.fixture
def collection_restored():
    yield
    gc.enable()


@in_loop
async def test_a_refused_request_is_freed_without_the_collector(collection_restored):
    gc.disable()
    alive = weakref.WeakSet()

    async def refuse():
        alive.add(held := Held())
        raise RequestError(f"No {type(held).__name__}.")

    try:
        await _while_connected(refuse(), asyncio.Event().wait)
    except RequestError:
        assert alive
    await asyncio.sleep(0)
    assert not alive


@in_loop
async def test_collection_pauses_for_large_requests_unless_memory_leaks(monkeypatch, collection_restored):
    monkeypatch.setattr(collector, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(collector, "resident_bytes", lambda: resident)
    resident, alive = 50 * MB, weakref.WeakSet()

    async def checks():
        for _ in range(10):
            await asyncio.sleep(0)

    with Budget(1, collector=collector.Collector()).account() as account:
        await account.add(MB, "its test")
        assert gc.isenabled()
        await account.add(100 * MB, "its test")
        alive.add(cycle := Held())
        cycle.itself = cycle
        del cycle
        await checks()
        assert alive and not gc.isenabled()
        resident += 1001 * MB
        await checks()
        assert not alive
    await checks()
    assert gc.isenabled()


@in_loop
async def test_thousands_of_replies_end_over_several_turns_of_the_loop(tokenizer):
    worker = ScriptedWorker(tokenizer)
    stream = await worker.frontend.generate([request(n=128) for _ in range(16)])
    stream.close()
    assert worker.frontend.unfinished_sequences
    assert sorted([delta.index async for delta in stream]) == list(range(2048))
    assert not worker.frontend.unfinished_sequences
    assert {submit.id for submit in worker.submits} <= set(worker.aborted)
