"""`tokenloom serve`, from start to end."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import MODEL_ID, TOKENLOOM, copy_model, start_server, wait_until, worker_processes

COUNT = {"text": "1, 2, 3, 4, 5,", "sampling_params": {"temperature": 0, "max_new_tokens": 2}}


def refusal(model, *flags):
    """The one line with which the command gives up. The worker shares the pipes, so it is gone too."""
    command = [*TOKENLOOM, "serve", model, "--port", "0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("Loading weights")]
    assert (result.returncode, result.stdout) == (1, "")
    return line


def worker_of(server):
    wait_until(lambda: worker_processes(server.process.pid), "it starts")
    return worker_processes(server.process.pid)[0]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_hub_id_is_served_on_loopback_after_one_ready_line(model_dir):
    with start_server("--threads", 1, model=MODEL_ID) as server:
        progress, *_, ready = server.log().splitlines()
        assert progress.startswith("Loading weights")
        assert f"{MODEL_ID} at http://127.0.0.1:" in ready and "1 thread," in ready
        assert httpx.post(f"{server.url}/generate", json=COUNT).json()["text"] == " 6"
        assert not any(
            "numpy" in mapping.path for mapping in psutil.Process(server.process.pid).memory_maps()
        )


def test_a_folder_with_an_awkward_name_and_windows_files_is_served(model_dir, tmp_path):
    files = {
        name: (model_dir / name).read_text().replace("\n", "\r\n").encode("utf-8-sig")
        for name in ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"]
    }
    with start_server(model=copy_model(model_dir, tmp_path / "my módel [v2] 100%", files)) as server:
        assert httpx.post(f"{server.url}/generate", json=COUNT).json()["text"] == " 6"
        constrained = {"text": "a", "sampling_params": {"regex": "ok"}}
        assert httpx.post(f"{server.url}/generate", json=constrained, timeout=60).json()["text"] == "ok"


def test_a_busy_port_is_named(model_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"Port {port} on 127.0.0.1 is already in use" in refusal(model_dir, "--port", port)


def test_a_path_that_is_no_checkpoint_is_named(model_dir, tmp_path):
    assert "neither a folder nor a hub id" in refusal(tmp_path / "missing")
    assert "no config.json" in refusal(tmp_path)
    assert "is a file" in refusal(model_dir / "model.safetensors")


def test_an_unknown_architecture_is_named(model_dir, tmp_path):
    config = json.loads((model_dir / "config.json").read_text())
    config |= {"model_type": "abacus", "architectures": ["AbacusForCausalLM"]}
    folder = copy_model(model_dir, tmp_path, {"config.json": json.dumps(config).encode()})
    assert "abacus" in refusal(folder).lower()


def test_a_truncated_checkpoint_is_named(model_dir, tmp_path):
    with (model_dir / "model.safetensors").open("rb") as weights:
        folder = copy_model(model_dir, tmp_path, {"model.safetensors": weights.read(1 << 20)})
    assert "model.safetensors" in refusal(folder)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-total-tokens", str(10**11)], "memory"),
        (["--chunked-prefill-size", "0"], "at least 1"),
        (["--reasoning-parser", "unknown"], "unknown"),
    ],
)
def test_an_impossible_setting_is_named(model_dir, flags, cause):
    assert cause in refusal(model_dir, *flags)


@pytest.mark.parametrize("loaded", [False, True], ids=["loading", "ready"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_signal_leaves_a_worker_behind(number, loaded):
    with start_server(wait=loaded) as server:
        worker = worker_of(server)
        socket_folder = Path(worker.cmdline()[-1].removeprefix("ipc://")).parent
        server.process.send_signal(number)
        status = server.process.wait()
        wait_until(lambda: has_ended(worker), "the worker ends")
        assert status in {signal.SIGINT: (0, 130), signal.SIGTERM: (0,), signal.SIGKILL: (-9,)}[number]
        assert "Traceback" not in server.log()
        if number == signal.SIGKILL and not loaded:  # before the worker connects, nobody can clean up
            shutil.rmtree(socket_folder, ignore_errors=True)
        assert not socket_folder.exists()


SIGNAL_IN_AN_IMPORT = """
import os, sys
from tokenloom._cli import main

class Finder:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            sys.meta_path.remove(self)
            os.kill(os.getpid(), int(sys.argv[2]))

sys.meta_path.insert(0, Finder())
sys.exit(main(["serve", sys.argv[3], "--port", "0"]))
"""


@pytest.mark.parametrize("module", ["datetime", "uvloop.loop"])  # msgspec's C code imports the first
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_in_the_middle_of_an_import_ends_the_start(model_dir, module, number, status):
    command = [sys.executable, "-c", SIGNAL_IN_AN_IMPORT, module, str(number.value), model_dir]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == status
    assert "Traceback" not in result.stderr


SWALLOWED_SIGNAL = """
import signal, time
from tokenloom._cli.signals import exit_on_signals

with exit_on_signals({signal.SIGTERM: 7}):
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        print("dropped", flush=True)
    time.sleep(30)
"""


def test_an_exit_that_is_swallowed_comes_again():
    result = subprocess.run([sys.executable, "-c", SWALLOWED_SIGNAL], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, "dropped\n", "")


def test_a_worker_that_dies_while_loading_ends_the_start():
    with start_server(wait=False) as server:
        worker_of(server).kill()
        assert server.process.wait() == 1
        assert "worker process was killed" in server.log().splitlines()[-1]


def test_a_worker_that_dies_later_is_replaced():
    with start_server() as server:
        worker_of(server).kill()
        assert httpx.post(f"{server.url}/generate", json=COUNT, timeout=120).json()["text"] == " 6"
        assert httpx.get(f"{server.url}/health").status_code == 200 and "killed" in server.log()
