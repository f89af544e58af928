"""The desired state and the open calls together hold all that a restarted worker needs."""

import msgspec

from tests.frontend.scripted import in_loop
from tokenloom._cluster.broadcast import Broadcast
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import FlushCache, LoadAdapter, Pause, UnloadAdapter
from tokenloom._protocol.desired_state import DesiredState
from tokenloom._protocol.worker import Call, CallResult

ADAPTER = LoadAdapter("x", "{}", b"")


class FakeReplica:
    def __init__(self, index, serves):
        self.index, self.serves, self.heard = index, serves, []

    def send(self, frame):
        self.heard.append(msgspec.msgpack.decode(frame)["command"]["type"])


def one_up_and_one_down():
    """Returns the broadcast, its replicas, and the id of each answered call with the state at that moment."""

    def on_result(command, result):
        answered.append((result.call_id, calls.state))

    up, down, answered = FakeReplica(0, True), FakeReplica(1, False), []
    state = DesiredState.at_start(EngineConfig(model_path="a"), "a")
    calls = Broadcast([up, down], state, 60, on_result, restart=None, has_begun_replies=bool)
    return calls, up, down, answered


def admit(calls, replica):
    replica.serves = True
    calls.admit(replica, lambda: replica.heard.append("sequences"))


@in_loop
async def test_a_change_is_either_in_the_state_or_sent_ahead_of_the_sequences():
    calls, up, down, answered = one_up_and_one_down()
    for id, command in enumerate([ADAPTER, Pause("wait"), FlushCache()]):
        calls.send(Call(id, command))
    calls.record(up, CallResult(0, [None]))
    [(_, state)] = answered
    assert (list(state.adapters), state.paused, calls.next_state.paused) == (["x"], None, "wait")

    admit(calls, down)
    assert down.heard == ["Pause", "sequences"]
    calls.record(up, CallResult(1, [None]))
    assert calls.state.paused is None
    calls.record(down, CallResult(1, [None]))
    assert calls.state.paused == "wait"


@in_loop
async def test_a_refused_change_never_enters_the_state():
    calls, up, _, _ = one_up_and_one_down()
    calls.send(Call(0, ADAPTER))
    calls.record(up, CallResult(0, error="It is damaged."))
    assert not calls.state.adapters and not calls.next_state.adapters


@in_loop
async def test_an_unload_that_still_waits_does_not_undo_a_later_load():
    calls, up, down, answered = one_up_and_one_down()
    calls.send(Call(0, UnloadAdapter("x")))
    calls.send(Call(1, ADAPTER))
    calls.record(up, CallResult(1, [None]))
    admit(calls, down)
    calls.record(up, CallResult(0, [None]))
    assert [id for id, _ in answered] == [0, 1] and down.heard == ["sequences"]
    assert list(calls.state.adapters) == list(calls.next_state.adapters) == ["x"]
