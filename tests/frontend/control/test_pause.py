import pytest

from tests.frontend.control.helpers import ENDLESS, LONG, answer, bits, load, wait_for
from tests.support import wait_until
from tokenloom import RequestError


def started(engine, prompt=LONG, **options):
    """A stream that has given its first piece, and that piece."""
    stream = engine.stream(prompt, **ENDLESS | options)
    return stream, next(stream)


def read(stream, first, count):
    found = bits(first)
    while len(found) < count:
        found += bits(next(stream))
    stream.close()
    return found[:count]


def test_abort_ends_what_runs_and_holds_what_comes(engine, on_old, threads):
    stream, _ = started(engine)
    engine.pause_generation()
    assert engine.is_paused() and load(engine)["num_running_reqs"] == 0
    assert list(stream)[-1].finish_reason == "abort"

    waiting = threads.submit(answer, engine)
    wait_for(engine, num_waiting_reqs=1)
    engine.pause_generation()
    assert load(engine)["queues"]["paused"] == 1
    engine.continue_generation()
    assert waiting.result() == answer(on_old) and not engine.is_paused()


def test_wait_answers_once_drained(engine, threads):
    stream, _ = started(engine, max_new_tokens=1500)
    engine.pause_generation("in_place")
    waiting = threads.submit(answer, engine)
    wait_for(engine, num_waiting_reqs=1)
    engine.pause_generation("wait")
    assert (load(engine)["num_running_reqs"], load(engine)["num_waiting_reqs"]) == (0, 1)
    assert list(stream)[-1].finish_reason == "length" and not waiting.done()


@pytest.mark.parametrize("other", ["continue_generation", "release_memory_occupation"])
def test_a_wait_that_cannot_end_is_answered(engine, threads, other):
    stream, _ = started(engine)
    with pytest.raises(RequestError, match="still run") as late:
        engine.pause_generation("wait", timeout=0)
    assert late.value.status == 504 and engine.is_paused()
    engine.continue_generation()

    pause = threads.submit(engine.pause_generation, "wait")
    wait_until(engine.is_paused, "it is paused")
    getattr(engine, other)()
    assert pause.exception().status == 409
    stream.close()


@pytest.mark.parametrize(
    ("stop", "go_on", "keeps_kv"),
    [
        (lambda engine: engine.pause_generation("in_place"), "continue_generation", True),
        (lambda engine: engine.pause_generation("retract"), "continue_generation", False),
        (lambda engine: engine.release_memory_occupation(["kv_cache"]), "resume_memory_occupation", False),
        (lambda engine: engine.release_memory_occupation(), "resume_memory_occupation", False),
    ],
    ids=["in_place", "retract", "kv_cache", "all memory"],
)
def test_an_interrupted_reply_keeps_its_bits(engine, on_old, stop, go_on, keeps_kv):
    options = {"seed": 3, "return_logprob": True, "frequency_penalty": 0.05, "regex": "(a[b-m]{3}[0-9])+x"}
    options |= {"logit_bias": {engine.tokenize("x")[0]: -100}, "ignore_eos": False}
    stream, first = started(engine, **options)
    stop(engine)
    assert load(engine)["num_running_reqs"] == keeps_kv
    reached = load(engine)["num_total_tokens"] - len(LONG)
    if keeps_kv:
        with pytest.raises(RequestError, match="not flushed"):
            engine.flush_cache()
    else:
        engine.flush_cache()
        assert (load(engine)["queues"]["retracted"], load(engine)["num_cached_tokens"]) == (1, 0)
    getattr(engine, go_on)()
    assert read(stream, first, reached + 40) == read(*started(on_old, **options), reached + 40)


def test_requests_that_wait_can_be_aborted_and_fill_the_queue(engine, threads):
    stream, _ = started(engine)
    engine.set_internal_state(max_running_requests=1, max_queued_requests=1)
    engine.release_memory_occupation()
    held = threads.submit(engine.generate, LONG)
    wait_for(engine, num_waiting_reqs=2)
    with pytest.raises(RequestError, match="queue is full"):
        engine.generate(LONG)
    engine.abort(abort_all=True)
    assert held.result()[0].finish_reason == list(stream)[-1].finish_reason == "abort"


def test_a_flush_can_wait_for_its_moment(engine):
    stream, _ = started(engine, max_new_tokens=1500)
    engine.flush_cache(timeout=120)
    assert list(stream)[-1].finish_reason == "length" and load(engine)["num_cached_tokens"] == 0


def test_settings_change_the_live_scheduler(engine):
    engine.set_internal_state(max_running_requests=1, chunked_prefill_size=16)
    stream, _ = started(engine, n=3)
    wait_for(engine, num_running_reqs=1, num_waiting_reqs=2)
    engine.set_internal_state(max_running_requests=2)
    wait_for(engine, num_running_reqs=2, num_waiting_reqs=1)
    now = load(engine)
    assert now["gen_throughput"] > 0 and now["num_total_tokens"] == now["num_used_tokens"] + len(LONG)
    assert now["num_waiting_uncached_tokens"] == 1 and 0 < now["cache_hit_rate"] < 1
    stream.close()

    for bad in (
        {"max_running_requests": 0},
        {"threads": 2},
        {"schedule_policy": 1},
        {"max_queued_requests": 2**70},
    ):
        with pytest.raises(RequestError, match=f"{next(iter(bad))}|cannot be sent"):
            engine.set_internal_state(chunked_prefill_size=8, **bad)
    assert engine.get_server_info()["chunked_prefill_size"] == 16
    assert engine.get_internal_state()[0]["effective_max_running_requests_per_dp"] == 2
