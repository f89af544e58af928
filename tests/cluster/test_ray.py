"""Two Ray nodes on loopback."""

import contextlib
import tempfile
from pathlib import Path

import psutil
import pytest
import zmq
from safetensors.torch import save

from tests.api.helpers import post
from tests.cluster.helpers import PROMPT, VARIED, busy_clients, serving, streamed
from tests.frontend.control.helpers import perturbed, save_like, tensors_of
from tests.support import MODEL_ID, wait_until
from tokenloom import StartupError
from tokenloom._checkpoints.revision import Revision
from tokenloom._cluster.secure import new_salt, secure_caller, secure_listener
from tokenloom._hub import resolve_copy
from tokenloom._protocol.config import EngineConfig

SECRET = "sixteen characters or more"


def processes_of(node):
    started = [psutil.Process(each.process.pid) for group in node.all_processes.values() for each in group]
    return [process for parent in started for process in (parent, *parent.children(recursive=True))]


def workers_on(node):
    found = []
    for process in processes_of(node):
        with contextlib.suppress(psutil.Error):
            found += [process] * ("tokenloom._worker" in process.cmdline())
    return found


def lose(node):
    for process in processes_of(node):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    node.kill_all_processes(check_alive=False, wait=True)


@pytest.fixture
def nodes(monkeypatch):
    """The address, and the nodes. Only the second has the secret in its environment."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as name,
        contextlib.ExitStack() as stack,
    ):  # short, for sockets
        # Without this file, Ray asks for a cloud's metadata even when usage stats are off.
        Path(name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        monkeypatch.setenv("HOME", name)
        monkeypatch.setenv("RAY_TMPDIR", name)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps Ray on loopback
        from ray.cluster_utils import Cluster

        cluster = Cluster(shutdown_at_exit=False)
        stack.callback(cluster.shutdown)
        size = {"num_cpus": 1, "object_store_memory": 80 << 20, "dashboard_agent_listen_port": 0}
        head = cluster.add_node(include_dashboard=False, no_monitor=True, **size)
        stack.callback(lose, head)
        with monkeypatch.context() as own:
            own.setenv("TOKENLOOM_CLUSTER_SECRET", SECRET)
            stack.callback(lose, other := cluster.add_node(**size))
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster.address, head, other


def test_two_nodes_serve_together_and_survive_the_loss_of_one(model, undisturbed_streams, nodes, tmp_path):
    address, head, other = nodes
    with serving(model, "--dp-size", 2, "--ray-address", address, "--cluster-secret", SECRET) as (
        server,
        http,
    ):
        assert (len(workers_on(head)), len(workers_on(other))) == (1, 1)
        for replica in (0, 1):
            assert streamed(http, VARIED[0] | {"routed_dp_rank": replica})[0] == undisturbed_streams[0]

        tensors = {name: each.bfloat16() for name, each in perturbed(tensors_of(model)).items()}
        assert "--ray-address" in http.post("/update_weights_from_tensor", content=save(tensors)).text
        post(http, "/update_weights_from_disk", model_path=str(save_like(model, tmp_path, tensors)))
        updated = [streamed(http, VARIED[0] | {"routed_dp_rank": replica})[0] for replica in (0, 1)]
        assert updated[0] == updated[1] != undisturbed_streams[0]
        post(http, "/update_weights_from_disk", model_path=str(model))

        with busy_clients(http, undisturbed_streams) as moves:
            workers_on(head)[0].kill()
            wait_until(lambda: "serves again" in server.log(), "Ray has placed another")
            lose(other)
            wait_until(lambda: any(http.get("/server_info").json()["rank_outages"]), "the loss is noticed")
        assert any(map(any, moves)) and http.get("/health").status_code == 200
        assert post(http, "/generate", input_ids=PROMPT)["output_ids"] and SECRET not in server.log()
        [survivor] = workers_on(head)
    assert server.process.returncode == 0 and not survivor.is_running(), server.log()


def test_a_link_carries_nothing_to_or_from_a_peer_without_the_secret():
    salt = new_salt()
    with zmq.Context() as context, contextlib.ExitStack() as stack:

        def open_socket():
            opened = stack.enter_context(context.socket(zmq.DEALER))
            opened.setsockopt(zmq.LINGER, 0)
            opened.setsockopt(zmq.RCVTIMEO, 60_000)
            opened.setsockopt(zmq.RECONNECT_IVL, -1)
            return opened

        secure_listener(listener := open_socket(), SECRET, salt)
        listener.bind("tcp://127.0.0.1:*")
        for secret in (None, SECRET + "!", SECRET):
            caller = open_socket()
            if secret:
                secure_caller(caller, secret, salt)
            events = stack.enter_context(caller.get_monitor_socket(zmq.EVENT_DISCONNECTED))
            caller.connect(listener.getsockopt_string(zmq.LAST_ENDPOINT))
            with contextlib.suppress(zmq.Again):
                caller.send(str(secret).encode(), zmq.DONTWAIT)
            assert secret == SECRET or events.poll(60_000)
        assert listener.recv() == SECRET.encode()
        for number in range(4):
            listener.send(bytes([number]))
        assert [caller.recv()[0] for _ in range(4)] == [0, 1, 2, 3] and not listener.poll(0)


def test_a_node_finds_its_own_copy_of_a_hub_model(model_dir):
    elsewhere = f"/elsewhere/models--{MODEL_ID.replace('/', '--')}/snapshots/{model_dir.name}"
    assert resolve_copy(elsewhere) == resolve_copy(elsewhere, tokenizer_only=True) == model_dir
    with pytest.raises(StartupError, match="does not exist on the worker's machine"):
        resolve_copy("/elsewhere/model")


def test_machines_agree_on_weights_by_their_content(model, tmp_path):
    def identity(folder):
        revision = Revision(folder)
        revision.tensor("model.norm.weight", 128)
        return revision.identity()

    tensors = tensors_of(model)
    copy = save_like(model, tmp_path / "copy", tensors)
    tensors["model.norm.weight"][-1] += 1
    assert identity(model) == identity(copy) != identity(save_like(model, tmp_path / "other", tensors))


@pytest.mark.parametrize(
    ("device", "node_gpus", "wanted"),
    [("auto", [2, 2], 2), ("auto", [3, 1], 0), ("auto", [0, 0], 0), ("cuda", [0], 2), ("cpu", [4], 0)],
)
def test_ray_is_asked_for_gpus_if_every_replica_can_have_them(monkeypatch, device, node_gpus, wanted):
    from tokenloom._cluster import ray_host  # imports Ray

    nodes = [{"Alive": True, "Resources": {"GPU": count}} for count in node_gpus]
    monkeypatch.setattr(ray_host.ray, "nodes", lambda: [*nodes, {"Alive": False, "Resources": {"GPU": 8}}])
    config = EngineConfig(model_path="model", device=device, tp_size=2)
    assert ray_host._gpus_for_each(config, 2) == wanted
