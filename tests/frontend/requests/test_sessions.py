import pytest

from tests.frontend.scripted import ScriptedWorker, in_loop, request
from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.sessions import Sessions
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import SessionParams


def turn(name, prompt, **params):
    return request(None, input_ids=prompt, rid=name, session=SessionParams(id="s", **params))


async def after_two_turns(tokenizer, streaming=False):
    worker = ScriptedWorker(tokenizer)
    worker.frontend.open_session("s", streaming=streaming)
    await worker.reply(turn("one", [10, 11]), [12])
    await worker.reply(turn("two", [20], rid="one"), [21])
    return worker


@pytest.mark.parametrize(
    ("streaming", "params", "history"),
    [
        (False, {}, []),
        (True, {}, [10, 11, 12, 20, 21]),
        (True, {"replace": True}, []),
        (False, {"rid": "two"}, [10, 11, 12, 20, 21]),
        (True, {"rid": "one"}, [10, 11, 12]),
        (False, {"rid": "two", "drop_previous_output": True}, [10, 11, 12, 20]),
        (False, {"rid": "two", "offset": 1}, [10]),
    ],
)
@in_loop
async def test_a_turn_continues_or_branches(tokenizer, streaming, params, history):
    worker = await after_two_turns(tokenizer, streaming)
    (delta,) = await worker.reply(turn("three", [30], **params), [31])
    assert delta.prompt_ids == worker.submits[-1].prompt == [*history, 30]


@in_loop
async def test_a_dropped_turn_leaves_no_trace(tokenizer):
    worker = await after_two_turns(tokenizer, streaming=True)
    dropped = await worker.frontend.generate([turn("dropped", [30], rid="one", replace=True)])
    worker.say([31])
    dropped.close()
    (delta,) = await worker.reply(turn("next", [40]), [41])
    assert delta.prompt_ids == [10, 11, 12, 20, 21, 40]


@in_loop
async def test_replace_forgets_the_turns_after_its_parent(tokenizer):
    worker = await after_two_turns(tokenizer)
    await worker.reply(turn("other", [30], rid="one", replace=True), [31])
    with pytest.raises(RequestError, match="no finished request 'two'"):
        await worker.frontend.generate([turn("late", [40], rid="two")])


@in_loop
async def test_an_id_is_open_once_and_unknown_after_closing(tokenizer):
    worker = await after_two_turns(tokenizer)
    with pytest.raises(RequestError, match="already open"):
        worker.frontend.open_session("s")
    worker.frontend.close_session("s")
    with pytest.raises(RequestError, match="'s' does not exist"):
        await worker.frontend.generate([turn("late", [40])])


def test_sessions_are_bounded_and_unused_ones_make_room():
    now = 0
    sessions = Sessions(lambda: now)
    used, unused, *_ = [sessions.open(None, 10, False) for _ in range(limits.MAX_SESSIONS)]
    with pytest.raises(RequestError, match="limit") as refusal:
        sessions.open(None, None, False)
    assert refusal.value.status == 429

    now = 8
    sessions.find(used).history(SessionParams(id=used))
    now = 16
    with pytest.raises(RequestError, match="expired"):
        sessions.find(unused)
    assert sessions.open("new", None, False) == "new"
    assert not sessions.find(used).expired


def test_a_long_session_forgets_its_oldest_turns():
    sessions = Sessions()
    session = sessions.find(sessions.open("s", None, False))
    length = limits.MAX_SESSION_TOKENS // 2
    for rid in "abc":
        session.record(rid, [], parent=None, replace=False, prompt=[1] * length)
    assert len(session.history(SessionParams(id="s", rid="b"))[1]) == length
    with pytest.raises(RequestError, match="'a'"):
        session.history(SessionParams(id="s", rid="a"))


def test_a_callers_largest_session_forgets_first(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CALLER_SESSION_TOKENS", 100)
    sessions = Sessions()
    small, large = (sessions.find(sessions.open(name, None, False)) for name in "sl")
    small.record("a", [], parent=None, replace=False, prompt=[1] * 10)
    for rid in "abcd":
        large.record(rid, [], parent=None, replace=False, prompt=[1] * 25)
    assert (small.held_tokens, large.held_tokens) == (10, 50)
