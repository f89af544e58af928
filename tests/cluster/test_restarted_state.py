"""A restarted worker is in the state of the one that it replaces, whatever is asked meanwhile."""

import asyncio
import shutil
import signal
import threading

import psutil
import pytest

from tests.cluster.helpers import PROMPT, bits, braked, open_engine, strikes, trapped, wait_for_replicas
from tests.frontend.control.helpers import ENDLESS, last_replica, save_trained, tensors_of, wait_for, workers
from tests.models.adapters import save_adapter
from tests.support import wait_until
from tokenloom._cluster.broadcast import Broadcast
from tokenloom._cluster.cluster import Cluster
from tokenloom._cluster.restart import Restart
from tokenloom._cluster.worker import Death
from tokenloom._protocol.control import CommitWeights, LoadAdapter, PrepareWeights

ASKED = {"seed": 1, "max_new_tokens": 8, "ignore_eos": True, "return_logprob": True}
LONG = {"seed": 1, "max_new_tokens": 300, "ignore_eos": True}


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    return save_trained(model, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    save_adapter(model, folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def brake(tmp_path):
    return tmp_path / "brake"


def answer(engine, **options):
    [reply] = engine.generate(PROMPT, **ASKED | options)
    return bits([reply]), reply.weight_version


def kill(pids, by=signal.SIGKILL):
    """Returns once a successor has been started."""
    known = workers()
    for pid in pids:
        psutil.Process(pid).send_signal(by)
    wait_until(lambda: workers() - known, "it restarts")


def test_weights_adapters_and_settings_come_back_without_the_first_checkpoint(
    model, trained, adapter, tmp_path
):
    first = shutil.copytree(model, tmp_path / "first")
    with open_engine(first) as engine:
        engine.update_weights_from_disk(trained)
        engine.update_weights_from_tensor({"model.norm.weight": tensors_of(model)["model.norm.weight"]})
        engine.load_lora_adapter("a", adapter)
        engine.set_internal_state(max_running_requests=7)
        before = answer(engine), answer(engine, lora_path="a")
        shutil.rmtree(first)
        engine.generate([trapped(tmp_path / "log")])
        assert strikes(tmp_path / "log") == 1 and (answer(engine), answer(engine, lora_path="a")) == before
        assert before[0] != before[1] and engine.get_loads()[0]["max_running_requests"] == 7


def test_the_same_weights_come_back_from_their_new_folder(model, single, tmp_path):
    first = shutil.copytree(model, tmp_path / "first")
    with open_engine(first, enable_hierarchical_cache=True) as engine:  # which names weights by content
        engine.update_weights_from_disk(model)
        shutil.rmtree(first)
        engine.generate([trapped(tmp_path / "log")])
        assert strikes(tmp_path / "log") == 1 and answer(engine)[0] == answer(single)[0]


@pytest.mark.parametrize("is_asleep", [False, True])
def test_a_stream_keeps_an_adapter_that_was_unloaded_under_it(model, adapter, brake, is_asleep):
    others = workers()
    with open_engine(model, lora_paths={"a": str(adapter)}) as engine:
        [expected] = engine.generate(PROMPT, lora_path="a", **LONG)
        stream = engine.stream(PROMPT, lora_path="a", **LONG | braked(brake))
        tokens = next(stream).token_ids
        engine.pause_generation("in_place")
        brake.unlink()
        engine.unload_lora_adapter("a")
        if is_asleep:
            engine.release_memory_occupation()
        kill(workers() - others)
        if is_asleep:
            wait_for_replicas(engine, 1)
            engine.resume_memory_occupation()
        assert engine.get_loads()[0]["num_waiting_reqs"] == 1  # so it is paused too
        engine.continue_generation()
        assert tokens + [token for piece in stream for token in piece.token_ids] == expected.token_ids
        wait_until(lambda: "lora" not in engine.get_loads()[0], "the adapter is dropped")


def test_calls_do_not_wait_for_a_replica_that_is_down_and_it_catches_up(model, trained, adapter, loading):
    others = workers()
    with open_engine(model, dp_size=2) as engine:
        old = answer(engine)
        (loading / "hold").touch()
        kill([last_replica(others).pid])
        engine.update_weights_from_disk(trained, weight_version="new")
        engine.load_lora_adapter("a", adapter)
        (loading / "hold").unlink()
        count = 0
        while len(engine.get_loads()) < 2:  # some of these arrive as it catches up
            count += 1
            engine.update_weights_from_disk((trained, model)[count % 2], weight_version=f"v{count}")
        for lora_path in (None, "a"):
            replies = [answer(engine, routed_dp_rank=replica, lora_path=lora_path) for replica in (0, 1)]
            assert replies[0] == replies[1] != old


@pytest.mark.parametrize("dies", [False, True])
def test_updates_in_a_row_do_not_outrun_a_replica_that_catches_up(model, trained, loading, monkeypatch, dies):
    async def slowly(self, command, original=Restart._tell):
        catching_up.set()
        await asyncio.sleep(0.5)
        if dies:
            (loading / "hold").touch()  # so that only this failure can let the updates go on
            self._replica.worker.kill()
        return await original(self, command)

    monkeypatch.setattr(Restart, "_tell", slowly)
    others, catching_up = workers(), threading.Event()
    with open_engine(model, dp_size=2) as engine:
        old = answer(engine)
        engine.set_internal_state(max_running_requests=7)  # so that there is something to catch up with
        kill([last_replica(others).pid])
        assert catching_up.wait(60)
        for folder in (trained, model, trained):
            engine.update_weights_from_disk(folder)
        assert len(engine.get_loads()) == (1 if dies else 2)
        replies = [answer(engine, routed_dp_rank=replica) for replica in range(1 if dies else 2)]
        assert replies[0] == replies[-1] != old


def test_calls_outlive_the_death_of_the_worker_that_was_to_answer(model, trained, adapter, monkeypatch):
    def kill_first(self, call, original=Cluster._call):
        if isinstance(call.command, PrepareWeights | CommitWeights | LoadAdapter):
            killed.append(self._replicas[0].worker)
            killed[-1].kill()
        original(self, call)

    with open_engine(trained, weight_version="new", lora_paths={"a": str(adapter)}) as engine:
        expected, killed = answer(engine, lora_path="a"), []
    with open_engine(model) as engine:
        monkeypatch.setattr(Cluster, "_call", kill_first)
        engine.update_weights_from_disk(trained, weight_version="new")
        engine.load_lora_adapter("a", adapter)
        assert answer(engine, lora_path="a") == expected and len(set(killed)) == 3


def test_a_stream_that_moves_as_its_adapter_is_loaded_again_does_not_unload_it(
    model, adapter, brake, monkeypatch
):
    def move_the_stream(self, call, original=Cluster._call):
        original(self, call)
        if isinstance(call.command, LoadAdapter):
            self._lose(self._replicas[0], Death("Ended by the test.", "outside"))

    with open_engine(model, dp_size=2, lora_paths={"a": str(adapter)}) as engine:
        expected = answer(engine, lora_path="a")
        stream = engine.stream(PROMPT, lora_path="a", routed_dp_rank=0, **LONG | braked(brake))
        next(stream)
        engine.unload_lora_adapter("a")
        monkeypatch.setattr(Cluster, "_call", move_the_stream)
        engine.load_lora_adapter("a", adapter)
        brake.unlink()
        assert list(stream)[-1].dp_rank == 1
        assert answer(engine, lora_path="a", routed_dp_rank=1) == expected


def test_a_replica_that_hangs_in_an_update_is_replaced(model, trained, monkeypatch):
    monkeypatch.setattr("tokenloom._cluster.cluster.SILENT_SECONDS", 0)
    others = workers()
    with open_engine(model, dp_size=2, watchdog_timeout=4) as engine:
        old = answer(engine)
        last_replica(others).suspend()
        engine.update_weights_from_disk(trained)
        wait_for_replicas(engine, 2)
        assert answer(engine, routed_dp_rank=0) == answer(engine, routed_dp_rank=1) != old


def test_a_replica_that_cannot_wake_with_the_others_is_replaced(model, single, tmp_path, monkeypatch):
    def hide_the_files_from_the_late_replica(self, replica, result, original=Broadcast.record):
        errors.append(result.error)
        if len(errors) == 1:
            folder.rename(tmp_path / "hidden")
            late.resume()
        elif len(errors) == 2:
            (tmp_path / "hidden").rename(folder)
        original(self, replica, result)

    folder, others, errors = shutil.copytree(model, tmp_path / "model"), workers(), []
    with open_engine(folder, dp_size=2) as engine:
        engine.release_memory_occupation()
        (late := last_replica(others)).suspend()
        monkeypatch.setattr(Broadcast, "record", hide_the_files_from_the_late_replica)
        engine.resume_memory_occupation()
        wait_for_replicas(engine, 2)
        assert errors[0] is None and errors[1] is not None
        assert answer(engine, routed_dp_rank=0) == answer(engine, routed_dp_rank=1) == answer(single)


def test_a_stream_that_spans_an_update_resumes_on_the_new_weights(model, trained, brake):
    others = workers()
    with open_engine(model) as engine:
        stream = engine.stream(PROMPT, return_logprob=True, **LONG | braked(brake))
        pieces = [next(stream)]
        engine.pause_generation("in_place")
        brake.unlink()
        engine.update_weights_from_disk(trained, weight_version="new")
        kill(workers() - others)
        engine.continue_generation()
        pieces += stream
        tokens = [token for piece in pieces for token in piece.token_ids]
        later = [each.logprob for piece in pieces if piece.weight_version == "new" for each in piece.logprobs]
        [scored] = engine.generate(
            PROMPT + tokens, max_new_tokens=1, return_logprob=True, logprob_start_len=0
        )
        assert 0 < len(later) < len(tokens) == 300
        assert later == [each.logprob for each in scored.prompt_logprobs[-len(later) :]]


def test_a_request_that_a_pause_holds_does_not_keep_a_crashed_worker_from_draining(model, threads, brake):
    others = workers()
    with open_engine(model) as engine:
        stream = engine.stream(PROMPT, **LONG | braked(brake))
        next(stream)
        engine.pause_generation("in_place")
        brake.unlink()
        held = threads.submit(answer, engine)
        wait_for(engine, num_waiting_reqs=1)
        kill(workers() - others, by=signal.SIGUSR2)  # which counts as a crash
        threads.submit(engine.pause_generation, "wait").result(60)
        assert list(stream)[-1].finish_reason == "length" and not held.done()
        engine.continue_generation()
        assert held.result() == answer(engine)


def test_a_sleeping_engine_wakes_after_a_restart(single, model):
    others = workers()
    with open_engine(model) as engine:
        engine.release_memory_occupation()
        kill(workers() - others)
        assert engine.get_loads()[0]["memory"]["weight_gb"] == 0
        engine.resume_memory_occupation()
        assert answer(engine) == answer(single)


@pytest.mark.parametrize(("mode", "dies_first"), [("abort", True), ("abort", False), ("wait", True)])
def test_a_pause_around_a_death_treats_the_interrupted_streams_as_running(
    model, loading, threads, brake, mode, dies_first
):
    others = workers()
    with open_engine(model) as engine:
        stream = engine.stream(PROMPT, **LONG | braked(brake) | (ENDLESS if mode == "abort" else {}))
        next(stream)
        (loading / "hold").touch()
        [pid] = workers() - others
        psutil.Process(pid).suspend()
        brake.unlink()
        if dies_first:
            kill([pid])
        pause = threads.submit(engine.pause_generation, mode)
        with pytest.raises(TimeoutError):
            pause.result(0.2)
        if not dies_first:
            kill([pid])
        (loading / "hold").unlink()
        pause.result()
        [load] = engine.get_loads()
        assert load["num_running_reqs"] + load["num_waiting_reqs"] == 0
        assert list(stream)[-1].finish_reason == {"abort": "abort", "wait": "length"}[mode]
