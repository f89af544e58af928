"""The memory that calls share: who waits, who is refused, and that all of it comes back."""

import asyncio
import contextlib
import random
import threading

import msgspec
import pytest

from tests.frontend.scripted import END, VOCABULARY, ScriptedWorker, in_loop, request
from tokenloom._frontend.callers import Caller, calling
from tokenloom._frontend.offload import offload_within
from tokenloom._frontend.replies.long_lists import LongList, as_it_is, lazily, write_in_pieces
from tokenloom._frontend.requests import json_bodies, limits
from tokenloom._frontend.requests.budget import Budget
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import SessionParams
from tokenloom._protocol.repeats import Repeats
from tokenloom._protocol.worker import Finish, LogprobOptions, Submit

MB = 10**6
ALICE, BOB = Caller("alice"), Caller("bob")


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def begin(budget, megabytes, caller=None):
    """An account, and the task that waits for so much."""
    with calling(caller) if caller else contextlib.nullcontext():
        account = budget.join()
    task = asyncio.create_task(account.add(megabytes * MB, "its test"))
    await settle()
    return account, task


@in_loop
async def test_large_calls_wait_in_order_and_small_ones_pass_them():
    budget = Budget(1)
    holder, _ = await begin(budget, 600)
    (_, first), (_, second), (_, small) = [await begin(budget, size) for size in (600, 100, 1)]
    assert (first.done(), second.done(), small.done()) == (False, False, True)
    holder.close()
    await asyncio.gather(first, second)
    assert budget.used == 701 * MB


@in_loop
async def test_a_key_that_floods_leaves_room_for_another():
    budget = Budget(1)
    flood = [await begin(budget, 10, ALICE) for _ in range(120)]
    assert 70 < sum(task.done() for _, task in flood) < 90
    assert (await begin(budget, 80, BOB))[1].done()


@in_loop
async def test_what_can_never_fit_and_what_waits_too_long_are_refused_by_name():
    budget = Budget(1, longest_wait=0.01)
    await begin(budget, 600)
    for size, status in (700, 400), (600, 429):
        with pytest.raises(RequestError, match="--request-memory") as refusal:
            await (await begin(budget, size))[1]
        assert refusal.value.status == status
    assert budget.used == 600 * MB


@pytest.mark.parametrize("seed", range(20))
@in_loop
async def test_calls_that_hold_and_wait_all_end_and_never_pass_the_budget(seed):
    rng, budget, served = random.Random(seed), Budget(1), []

    async def call():
        with calling(rng.choice([ALICE, BOB])), budget.account() as account:
            for _ in range(rng.randint(1, 4)):
                await account.add(rng.choice([1, 10, 100, 160]) * MB, "its test")
                assert budget.used <= budget.total
                await asyncio.sleep(0)
            served.append(account)

    tasks = [asyncio.create_task(call()) for _ in range(60)]
    for task in rng.sample(tasks, 10):
        await asyncio.sleep(0)
        task.cancel()
    ends = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)
    assert all(end.status == 429 for end in ends if isinstance(end, Exception))
    assert len(served) > 20 and budget.used == 0


@in_loop
async def test_a_thread_keeps_its_memory_after_its_caller_has_left():
    budget, may_end = Budget(1), threading.Event()
    with budget.account() as account:
        task = asyncio.create_task(offload_within(account, 600 * MB, "its test", may_end.wait))
        await settle()
        task.cancel()
    _, waiting = await begin(budget, 600)
    assert not waiting.done()
    may_end.set()
    await waiting


@in_loop
async def test_a_product_of_limits_is_refused_and_an_open_ended_chat_is_not(tokenizer):
    worker, budget = ScriptedWorker(tokenizer, pool=1 << 17, context=1 << 17), Budget(1)
    wide = LogprobOptions(top=128, token_ids=list(range(1024)))
    with budget.account(), pytest.raises(RequestError, match=r"replies.*--request-memory"):
        await worker.frontend.generate([request(n=128, max_new_tokens=1000, ignore_eos=True, logprobs=wide)])
    with budget.account(), pytest.raises(RequestError, match=r"tokenizing.*--request-memory"):
        await worker.frontend.encode("\U0001f600" * 2_000_000)
    assert not worker.submits and budget.used == 0
    for _ in range(500):
        with budget.account():
            await worker.frontend.generate([request(max_new_tokens=None, logprobs=LogprobOptions(top=20))])
    worker.frontend.shut_down("The test is over.")
    assert len(worker.submits) == 500 and budget.used == 0


@in_loop
async def test_a_reply_that_outgrows_the_budget_ends_by_name(tokenizer):
    worker, budget = ScriptedWorker(tokenizer, context=4096), Budget(0.01)
    wide = LogprobOptions(token_ids=list(range(1024)))
    with budget.account():
        stream = await worker.frontend.generate([request(max_new_tokens=None, logprobs=wide)])
        for _ in range(1000):
            worker.say([5])
        with pytest.raises(RequestError, match="--request-memory"):
            await stream.results()
    assert worker.aborted == [0] and budget.used == 0


@in_loop
async def test_an_abort_reaches_a_call_that_waits_and_replies_not_yet_sent(tokenizer):
    worker, budget = ScriptedWorker(tokenizer), Budget(0.05)
    with budget.account():
        stream = await worker.frontend.generate([request(n=128, rid=f"r{i}") for i in range(8)])
        worker.frontend.abort("r7")
    with budget.account():
        call = worker.frontend.generate([request(n=128)] * 8)
        waiting = asyncio.ensure_future(call)
        for _ in range(10):
            await settle()
        worker.frontend.abort(abort_all=True)
    with pytest.raises(RequestError, match="aborted"):
        await waiting
    assert worker.aborted == [sent.id for sent in worker.submits] == list(range(7 * 128))
    for id in worker.aborted:
        worker.say([], Finish("abort"), id=id)
    assert len(await stream.results()) == 1024 and budget.used == 0


@in_loop
async def test_callers_have_their_own_salts_rids_sessions_and_aborts(tokenizer):
    worker = ScriptedWorker(tokenizer)
    frontend, turn = worker.frontend, request(rid="same", cache_salt="s", session=SessionParams(id="chat"))
    for caller in ALICE, BOB:
        with calling(caller):
            with pytest.raises(RequestError, match="does not exist"):
                await frontend.generate([turn])
            frontend.open_session("chat")
            await frontend.generate([turn])
    alices, bobs = worker.submits
    assert alices.cache_salt != bobs.cache_salt and alices.session != bobs.session
    with calling(BOB):
        frontend.abort("same")
        frontend.abort(abort_all=True)
    assert worker.aborted == [bobs.id] * 2
    with calling(Caller("admin", is_admin=True)):
        frontend.abort(abort_all=True)
    assert worker.aborted[2:] == [alices.id, bobs.id]


@in_loop
async def test_a_calls_options_cross_the_wire_once(tokenizer):
    worker = ScriptedWorker(tokenizer)
    ids = list(range(VOCABULARY))
    one = request(n=64, stop_token_ids=ids, logit_bias=dict.fromkeys(ids, 1.0), custom_params={"a": [[]] * 9})
    await worker.frontend.generate([one, msgspec.structs.replace(one, text="Another")])
    await worker.frontend.generate([request(logit_bias={1: 2.0})])
    sender, receiver = Repeats(), Repeats()
    frames = [msgspec.msgpack.encode(sender.leave_out(sent)) for sent in worker.submits]
    received = [msgspec.msgpack.decode(frame, type=Submit) for frame in frames]
    for submit in received:
        receiver.fill_in(submit)
    assert received == worker.submits and sum(map(len, frames[1:])) < len(frames[0]) / 10
    assert received[127].sampling.logit_bias is received[0].sampling.logit_bias
    assert received[0].sampling.custom_params is None and received[128].stop_token_ids == [END]
    with pytest.raises(RequestError):  # it must never take the fields of another call
        receiver.fill_in(msgspec.msgpack.decode(frames[1], type=Submit))


@in_loop
async def test_a_processors_params_count_once_for_each_reply(tokenizer):
    worker = ScriptedWorker(tokenizer)
    worker.frontend.info.logit_processors.append("p")
    fields = {"logit_processor": "p", "custom_params": {"a": [[]] * 10_000}}
    with pytest.raises(RequestError, match="custom_params"):
        await worker.frontend.generate([request(n=128, **fields)])
    await worker.frontend.generate([request(n=2, **fields)])
    assert [sent.sampling.custom_params for sent in worker.submits] == [fields["custom_params"]] * 2


@in_loop
async def test_a_body_of_too_many_numbers_is_refused_before_it_is_decoded():
    with Budget(1).account() as account, pytest.raises(RequestError, match="4194304 values"):
        await json_bodies.decode_within_budget(account, b"0," * limits.MAX_JSON_VALUES, pytest.fail)


@in_loop
async def test_an_answer_in_pieces_has_the_bytes_of_the_whole():
    def answer():
        rows = lazily(range(300), lambda row: {"\0": lazily(range(row), float, 1)}, 300)
        return {"first": [1] + rows + [2] + lazily("abc", as_it_is, 1), "none": lazily([], str, 1)}  # noqa: RUF005

    expected, pieces = b"data: %b\n\n" % msgspec.json.encode(answer()), []

    async def write(piece):
        pieces.append(piece)

    with Budget(1).account():
        lazy = answer()
        assert isinstance(lazy["first"], LongList)
        await write_in_pieces(write, lazy, lambda event: b"data: %b\n\n" % msgspec.json.encode(event))
    assert b"".join(pieces) == expected and len(pieces) > 2
