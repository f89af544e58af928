"""Streams that outlive their worker."""

import operator
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.api.helpers import post, refusal
from tests.cluster.helpers import (
    PROMPT,
    VARIED,
    as_prompt,
    bits,
    busy_clients,
    open_engine,
    serving,
    strikes,
    trapped,
    wait_for_replicas,
    workers_of,
)
from tests.frontend.control.helpers import last_replica, workers
from tests.frontend.images import pictures
from tests.support import wait_until
from tokenloom import RequestError

PROMPTS = [as_prompt(case) for case in VARIED]


def start_together(engine, calls):
    """Futures of `generate`, which all begin in one step."""
    engine.pause_generation("in_place")
    pool = ThreadPoolExecutor(len(calls))
    futures = [pool.submit(engine.generate, prompts) for prompts in calls]
    count = sum(prompt.get("n", 1) for prompts in calls for prompt in prompts)
    wait_until(lambda: sum(load["num_waiting_reqs"] for load in engine.get_loads()) == count, "all wait")
    engine.continue_generation()
    pool.shutdown(wait=False)
    return futures


@pytest.mark.parametrize("at", [0, 1, 30])
def test_streams_resume_after_the_restart_of_the_only_worker(single, undisturbed, tmp_path, at):
    replies = single.generate([*PROMPTS, trapped(tmp_path / "log", at=at)])[:-1]
    assert strikes(tmp_path / "log") == 1 and bits(replies) == undisturbed


def test_fifty_kills_under_sixteen_clients_change_no_reply(model, undisturbed_streams):
    draw, killed = random.Random(0), set()
    with serving(model, "--dp-size", 2) as (server, http), busy_clients(http, undisturbed_streams) as moves:

        def kill_one():
            if alive := [worker for worker in workers_of(server) if worker not in killed]:
                killed.add(worker := draw.choice(alive))
                worker.kill()
            return alive

        def let_every_reply_end():
            counts = list(map(len, moves))
            wait_until(lambda: all(map(operator.gt, map(len, moves), counts)), "each client has its reply")

        for kill in range(50):
            if kill % 9 == 8:  # a reply that gains no token on ten workers fails, as it should
                let_every_reply_end()
            if kill % 3:  # or on a slow machine every kill would meet a worker that is still loading
                wait_until(lambda: http.get("/health").status_code == 200, "a replica serves")
            time.sleep(draw.uniform(0, 0.3))
            wait_until(kill_one, "there is a worker")
    assert len(killed) == 50 and sum(map(sum, moves)) >= 50


@pytest.mark.parametrize("engine_name", ["single", "pair"])
def test_a_request_that_ends_two_workers_fails_and_its_neighbours_do_not(
    request, engine_name, undisturbed, tmp_path
):
    engine, log = request.getfixturevalue(engine_name), tmp_path / "log"
    innocent, culprit = start_together(engine, [PROMPTS, [trapped(log, "exit", once=False)]])
    with pytest.raises(RequestError, match=r"status 70.*has ended a worker twice") as failure:
        culprit.result()
    assert (failure.value.status, strikes(log)) == (500, 2)
    assert bits(innocent.result()) == undisturbed


def test_a_request_that_crashes_a_worker_once_is_forgiven(single, undisturbed, tmp_path):
    prompts = [*PROMPTS, trapped(tmp_path / "log", "exit")]
    disturbed = bits(single.generate(prompts))
    assert strikes(tmp_path / "log") == 1 and disturbed[:-1] == undisturbed
    assert disturbed[-1:] == bits(single.generate(prompts[-1:]))


def test_a_request_whose_kills_seem_to_come_from_outside_fails_in_the_end(single, undisturbed, tmp_path):
    innocent, culprit = start_together(single, [PROMPTS[:1], [trapped(tmp_path / "log", once=False)]])
    with pytest.raises(RequestError, match="gained no token on 10 workers"):
        culprit.result()
    assert bits(innocent.result()) == undisturbed[:1]


def test_the_streams_of_a_stuck_worker_resume_on_another(model, undisturbed, tmp_path):
    with open_engine(model, dp_size=2, watchdog_timeout=4) as engine:
        # It ends within its run in quarantine. A longer one may go back to its rank, if that has restarted.
        stuck = trapped(tmp_path / "log", "hanging", max_new_tokens=30)
        replies = engine.generate([*PROMPTS, stuck], routed_dp_rank=1)
        assert bits(replies[:-1]) == undisturbed and replies[-1].dp_rank == 0
        wait_until(lambda: not psutil.pid_exists(int((tmp_path / "log").read_text())), "it is ended")


def test_streams_outlive_either_role_of_a_split(model, undisturbed, tmp_path):
    others = workers()
    with open_engine(model, disaggregation_mode="both") as engine, ThreadPoolExecutor() as pool:
        engine.pause_generation("in_place")
        replies = pool.submit(engine.generate, PROMPTS)
        wait_until(lambda: engine.get_loads()[1]["num_waiting_reqs"], "prefill has its halves")
        last_replica(others).kill()
        engine.continue_generation()
        assert bits(replies.result()) == undisturbed
        wait_for_replicas(engine, 2)
        engine.flush_cache()
        assert bits(engine.generate([*PROMPTS, trapped(tmp_path / "log")])[:-1]) == undisturbed
        assert strikes(tmp_path / "log") == 1
        assert engine.get_loads()[1]["disaggregation"]["transferred_tokens"] > 0


def test_stop_strings_and_sessions_span_a_death(single, tmp_path):
    def conversation(**options):
        session = {"id": single.open_session(streaming=True)}
        prompt = trapped(tmp_path / "log", at=20, logit_bias=letters, **options)
        replies = single.generate([prompt], session_params=session)
        return replies + single.generate(PROMPT[:5], session_params=session, max_new_tokens=8, seed=1)

    letters = dict.fromkeys(range(67, 93), 100)  # so that each token is one character
    (tmp_path / "log").touch()
    stop = conversation()[0].text[16:24]
    expected = conversation(stop=stop)
    (tmp_path / "log").unlink()
    assert bits(conversation(stop=stop)) == bits(expected)
    assert (strikes(tmp_path / "log"), len(expected[0].text)) == (1, 16)


def test_a_reply_about_an_image_resumes(tmp_path):
    pictures.save_tiny(tmp_path)
    prompt = trapped(tmp_path / "log", at=5, n=2, return_logprob=True, image_data=pictures.noise(64, 20))
    prompt |= {"input_ids": None, "text": "<image>a"}
    with open_engine(tmp_path, max_total_tokens=4096) as engine:
        assert bits(engine.generate([prompt])) == bits(engine.generate([prompt]))
    assert strikes(tmp_path / "log") == 1


def test_an_embedding_that_was_lost_with_its_worker_is_made_again(model):
    with (
        serving(model, "--is-embedding", "--dp-size", 2, hooks=False) as (server, http),
        ThreadPoolExecutor() as pool,
    ):
        body = {"input_ids": [PROMPT, PROMPT[3:]], "routed_dp_rank": 1}
        expected = post(http, "/encode", **body)
        assert [each["meta_info"]["dp_rank"] for each in expected] == [1, 1]
        post(http, "/pause_generation", mode="in_place")
        reply = pool.submit(post, http, "/encode", **body)
        wait_until(lambda: http.get("/v1/loads").json()["loads"][1]["num_waiting_reqs"] == 2, "both wait")
        for worker in workers_of(server):
            worker.kill()
        wait_until(lambda: "Replica 1 is restarting, with 2 unfinished" in server.log(), "they are lost")
        post(http, "/continue_generation")
        assert [each["embedding"] for each in reply.result()] == [each["embedding"] for each in expected]


def test_a_replica_that_dies_under_load_and_again_as_it_loads_leaves_the_other_serving(
    model, undisturbed_streams, loading
):
    with serving(model, "--dp-size", 2) as (server, http), busy_clients(http, undisturbed_streams) as moves:
        (loading / "hold").touch()
        wait_until(lambda: any(moves), "there is load")
        known = set(workers_of(server))
        workers_of(server)[-1].kill()
        wait_until(lambda: set(workers_of(server)) - known, "it loads again")
        (set(workers_of(server)) - known).pop().kill()
        wait_until(lambda: "Replica 1 could not restart" in server.log(), "that is noticed")

        outages = http.get("/server_info").json()["rank_outages"]
        assert http.get("/health").status_code == 200 and outages[0] is None and "killed" in outages[1]
        assert [load["dp_rank"] for load in http.get("/v1/loads").json()["loads"]] == [0]
        assert "restarting" in refusal(http.get("/v1/loads?dp_rank=1"), 503)
        assert post(http, "/generate", text="a", routed_dp_rank=1)["meta_info"]["dp_rank"] == 0
        (loading / "hold").unlink()
        wait_until(lambda: http.get("/server_info").json()["rank_outages"] == [None, None], "it is back")
        assert post(http, "/generate", text="a", routed_dp_rank=1)["meta_info"]["dp_rank"] == 1


def test_a_replica_that_dies_at_the_start_ends_it_though_another_still_loads(model, loading):
    (loading / "hold").touch()
    with serving(model, "--dp-size", 2, wait=False) as (server, _):
        wait_until(lambda: len(workers_of(server)) == 2, "both load")
        first, second = workers_of(server)
        second.kill()
        assert server.process.wait(60) == 1 and not first.is_running()
        assert "Replica 1: The worker process was killed" in server.log().splitlines()[-1]


def test_a_worker_that_cannot_come_back_fails_requests_and_calls_with_the_cause(model, loading, tmp_path):
    with open_engine(model) as engine:
        (loading / "refuse").touch()
        for call in (lambda: engine.generate([trapped(tmp_path / "log")]), engine.flush_cache):
            with pytest.raises(
                RequestError, match=r"No worker can be restarted.*the test forbids it"
            ) as failure:
                call()
            assert failure.value.status == 503


def test_a_stream_does_not_continue_on_a_checkpoint_that_has_changed(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    with open_engine(folder) as engine:
        weights = folder / "model.safetensors"
        changed = weights.read_bytes()[:-2] + b"\0\0"
        weights.unlink()
        weights.write_bytes(changed)
        with pytest.raises(RequestError, match="files have changed"):
            engine.generate([trapped(tmp_path / "log")])
