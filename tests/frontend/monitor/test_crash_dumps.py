"""Crash dumps and `tokenloom replay`."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from safetensors.numpy import load_file, save

from tests.api.helpers import HI, post, refusal
from tests.frontend.monitor.helpers import HOOKS, PROMPT, body, stream
from tests.support import TOKENLOOM, copy_model, wait_until
from tokenloom import Engine, RequestError, StartupError
from tokenloom._frontend.monitor import crash_dump
from tokenloom._frontend.replies.detokenizer import Detokenizer


def read_dump(folder):
    path = min(folder.glob("crash-*.jsonl"), key=lambda path: path.stat().st_mtime_ns)
    header, *requests = map(json.loads, path.read_bytes().splitlines())
    return path, header, {saved["request"]["rid"]: saved for saved in requests}


def replay(path, *flags, **environment):
    command = [*TOKENLOOM, "replay", path, "--threads", "1", *flags]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stdout + result.stderr


@pytest.fixture(scope="module")
def crashed(serving, tmp_path_factory):
    """A dump of sampled requests that gave no seed, the last of which ended the worker."""
    folder = tmp_path_factory.mktemp("crashed") / "dumps"
    with serving("--crash-dump-folder", folder) as (_, http):
        plain = post(http, "/generate", **body(rid="plain", sampling={"n": 2, "logit_bias": {"7": 2}}))
        post(http, "/v1/chat/completions", messages=HI, max_tokens=30, stop="e", rid="chat")
        session = {"id": post(http, "/open_session", streaming=True)}
        for rid in ("turn 1", "turn 2"):
            post(http, "/generate", **body(rid=rid, session_params=session))
        with stream(http, 8000, "dawdle", rid="left"):
            pass
        assert "status 70" in refusal(http.post("/generate", json=body(hook="crash", rid="culprit")), 500)
    return *read_dump(folder), plain


def test_a_worker_crash_saves_recent_and_running_requests_privately(crashed):
    path, header, saved, plain = crashed
    assert path.stat().st_mode & 0o777 == 0o600
    assert (header["format"], header["version"]) == ("tokenloom-crash-dump", 1) and "70" in header["reason"]
    assert saved.keys() == {"plain", "chat", "turn 1", "turn 2", "left", "culprit"}
    assert [one["tokens"] for one in saved["plain"]["replies"]] == [one["output_ids"] for one in plain]
    assert saved["plain"]["request"]["sampling"]["sampling_seed"] == plain[0]["meta_info"]["seed"]
    assert len(saved["turn 2"]["request"]["input_ids"]) == 2 * len(PROMPT) + 8
    assert saved["culprit"]["replies"][0]["finish"] is None


def test_replay_crashes_again_and_names_the_request(crashed):
    status, output = replay(crashed[0], "--parallel", "1", "--logit-processors", *HOOKS)
    assert status == 1 and "'culprit' failed: The worker process exited with status 70" in output
    assert "5 of 6 requests gave the same tokens" in output


def test_replay_gives_the_same_tokens_once_the_fault_is_fixed(crashed):
    status, output = replay(crashed[0], "--logit-processors", *HOOKS, CRASH_IS_FIXED="1")
    assert status == 0 and "6 of 6 requests gave the same tokens" in output


def test_replay_finds_a_changed_token_and_imports_nothing_that_the_file_names(crashed, tmp_path):
    _, header, saved, _ = crashed
    changed = json.loads(json.dumps(saved["plain"]))
    changed["replies"][1]["tokens"][5] += 1
    path = tmp_path / "edited.jsonl"
    path.write_text("\r\n".join(map(json.dumps, [header, changed, saved["culprit"]])), "utf-8-sig")
    status, output = replay(path)
    assert status == 1 and "'plain' differs in reply 1 from token 5 on" in output
    assert "'culprit' was refused" in output


@pytest.mark.parametrize(
    ("content", "cause"), [("", "Line 1"), ('{"format":"tokenloom-crash-dump","version":2}', "version 2")]
)
def test_replay_refuses_other_files(tmp_path, content, cause):
    (tmp_path / "file").write_text(content)
    status, output = replay(tmp_path / "file")
    assert status == 1 and cause in output and output.count("\n") == 1


def test_sigquit_saves_a_dump_and_exits(serving, tmp_path):
    with (
        serving("--crash-dump-folder", tmp_path) as (server, http),
        stream(http, gate=tmp_path / "gate", rid="running"),
    ):
        wait_until((tmp_path / "gate.reached").exists, "the worker hangs")
        server.process.send_signal(signal.SIGQUIT)
        assert server.process.wait(60) == 131
    _, header, saved = read_dump(tmp_path)
    assert "SIGQUIT" in header["reason"] and saved["running"]["replies"][0]["tokens"]


@pytest.mark.parametrize(("limit", "value"), [("MOST_RECENT_REQUESTS", 2), ("MOST_RECENT_BYTES", 25_000)])
def test_a_frontend_crash_saves_only_so_much(make_engine, tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(crash_dump, limit, value)
    with make_engine(crash_dump_folder=tmp_path) as engine:
        for rid in "abcd":
            engine.generate([1000] * 2000, rid=rid, max_new_tokens=1)
        monkeypatch.setattr(Detokenizer, "add", lambda *_: 1 / 0)
        with pytest.raises(RequestError, match="frontend failed with ZeroDivisionError"):
            engine.generate("Hi", rid="last")
    assert list(read_dump(tmp_path)[2]) == ["c", "d", "last"]


def test_a_dump_is_replayed_on_the_checkpoint_that_was_serving(tiny, tmp_path, monkeypatch):
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.norm.weight"] *= -20
    first = copy_model(tiny, tmp_path / "1", {})
    second = copy_model(tiny, tmp_path / "2", {"model.safetensors": save(tensors)})
    with Engine(first, threads=1, max_total_tokens=512, crash_dump_folder=tmp_path) as engine:
        engine.update_weights_from_disk(second, weight_version="2")
        engine.set_internal_state(chunked_prefill_size=7)
        shutil.rmtree(first)
        engine.generate(PROMPT, max_new_tokens=8, ignore_eos=True)
        monkeypatch.setattr(Detokenizer, "add", lambda *_: 1 / 0)
        with pytest.raises(RequestError):
            engine.generate("Hi", max_new_tokens=1)
    path, header, _ = read_dump(tmp_path)
    assert (header["weight_version"], header["config"]["chunked_prefill_size"]) == ("2", 7)
    assert "2 of 2 requests gave the same tokens" in replay(path)[1]


def test_a_folder_that_cannot_be_made_ends_the_start(make_engine, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="crash dump folder"):
        make_engine(crash_dump_folder=tmp_path / "file")
