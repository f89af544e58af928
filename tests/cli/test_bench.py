"""`bench` and `verify`, on a real server and on one that misbehaves to order."""

import json
import random
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest

from tests.cli.helpers import KEY
from tokenloom._bench.client import Reply, poisson_times, run_together
from tokenloom._bench.prompts import read_prompts
from tokenloom._bench.summary import summarize
from tokenloom._cli.flags import parse_arguments
from tokenloom._protocol.errors import StartupError


def run(*words):
    arguments = parse_arguments(list(map(str, words)))
    return arguments.run(arguments)


def piece(text, logprob=-1.0, finish_reason=None):
    logprobs = {"content": [{"token": text, "logprob": logprob}]}
    return {"choices": [{"delta": {"content": text}, "logprobs": logprobs, "finish_reason": finish_reason}]}


@contextmanager
def fake_server(answer):
    """`answer` turns a request's body into a list of events, or into an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, json.dumps({"data": [{"id": "<fake>\x1b"}]}))

        def do_POST(self):
            events = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if isinstance(events, int):
                self.reply(events, json.dumps({"error": {"message": "Busy \x1b[2J"}}))
            else:
                self.reply(200, "".join(f": ping\r\ndata:{json.dumps(event)}\r\n\r\n" for event in events))

        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("flags", [["--concurrency", 2], ["--rate", 50, "--api", "completions"]])
def test_bench_counts_what_the_server_produced(locked_server, tmp_path, capsys, flags):
    load = "--requests", 3, "--max-tokens", 5, "--ignore-eos", "--prompt-words", 10, "--api-key", KEY
    results = "--json", tmp_path / "a.json", "--plot", tmp_path / "a.svg"
    assert run("bench", locked_server.url, *load, *flags, *results) == 0
    figures = json.loads((tmp_path / "a.json").read_text())
    assert (figures["version"], figures["succeeded"], figures["output_tokens"]) == (1, 3, 15)
    assert 0 < figures["latency_ms"]["first_token"]["p50"] < figures["latency_ms"]["request"]["max"]
    assert "3 succeeded and 0 failed" in capsys.readouterr().out
    assert len(ElementTree.parse(tmp_path / "a.svg").findall(".//{*}polyline")) == 4


def test_the_figures_of_known_replies():
    figures = summarize(
        [
            Reply(0, 4, ["a", "bc"], [1, 3], completion_tokens=5),
            Reply(1, 5, ["a", "b"], [4, 5], completion_tokens=3),
            Reply(2, 8, ["a"], [7], completion_tokens=9, error="lost"),
        ]
    )
    assert (figures["seconds"], figures["output_tokens_per_second"], figures["errors"]) == (8, 1, {"lost": 1})
    medians = {name: spread["p50"] for name, spread in figures["latency_ms"].items()}
    assert medians == {"first_token": 2000, "inter_token": 1500, "per_token": 500, "request": 4000}
    assert figures["latency_ms"]["first_token"]["p90"] == pytest.approx(2800)


def test_a_load_keeps_to_its_concurrency_and_its_rate():
    together, running, counts = threading.Barrier(3, timeout=60), set(), []

    def call():
        running.add(threading.current_thread())
        together.wait()
        counts.append(len(running))
        together.wait()
        running.remove(threading.current_thread())
        return Reply(0)

    assert len(run_together([call] * 9, 3)) == 9 and counts == [3] * 9
    assert poisson_times(10_000, 50, random.Random(0))[-1] == pytest.approx(200, rel=0.05)


def test_bench_shows_every_kind_of_failure(tmp_path, capsys):
    answers = {
        "fine é": [piece("a"), piece("b", finish_reason="stop")],
        "refused": 429,
        "cut": [piece("a")],
        "failed": [piece("a"), {"error": {"message": "Out of memory"}}],
        "aborted": [piece("a", finish_reason="abort")],
        "garbled": [{"choices": 5}],
    }
    lines = (json.dumps({"prompt": name}, ensure_ascii=False) for name in answers)
    (tmp_path / "prompts").write_text("\n\n".join(lines), "utf-16", newline="\r\n")
    with fake_server(lambda body: answers[body["messages"][0]["content"]]) as url:
        flags = "--prompts", tmp_path / "prompts", "--requests", 12, "--plot", tmp_path / "a.svg"
        assert run("bench", url, *flags) == 3
    shown = capsys.readouterr().out
    assert "2 succeeded and 10 failed" in shown and "4 events (the server sent no usage)" in shown
    for cause in (
        "2  HTTP 429: Busy",
        "without a finish_reason",
        "Out of memory",
        "'abort'",
        "OpenAI's format",
    ):
        assert cause in shown
    assert "\x1b" not in shown
    assert ElementTree.parse(tmp_path / "a.svg").findtext("{*}text").startswith("<fake> at ")


def test_joined_prompt_files_may_keep_their_byte_order_marks(tmp_path):
    (tmp_path / "prompts").write_bytes('{"prompt": "a"}\n'.encode("utf-8-sig") * 2)
    assert read_prompts(tmp_path / "prompts", 2) == ["a", "a"]


def test_what_stops_a_run_is_named(locked_server, tmp_path):
    (tmp_path / "prompts").write_text('{"prompt": "a"}\n{"text": "b"}')
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for words, cause in [
            (["bench", locked_server.url], "HTTP 401"),
            (["verify", locked_server.url, "--api-key", KEY, "--model", "other"], "HTTP 404"),
            (["verify", f"127.0.0.1:{unheard.getsockname()[1]}"], "refused"),
            (["bench", "ftp://127.0.0.1"], "must be like"),
            (["bench", locked_server.url, "--prompts", tmp_path / "prompts"], "Line 2"),
            (["bench", locked_server.url, "--prompts", tmp_path / "p", "--json", tmp_path / "p"], "twice"),
            (["bench", locked_server.url, "--plot", tmp_path / "missing/a.svg"], "Cannot write"),
            (["bench", locked_server.url, "--plot", tmp_path / "a.PNG"], "is an SVG"),
        ]:
            with pytest.raises(StartupError, match=cause):
                run(*words)


def test_verify_finds_one_answer_in_tokenloom(locked_server, tmp_path, capsys):
    (tmp_path / "prompts").write_text("Tell a story about a fox.\n")
    trial = "--prompts", tmp_path / "prompts", "--crowd", 1, "--rounds", 1, "--max-tokens", 6
    assert (
        run("verify", f"{locked_server.url}/v1/", *trial, "--temperature", 1, "--api-key", KEY, "--json", "-")
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert (result["verdict"], result["compared_logprobs"], result["prompts"][0]["answers"]) == (
        "same",
        True,
        5,
    )
    for name, row in result["circumstances"].items():
        assert row["cached_tokens"] == (row["prompt_tokens"] - 1 if "cached" in name else 0)


@pytest.mark.parametrize(
    ("cached_ending", "shown"),
    [
        (piece(" dog"), ["distinct texts: 2", "character 6 (alone, cached)", "'A big cat.'", "'A big dog.'"]),
        (piece(" cat", -1.0000001), ["distinct texts: 1; distinct logprobs: 2", "token 1 (alone, cached)"]),
        ({"error": "Lost"}, ["3  in the stream: Lost", "Incomplete"]),
    ],
)
def test_verify_shows_where_answers_part(capsys, cached_ending, shown):
    def answer(body):
        if "cache_salt" in body:
            return 400
        is_cached = "seed" in body and body["max_tokens"] > 1 and body.get("cache_prompt", True)
        ending = cached_ending if is_cached else piece(" cat")
        return [piece("A big"), ending, piece(".", finish_reason="stop")]

    with fake_server(answer) as url:
        assert run("verify", url, "--num-prompts", 1, "--crowd", 1) == 3
    report = capsys.readouterr().out
    assert all(text in report for text in shown), report
