"""Several replicas behind one frontend."""

import json
import os
import random

import psutil
import pytest

from tests.api.grpc.clients import connect, failure
from tests.api.helpers import HI, post, refusal
from tests.cluster.helpers import PROMPT, bits, open_engine, serving, workers_of
from tests.frontend.control.helpers import ENDLESS, perturbed, tensors_of
from tests.support import wait_until
from tokenloom import RequestError, StartupError
from tokenloom._backends.cpu.machine import usable_threads
from tokenloom._worker.cores import divide, numa_nodes

SHORT = {"max_new_tokens": 1}
SECRET = "not to be shown anywhere"


def replicas_of(replies):
    return [reply.dp_rank for reply in replies]


def documents(count, length=320):
    """They begin alike, as under a chat template."""
    return [PROMPT[:40] + random.Random(seed).choices(range(3, 300), k=length - 40) for seed in range(count)]


def test_a_request_may_name_its_replica_and_samples_and_sessions_stay_on_one(pair):
    for replica in (0, 1):
        assert replicas_of(pair.generate(["a", "b"], routed_dp_rank=replica, **SHORT)) == [replica] * 2
        session = {"id": pair.open_session(streaming=True)}
        turns = pair.generate("a", session_params=session, data_parallel_rank=replica, **SHORT)
        turns += [pair.generate("b", session_params=session, **SHORT)[0] for _ in range(3)]
        assert replicas_of(turns) == [replica] * 4
    assert sorted(replicas_of(pair.generate(["a", "b"], n=3, **SHORT))) == [0, 0, 0, 1, 1, 1]
    with pytest.raises(RequestError, match="from 0 to 1"):
        pair.score("a", ["b"], [5], routed_dp_rank=2)


@pytest.mark.parametrize(
    ("method", "expected"),
    [("round_robin", [0, 1, 0]), ("total_requests", [0, 0, 0]), ("total_tokens", [1] * 3)],
)
def test_each_method_weighs_what_it_is_named_for(model, method, expected):
    with open_engine(model, dp_size=2, load_balance_method=method) as engine:
        streams = [
            engine.stream(prompt, routed_dp_rank=replica, custom_logit_processor="dawdle", **ENDLESS)
            for prompt, replica in [(PROMPT, 0), ("a", 1), ("b", 1)]
        ]
        assert replicas_of(map(next, streams)) == [0, 1, 1]
        assert [engine.generate("c", **SHORT)[0].dp_rank for _ in range(3)] == expected
        loads = [(load["dp_rank"], load["num_running_reqs"]) for load in engine.get_loads()]
        assert loads == [(0, 1), (1, 2)]


def test_prefix_routing_doubles_the_hits_where_the_documents_fit_only_when_divided(model):
    texts, draw = documents(20), random.Random(0)
    order = [index for _ in range(6) for index in draw.sample(range(20), 20)]
    hits = {}
    for method in ("round_robin", "cache_aware"):
        with open_engine(model, dp_size=2, load_balance_method=method, max_total_tokens=3584) as engine:
            replies = [engine.generate([*texts[at], 3 + turn], **SHORT)[0] for turn, at in enumerate(order)]
            hits[method] = sum(reply.cached_tokens for reply in replies)
    assert hits["cache_aware"] >= max(2 * hits["round_robin"], 5 * 20 * 320)


def test_a_prefix_that_all_share_does_not_leave_a_replica_idle(pair):
    [text] = documents(1, 2000)
    replicas = replicas_of(pair.generate([[*text, 3 + index] for index in range(32)], **SHORT))
    assert min(replicas.count(0), replicas.count(1)) >= 10


def test_control_calls_reach_every_replica(model, single):
    def answers(engine, **options):
        return bits(engine.generate(PROMPT, seed=1, max_new_tokens=8, return_logprob=True, **options))

    with open_engine(model, dp_size=2) as engine:
        engine.set_internal_state(max_running_requests=7)
        assert [load["max_running_requests"] for load in engine.get_loads()] == [7, 7]
        engine.update_weights_from_tensor(perturbed(tensors_of(model)))
        assert answers(engine, routed_dp_rank=0) == answers(engine, routed_dp_rank=1) != answers(single)
        stream = engine.stream("a", routed_dp_rank=1, custom_logit_processor="dawdle", **ENDLESS)
        next(stream)
        with pytest.raises(RequestError, match="Replica 1: The cache was not flushed"):
            engine.flush_cache()


def test_replicas_are_named_over_http_and_keep_to_their_own_cores(model, tmp_path):
    flags = "--data-parallel-size", 2, "--cluster-secret", SECRET, "--crash-dump-folder", tmp_path
    with serving(model, *flags, "--log-level", "debug") as (server, http):
        for key, replica in (("routed_dp_rank", 1), ("data_parallel_rank", 1), ("routed_dp_rank", 0)):
            pinned = {key: replica, "rid": key}
            assert post(http, "/generate", text="a", **pinned)["meta_info"]["dp_rank"] == replica
            for path, prompt in (
                ("/v1/completions", {"prompt": "a"}),
                ("/v1/chat/completions", {"messages": HI}),
            ):
                assert post(http, path, max_tokens=1, **prompt, **pinned)["choices"][0]["dp_rank"] == replica
        for replica in (-1, 2, 10**30):
            assert "from 0 to 1" in refusal(
                http.post("/generate", json={"text": "a", "routed_dp_rank": replica})
            )
        info = http.get("/server_info").json()
        assert (info["dp_size"], [state["dp_rank"] for state in info["internal_states"]]) == (2, [0, 1])
        assert "tokens on replica 1." in server.log()

        http.post("/start_profile", json={"output_dir": str(tmp_path)}).raise_for_status()
        for replica in (0, 1):
            post(http, "/generate", text="a", routed_dp_rank=replica)
        http.post("/stop_profile").raise_for_status()
        assert all(list(tmp_path.glob(f"*DP-{replica}*")) for replica in (0, 1))

        first, second = (set(worker.cpu_affinity()) for worker in workers_of(server))
        if usable_threads() >= 2:
            assert not first & second and first | second == os.sched_getaffinity(0)

        workers_of(server)[0].kill()
        wait_until(lambda: "serves again" in server.log(), "it is back")
        [dump] = tmp_path.glob("crash-*.jsonl")
        assert SECRET not in json.dumps(info) + server.log() + dump.read_text()


def test_more_threads_than_cores_are_shared_and_the_log_says_so(model):
    with serving(model, "--dp-size", 2, "--threads", usable_threads() + 1) as (server, _):
        assert server.log().count("2 replicas with") == 1


def test_replicas_divide_the_free_memory(model, monkeypatch):
    monkeypatch.setenv("FREE_BYTES", str(4 << 30))  # what is really free changes between the two starts

    def pool(**settings):
        with open_engine(model, max_total_tokens=None, max_running_requests=10**6, **settings) as engine:
            return engine.get_loads()[0]["max_total_num_tokens"]

    assert 0.3 < pool(dp_size=2) / pool() < 0.7


def test_cores_are_divided_within_numa_nodes(tmp_path):
    for cpu in range(24):  # two nodes of six cores, each with two CPUs
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 12},{cpu % 12 + 12}\n")
    nodes = numa_nodes(range(24), tmp_path)
    for count in range(2, 13):
        parts = [[cpu for core in part for cpu in core] for part in divide(nodes, count, 1)]
        assert len(parts) == count and sorted(cpu for part in parts for cpu in part) == list(range(24))
        assert all(
            len({cpu % 2 for cpu in part}) == 1 and len(part) == 2 * len({cpu % 12 for cpu in part})
            for part in parts
        )
    assert [len(part) for part in divide(nodes, 3, 4)] == [4, 4, 4]
    assert divide(nodes, 13, 1) is None and divide(nodes, 2, 7) is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dp_size": 0}, "dp_size"),
        ({"load_balance_method": "random"}, "load_balance_method"),
        ({"ray_address": "auto"}, "needs a shared secret"),
        ({"disaggregation_mode": "both", "disaggregation_bootstrap_host": "::1"}, "no bootstrap host"),
        ({"cluster_secret": "short"}, "at least 16"),
        ({"dp_size": 2, "max_total_tokens": 10**12}, "Replica .: Not enough memory"),
    ],
)
def test_a_bad_layout_is_refused_and_leaves_no_worker(model, settings, cause):
    before = set(psutil.Process().children())
    with pytest.raises(StartupError, match=cause):
        open_engine(model, **settings)
    assert set(psutil.Process().children()) <= before


def test_both_grpc_services_take_a_replica(model):
    with serving(model, "--dp-size", 2, "--grpc-port", 0) as (server, _), connect(server, None) as rpc:
        for replica in (1, 1, 0, 0):
            *_, last = rpc.runtime.TextGenerate(text="a", routed_dp_rank=replica)
            assert last.meta_info["dp_rank"] == str(replica)
        status, details = failure(
            rpc.scheduler.Generate, tokenized={"input_ids": PROMPT}, data_parallel_rank=2
        )
        assert status == "INVALID_ARGUMENT" and "from 0 to 1" in details
        assert rpc.scheduler.GetLoads().dp_rank_count == 2
