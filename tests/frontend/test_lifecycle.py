"""Every choice ends exactly once, whatever ends it."""

import asyncio
import struct

import pytest

from tests.frontend.scripted import ScriptedWorker, in_loop, request
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Failed, Finish


@in_loop
async def test_choices_are_indexed_prompt_by_prompt(tokenizer):
    worker = ScriptedWorker(tokenizer)
    generation = await worker.frontend.generate([request("a", n=2), request("b", n=3)])
    assert [sent.sampling.sample_index for sent in worker.submits] == [0, 1, 0, 1, 2]
    for position, sent in reversed(list(enumerate(worker.submits))):
        worker.say([100 + position], Finish("length"), id=sent.id)
    results = await generation.results()
    assert [(result.index, result.tokens) for result in results] == [(i, [100 + i]) for i in range(5)]
    assert [tokenizer.decode(result.prompt_ids) for result in results] == list("aabbb")


@in_loop
async def test_closing_aborts_only_what_still_runs_and_frees_the_rid(tokenizer):
    worker = ScriptedWorker(tokenizer)
    generation = await worker.frontend.generate([request(n=3, rid="mine")])
    worker.say([5], Finish("length"))
    generation.close()
    generation.close()
    assert worker.aborted == [sent.id for sent in worker.submits[:2]]

    worker.say([6], id=worker.aborted[0])  # was already on its way
    assert [delta.tokens for delta in await worker.reply(request(rid="mine"), [7])] == [[7]]


@in_loop
async def test_cancelling_the_reader_aborts_the_request(tokenizer):
    worker = ScriptedWorker(tokenizer)
    reader = asyncio.create_task((await worker.frontend.generate([request()])).results())
    await asyncio.sleep(0)
    reader.cancel()
    await asyncio.wait([reader])
    assert worker.aborted == [worker.submits[0].id]


@in_loop
async def test_abort_reaches_every_sample_of_one_rid_and_no_other(tokenizer):
    worker = ScriptedWorker(tokenizer)
    await worker.frontend.generate([request(n=2, rid="a"), request(rid="ab")])
    for unknown in (None, "", "b"):
        worker.frontend.abort(unknown)
    worker.frontend.abort("a")
    assert sorted(worker.aborted) == [sent.id for sent in worker.submits[:2]]
    with pytest.raises(RequestError, match="'ab'"):
        await worker.frontend.generate([request(rid="ab")])


@in_loop
async def test_a_failed_worker_fails_running_waiting_and_later_calls(tokenizer):
    worker = ScriptedWorker(tokenizer)
    generation = await worker.frontend.generate([request(n=2)])
    flush = asyncio.create_task(worker.frontend.control.flush_cache())
    await asyncio.sleep(0)
    worker.deliver(Failed("It broke."))

    expected = Finish("abort", message="It broke.", status=503)
    assert [delta.finish async for delta in generation] == [expected] * 2
    assert not worker.frontend.healthy
    for call in (flush, worker.frontend.generate([request()])):
        with pytest.raises(RequestError, match="It broke") as failure:
            await call
        assert failure.value.status == 503


@pytest.mark.parametrize(("wanted", "rows"), [("all", [[0, 1], [2, 3]]), ("last", [[2, 3]])])
@in_loop
async def test_hidden_states_end_at_the_stop_string(tokenizer, wanted, rows):
    worker = ScriptedWorker(tokenizer)
    generation = await worker.frontend.generate([request(stop="b", hidden_states=wanted)])
    worker.say(tokenizer.encode("a b c"), hidden_states=struct.pack("<6f", *range(6)))
    worker.say(tokenizer.encode(" d"), Finish("length"), hidden_states=struct.pack("<2f", 6, 7))
    assert list(map(list, (await generation.results())[0].hidden_states)) == rows
