"""Weights from a real trainer process, over gloo on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from safetensors.torch import save_file

from tests.frontend.control.helpers import LONG, NORM, answer, open_engine, workers
from tests.support import start_server, wait_until
from tokenloom import RequestError
from tokenloom._frontend.control.trainer import groups
from tokenloom._frontend.control.trainer.interface import interface_towards


@pytest.fixture
def start_trainer(trained, tmp_path):
    save_file(trained, tmp_path / "trained.safetensors")

    @contextlib.contextmanager
    def start(world_size):
        script = Path(__file__).with_name("trainer.py")
        command = [sys.executable, script, str(world_size), tmp_path / "trained.safetensors"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, **pipes) as process:
            process.port = int(process.stdout.readline())
            process.send = lambda *order: print(json.dumps(order), file=process.stdin, flush=True)
            try:
                yield process
            finally:
                process.kill()

    return start


@pytest.fixture
def silent_port():
    """Something listens here, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def described(tensors, names):
    dtypes, shapes = [tensors[name].dtype for name in names], [tensors[name].shape for name in names]
    return {"names": names, "dtypes": dtypes, "shapes": shapes}


def test_every_rank_takes_the_broadcasts_and_keeps_them_through_a_restart(
    old, trained, on_old, on_new, start_trainer, threads
):
    first, rest, others = list(trained)[:5], list(trained)[5:], workers()
    with start_trainer(3) as trainer, open_engine(old, tp_size=2) as engine:
        engine.init_weights_update_group("127.0.0.1", trainer.port, 1, 3, backend="gloo")
        engine.begin_weight_update()
        update = threads.submit(engine.update_weights_from_distributed, **described(trained, first))
        assert answer(engine) == answer(on_old) and not update.done()  # it serves while it waits
        trainer.send(first, False)
        update.result()
        trainer.send(rest, True)
        options = {"load_format": "flattened_bucket", "weight_version": "step-1"}
        engine.update_weights_from_distributed(**described(trained, rest), **options)
        assert answer(engine) == answer(on_old)
        engine.end_weight_update()
        assert answer(engine) == answer(on_new)

        os.kill((workers() - others).pop(), signal.SIGKILL)
        assert answer(engine) == answer(on_new)
        trainer.send([NORM], False)
        with pytest.raises(RequestError, match="no tensor named other"):
            engine.update_weights_from_distributed(**described(trained, [NORM]) | {"names": ["other"]})

        update = threads.submit(engine.update_weights_from_distributed, **described(trained, [NORM]))
        trainer.kill()
        with pytest.raises(RequestError, match="is given up"):
            update.result()
        assert answer(engine) == answer(on_new)
        assert engine.get_server_info()["weight_version"] == "step-1"


def test_the_routes(old, trained, on_new, start_trainer):
    with (
        start_trainer(2) as trainer,
        start_server("--threads", 1, model=old) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        group = {
            "master_address": "127.0.0.1",
            "master_port": trainer.port,
            "rank_offset": 1,
            "world_size": 2,
        }
        assert http.post("/init_weights_update_group", json=group | {"backend": "gloo"}).json()["success"]
        assert http.post("/init_weights_update_group", json=group | {"backend": "gloo"}).status_code == 409
        body = described(trained, list(trained)) | {"dtypes": ["float32"] * len(trained), "flush_cache": True}
        trainer.send(body["names"], False)
        assert http.post("/update_weights_from_distributed", json=body).json()["success"]
        sampling = {"max_new_tokens": 12, "sampling_seed": 1, "ignore_eos": True}
        reply = http.post("/generate", json={"input_ids": LONG, "sampling_params": sampling}).json()
        assert reply["output_ids"] == [token for token, _ in answer(on_new)]
        assert http.post("/destroy_weights_update_group", json={}).json()["success"]
        refusal = http.post("/update_weights_from_distributed", json=body)
        assert (refusal.status_code, refusal.json()["success"]) == (400, False)
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_the_wait_for_a_trainer_ends_at_its_limit_or_with_the_group(on_old, silent_port, threads):
    def join(**options):
        on_old.init_weights_update_group("127.0.0.1", silent_port, 1, 2, backend="gloo", **options)

    def is_destroyed():
        with contextlib.suppress(RequestError):
            on_old.destroy_weights_update_group()
            return True

    with pytest.raises(RequestError, match="silent for 1 seconds"):
        join(timeout=1)
    joining = threads.submit(join)
    wait_until(is_destroyed, "the group is destroyed")
    with pytest.raises(RequestError, match="destroyed meanwhile"):
        joining.result()


def test_refusals(on_old, silent_port, monkeypatch):
    place = {"master_address": "127.0.0.1", "master_port": silent_port, "rank_offset": 1, "world_size": 2}
    for change in ({"rank_offset": 0}, {"world_size": 1}, {"backend": "nccl"}, {"group_name": ""}):
        with pytest.raises(RequestError, match=next(iter(change))):
            on_old.init_weights_update_group(**place | {"backend": "gloo"} | change)
    for tensors, cause in (
        ((["a", "a"], ["float32"] * 2, [[1]] * 2), "each once"),
        ((["a"], ["int8"], [[1]]), "int8"),
        ((["a"], ["float32"], [[-1, -1]]), "impossible shape"),
        ((["a"], ["float32"], [[1]]), "no group"),
    ):
        with pytest.raises(RequestError, match=cause):
            on_old.update_weights_from_distributed(*tensors)
    monkeypatch.setattr(groups, "find_spec", lambda name: None)
    with pytest.raises(RequestError, match=r"tokenloom\[torch\]"):
        on_old.init_weights_update_group(**place, backend="gloo")


def test_gloo_is_given_the_interface_that_leads_to_the_trainer():
    assert interface_towards("localhost", 29600) == interface_towards("127.0.1.1", 29600) == "lo"
    assert interface_towards("::1", 29600) is None
    for name, addresses in psutil.net_if_addrs().items():
        own = [each.address for each in addresses if each.family == socket.AF_INET]
        if own and ":" not in name:  # not an alias
            assert interface_towards(own[0], 29600) == name
