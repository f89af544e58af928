import json
import subprocess

import httpx
import psutil
import pytest

from tests.cli.helpers import KEY, tokenloom
from tests.frontend.pooling.samples import MINILM
from tests.support import MODEL_ID, TOKENLOOM, download_model, wait_until


def write_lines(path, lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def words(model_dir, tmp_path):
    return ["batch", model_dir, tmp_path / "in", "-o", tmp_path / "out", "--threads", "1"]


def test_lines_are_answered_in_order_as_over_http_and_bad_ones_harm_none(words, tmp_path, locked_server):
    slow = {"prompt": "Once upon", "max_tokens": 12, "seed": 1, "logprobs": 1}
    chat = {"model": MODEL_ID, "messages": [{"role": "user", "content": "Hi"}], "seed": 2, "max_tokens": 3}
    wrapped = {"custom_id": "second", "method": "POST", "url": "/v1/chat/completions", "body": chat}
    count = {"prompt": "1, 2, 3, 4, 5,", "temperature": 0}
    write_lines(tmp_path / "in", [slow, wrapped, "", '{"prompt": ', {"input": "a"}, {**slow, "n": 0}, count])
    result = tokenloom(*words, "--served-model-name", MODEL_ID, "--max-tokens", 3)
    records = read_records(tmp_path / "out")
    assert result.returncode == 3 and "Line 4: The line is not valid JSON" in result.stderr
    assert [(record["line"], record["error"] and record["error"]["line"]) for record in records] == [
        *((1, None), (2, None)),
        *((4, 4), (5, 5), (6, 6)),
        (7, None),
    ]
    assert records[1]["custom_id"] == "second"
    assert records[5]["response"]["body"]["choices"][0]["text"] == " 6,"
    for record, path, body in (records[0], "/v1/completions", slow), (records[1], wrapped["url"], chat):
        served = httpx.post(
            locked_server.url + path,
            json=body,
            headers={"Authorization": f"Bearer {KEY}".encode()},
            timeout=120,
        )
        ours, theirs = record["response"]["body"]["choices"][0], served.json()["choices"][0]
        assert ours | {"timings": None} == theirs | {"timings": None}


def test_after_a_kill_each_unseeded_line_is_answered_exactly_once(words, tmp_path):
    output, total = tmp_path / "out", 48
    write_lines(
        tmp_path / "in", [{"custom_id": n, "prompt": f"{n} cats", "max_tokens": 2} for n in range(total)]
    )
    with subprocess.Popen([*TOKENLOOM, *map(str, words), "--parallel", "1"]) as process:
        try:
            wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") >= 3, "lines are written")
            workers = psutil.Process(process.pid).children()
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_alive, workers)), "the worker ends")
    *kept, last, _ = output.read_bytes().split(b"\n")
    assert len(kept) + 1 < total
    torn = b"\n".join([*kept, last[:100]])
    output.write_bytes(torn)

    refused = tokenloom(*words, "--sampling-defaults", "openai")
    assert refused.returncode == 1 and "another model or other settings" in refused.stderr
    assert output.read_bytes() == torn

    assert tokenloom(*words).returncode == 0
    assert output.read_bytes().split(b"\n")[: len(kept)] == kept
    assert [(record["custom_id"], record["error"]) for record in read_records(output)] == [
        (n, None) for n in range(total)
    ]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_line_that_a_busy_engine_refused_is_left_for_the_next_run(words, tmp_path):
    write_lines(tmp_path / "in", [{"prompt": "a", "max_tokens": 4, "ignore_eos": True}] * 6)
    result = tokenloom(*words, "--max-running-requests", 1, "--max-queued-requests", 1)
    records = read_records(tmp_path / "out")
    assert result.returncode == 1 and f"Stopped at line {len(records) + 1};" in result.stderr
    assert records and not any(record["error"] for record in records)
    assert "a higher --max-queued-requests" in result.stderr
    assert tokenloom(*words, "--max-running-requests", 1, "--max-queued-requests", 6).returncode == 0


def test_embeddings_and_another_model_is_refused(words, tmp_path):
    lines = [{"input": "A cat."}, {"url": "/v1/embeddings", "body": {"input": ["A dog.", "A cat."]}}]
    write_lines(tmp_path / "in", lines)
    assert tokenloom("batch", download_model(MINILM), *words[2:]).returncode == 0
    one, two = (record["response"]["body"]["data"] for record in read_records(tmp_path / "out"))
    assert (
        len(one[0]["embedding"]) == 384 and one[0]["embedding"] == two[1]["embedding"] != two[0]["embedding"]
    )
    assert "another model" in tokenloom(*words).stderr


def test_lines_that_named_another_model_are_not_kept_once_it_is_served(words, tmp_path):
    write_lines(tmp_path / "in", [{"model": "theirs", "prompt": "a", "max_tokens": 1}])
    assert tokenloom(*words).returncode == 3
    assert "other settings" in tokenloom(*words, "--served-model-name", "theirs").stderr
