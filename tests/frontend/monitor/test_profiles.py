import gzip
import json
import shutil
from pathlib import Path

import pytest

from tests.api.helpers import refusal
from tests.frontend.monitor.helpers import PROMPT, body
from tokenloom import RequestError

STEPS, OPS, PYTHON = 1, 2, 3


@pytest.fixture(scope="module")
def engine(make_engine):
    with make_engine(chunked_prefill_size=16, disable_radix_cache=True) as engine:
        yield engine


def generate(engine):
    """Three steps of prefill, then seven of decode."""
    return engine.generate(PROMPT, max_new_tokens=8, ignore_eos=True, seed=1)[0].token_ids


def events(path, track=None):
    every = json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
    return every if track is None else [one for one in every if one["ph"] == "X" and one["tid"] == track]


def is_during_a_step(event, steps):
    return any(step["ts"] <= event["ts"] <= step["ts"] + step["dur"] for step in steps)


def test_a_profile_shows_steps_shapes_and_native_ops_and_changes_no_token(engine, tmp_path):
    expected = generate(engine)
    engine.start_profile(tmp_path / "new", record_shapes=True, profile_id="7", profile_prefix="run")
    assert generate(engine) == expected
    (path,) = engine.stop_profile()
    assert [Path(path)] == list((tmp_path / "new").iterdir()) == [tmp_path / "new/run-7-DP-0.trace.json.gz"]
    steps, ops = events(path, STEPS), events(path, OPS)
    assert [step["name"] for step in steps] == ["prefill"] * 3 + ["decode"] * 7
    shapes = [(*step["args"]["past_tokens"], *step["args"]["new_tokens"]) for step in steps[:4]]
    assert shapes == [(0, 16), (16, 16), (32, 8), (40, 1)]
    assert any("attention" in op["name"] for op in ops) and all(is_during_a_step(op, steps) for op in ops)
    assert not events(path, PYTHON)


def test_start_step_and_num_steps_choose_the_steps(engine, tmp_path):
    engine.start_profile(tmp_path, start_step=2, num_steps=3)
    generate(engine)
    (path,) = tmp_path.iterdir()
    assert [step["name"] for step in events(path, STEPS)] == ["prefill", "decode", "decode"]
    assert engine.stop_profile() == [str(path)]


@pytest.mark.parametrize(("num_steps", "counts"), [(2, [2, 2]), (5, [3, 5]), (None, [3, 7])])
def test_each_stage_gets_a_file(engine, tmp_path, num_steps, counts):
    engine.start_profile(tmp_path, profile_by_stage=True, num_steps=num_steps)
    generate(engine)
    for path, stage, count in zip(engine.stop_profile(), ["prefill", "decode"], counts, strict=True):
        assert path.endswith(f"-DP-0-{stage}.trace.json.gz")
        assert [step["name"] for step in events(path, STEPS)] == [stage] * count


@pytest.mark.parametrize("options", [{"with_stack": True}, {"activities": ["VIZTRACER"], "with_stack": True}])
def test_python_calls_lie_within_their_steps(engine, tmp_path, options):
    engine.start_profile(tmp_path, **options)
    generate(engine)
    (path,) = engine.stop_profile()
    runs = [call for call in events(path, PYTHON) if call["name"].startswith("Executor.run ")]
    assert len(runs) == 10 and all(is_during_a_step(run, events(path, STEPS)) for run in runs)


def test_memory_is_a_counter(engine, tmp_path):
    engine.start_profile(tmp_path, activities=["MEM"])
    generate(engine)
    (path,) = engine.stop_profile()
    sizes = [event["args"]["resident_bytes"] for event in events(path) if event["ph"] == "C"]
    assert len(sizes) == 10 and min(sizes) > 6e6 and not events(path, OPS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"profile_id": "../up"}, "profile_id"),
        ({"profile_id": "a\n"}, "profile_id"),
        ({"profile_prefix": "/root"}, "profile_prefix"),
        ({"activities": ["CPU", "GPU"]}, "'GPU'"),
        ({"num_steps": 0}, "num_steps"),
        ({"start_step": -1}, "start_step"),
        ({"steps": 1}, "steps"),
    ],
)
def test_a_bad_option_is_named_and_writes_nothing(engine, tmp_path, options, cause):
    with pytest.raises(RequestError, match=cause):
        engine.start_profile(tmp_path / "inner", **options)
    assert not list(tmp_path.iterdir())


def test_calls_out_of_turn_and_lost_folders_harm_no_request(engine, tmp_path):
    expected = generate(engine)
    with pytest.raises(RequestError, match="No profile"):
        engine.stop_profile()
    engine.start_profile(tmp_path / "lost", num_steps=1)
    with pytest.raises(RequestError, match="already running"):
        engine.start_profile(tmp_path)
    shutil.rmtree(tmp_path / "lost")
    assert generate(engine) == expected
    with pytest.raises(RequestError, match="could not be written"):
        engine.stop_profile()
    (tmp_path / "7-DP-0.trace.json.gz").touch()
    for folder in (tmp_path, tmp_path / "7-DP-0.trace.json.gz", "a\0b"):
        with pytest.raises(RequestError, match="Cannot write"):
            engine.start_profile(folder, profile_id="7")


def test_a_profile_over_http_outlives_the_weights(serving, tiny, tmp_path):
    with serving() as (_, http):
        assert http.post("/start_profile", json={"output_dir": str(tmp_path)}).text == "Start profiling.\n"
        http.post("/generate", json=body(2))
        assert http.post("/update_weights_from_disk", json={"model_path": str(tiny)}).status_code == 200
        http.post("/generate", json=body(2))
        assert http.post("/release_memory_occupation").status_code == 200
        _, path = http.get("/stop_profile").text.splitlines()
        assert "No profile" in refusal(http.post("/stop_profile"))
    steps = events(path, STEPS)
    assert len(steps) == 4 and is_during_a_step(events(path, OPS)[-1], steps[-1:])
