"""Runs every `python` and `sh` example in the manual. `pytest -rs` lists the commands that are left out."""

import builtins
import contextlib
import functools
import re
import socket
import symtable
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tokenloom
from tests.api.router.launcher import free_ports
from tests.docs import stand_ins
from tests.docs.pages import all_blocks, blocks, commands
from tests.docs.shell import Shell, ports_of, run_to_end
from tests.support import MODEL_ID, start_server

# The only reasons: a GPU, other machines, an install, or a long run.
NOT_RUN = {
    r"pip install|-m venv": "installs packages",
    r"^docker ": "needs a container engine, and installs packages",
    r"--device cuda|benchmarks/gpu\.py": "needs a GPU",
    r"--ray-address": "needs other machines",
    r"benchmarks[/.]|examples/train_eagle\.py": "runs for minutes",
    r"^tokenloom profile ": "is a long run, since it measures for a fixed time",
    r"^\./run-tests": "runs this suite",
}


def reason_to_skip(command):
    return next((reason for pattern, reason in NOT_RUN.items() if re.search(pattern, command)), None)


def shell_examples():
    for block in all_blocks("sh"):
        script = commands(block.text)
        for command in filter(reason_to_skip, script):
            skip = pytest.mark.skip(reason=f"{block}: `{command}` {reason_to_skip(command)}")
            yield pytest.param(block, [command], id=f"{block}-not-run", marks=skip)
        if runnable := [command for command in script if not reason_to_skip(command)]:
            yield pytest.param(block, runnable, id=str(block))


@pytest.fixture(scope="module")
def running_server():
    """The reader's first or second server, started when an example first needs it."""
    with contextlib.ExitStack() as stack:
        flags = ("--grpc-port", 0, "--context-length", 192)  # which keeps a chat's reply short
        yield functools.cache(lambda number: stack.enter_context(start_server(*flags)))


@pytest.fixture(scope="module")
def engine(model_dir):
    with tokenloom.Engine(str(model_dir), threads=1) as engine:
        engine.generate = functools.partial(engine.generate, max_new_tokens=4)
        yield engine


@pytest.fixture
def shell(running_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:

        def find_port(shown):
            if shown == "4317":  # a collector of traces, to which no probe is sent
                return str(stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1])
            number, protocol = {"30000": (0, 0), "30010": (0, 1), "30001": (1, 0), "30011": (1, 1)}[shown]
            return ports_of(running_server(number))[protocol]

        yield Shell(stack, find_port)


@pytest.mark.parametrize(("block", "script"), list(shell_examples()))
def test_shell_example(block, script, shell):
    if "in.jsonl" in block.text:
        Path("in.jsonl").write_text(blocks(block.page, "json")[0].text)
    for command in script:
        stand_ins.make_files(command)
        shell.run(stand_ins.localize(command))


@pytest.mark.parametrize("block", all_blocks("python"), ids=str)
def test_python_example(block, shell, request):
    for other in blocks(block.page, "python"):
        if module := re.match(r"# (\w+\.py)\n", other.text):
            Path(module[1]).write_text(other.text)
    stand_ins.make_files(block.text)
    code = stand_ins.localize(block.text)
    if "29600" in code:  # the example listens there itself, as a trainer
        code = code.replace("29600", str(free_ports(1)[0]))
        request.getfixturevalue("trainer_world")
    else:
        code = shell.redirect(code)

    if not (names := undefined_names(code)):
        Path("example.py").write_text(code)
        run_to_end([sys.executable, "example.py"])
        return
    with ThreadPoolExecutor(1) as pool:
        given = {
            "engine": lambda: request.getfixturevalue("engine"),
            "init_custom_process_group": lambda: stand_ins.init_custom_process_group,
            "policy": stand_ins.small_policy,
            "pool": lambda: pool,
            "rollouts": lambda: torch.ones(2, stand_ins.HIDDEN),
            "rows": lambda: torch.ones(2, stand_ins.HIDDEN),
            "torch": lambda: torch,
            "train_step": lambda: stand_ins.train_step,
            "url": lambda: request.getfixturevalue("server_to_change").url,
        }
        exec(compile(code, str(block), "exec"), {name: given[name]() for name in names})


@pytest.fixture
def trainer_world(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def server_to_change():
    with start_server() as server:
        yield server


def undefined_names(code):
    symbols = symtable.symtable(code, "example", "exec").get_symbols()
    used = {one.get_name() for one in symbols if not one.is_assigned() and not one.is_imported()}
    return used - set(dir(builtins))


def test_no_example_is_in_a_language_that_would_be_passed_over():
    assert not all_blocks("bash", "shell", "zsh", "py", "python3")


@pytest.mark.parametrize("pattern", NOT_RUN)
def test_every_exemption_is_needed(pattern):
    assert any(re.search(pattern, command) for block in all_blocks("sh") for command in commands(block.text))


def test_an_example_cannot_reach_another_host(shell):
    with pytest.raises(AssertionError, match="may not reach"):
        shell.redirect(f"https://example.invalid/{MODEL_ID}")
