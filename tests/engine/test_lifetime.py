"""How an engine starts and ends."""

import subprocess
import sys

import psutil
import pytest

import tokenloom
from tests.support import copy_model, wait_until
from tokenloom import Engine, RequestError, StartupError

ENDLESS = {"ignore_eos": True, "max_new_tokens": None}


def children():
    return set(psutil.Process().children())


def test_the_public_names_are_few_and_importing_them_is_lazy():
    assert tokenloom.__all__ == ["Completion", "Engine", "RequestError", "StartupError", "TokenloomError"]
    script = "import sys, tokenloom; print(*{'asyncio', 'msgspec', 'numpy', 'zmq'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


def test_a_script_needs_no_main_guard_and_no_shutdown(model_dir, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, tokenloom\n"
        "engine = tokenloom.Engine(sys.argv[1])\n"
        "print(engine.generate('1, 2, 3, 4, 5,', temperature=0, max_new_tokens=2)[0].text)\n"
        "print('numpy' in sys.modules, 'huggingface_hub' in sys.modules)\n"
    )
    # The worker shares the pipes, so this returns only once it is gone too.
    result = subprocess.run([sys.executable, script, model_dir], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, " 6\nFalse False\n", "")


def test_shutdown_fails_what_runs_and_ends_the_worker(model_dir):
    before = children()
    with Engine(model_dir) as engine:
        stream = engine.stream("Hi", **ENDLESS)
        next(stream)
    assert children() <= before
    for call in (lambda: list(stream), lambda: engine.generate("Hi")):
        with pytest.raises(RequestError, match="shut down"):
            call()


def test_an_engine_that_is_dropped_ends_its_worker(model_dir):
    before = children()
    assert Engine(model_dir).generate("Hi", max_new_tokens=1)[0].token_ids
    assert children() <= before


def test_an_engine_that_is_shut_down_during_a_restart_leaves_no_worker(model_dir):
    before = children()
    with Engine(model_dir) as engine:
        (worker,) = children() - before
        stream = engine.stream("Hi", **ENDLESS)
        next(stream)
        worker.kill()
        wait_until(lambda: children() - before - {worker}, "it restarts")
    assert children() <= before
    with pytest.raises(RequestError, match="shut down"):
        list(stream)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"nnodes": 2}, "nnodes"),
        ({"quantization": "fp8"}, "fp8"),
        ({"threads": 0}, "threads"),
        ({"threads": 100_000}, "threads"),
        ({"context_length": -1}, "context.length"),
        ({"max_total_tokens": 0}, "max.total.tokens"),
        ({"tool_call_parser": "unknown"}, "unknown"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_no_worker(model_dir, settings, cause):
    before = children()
    with pytest.raises(StartupError, match=cause):
        Engine(model_dir, **settings)
    assert children() <= before


def test_the_tokenizer_may_come_from_another_folder(model_dir, tmp_path):
    bare = copy_model(model_dir, tmp_path / "bare", {"tokenizer.json": None, "tokenizer_config.json": None})
    with tokenloom.Engine(bare, tokenizer_path=str(model_dir)) as engine:
        assert engine.generate("1, 2, 3,", regex=" [0-9]", temperature=0)[0].text == " 4"
