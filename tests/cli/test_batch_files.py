"""The parser and the rules of resuming, with no model."""

import json
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom._cli.batch.input_output import Input, Output, line_digest
from tokenloom._cli.batch.lines import Refusal, Request, parse_line
from tokenloom._files import read_lines
from tokenloom._protocol.errors import RequestError, StartupError

MODEL = "0123456789abcdef"
TEXT = '{"prompt": "é\u2028😀"}\n\n  \n{"prompt": "b"}\nbad'

_names = st.sampled_from(["prompt", "messages", "input", "custom_id", "url", "body", "method", "n", "role"])
_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("/v1/completions"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_names, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(_names, _json, max_size=3).map(json.dumps), st.integers(0, 60), st.binary(max_size=2))
def test_any_line_is_a_request_or_a_refusal(line, place, noise):
    parsed = parse_line(line[:place] + noise.decode(errors="surrogateescape") + line[place:])
    assert isinstance(parsed, Request) or parsed.error.status == 400


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"custom_id": "c", "prompt": "a", "stream": true}', "stream"),
        ('{"custom_id": "c", "prompt": "a", "temprature": 0}', "temprature"),
        ('{"custom_id": "c", "prompt": "a", "input": "b"}', "exactly one"),
        ('{"custom_id": "c", "url": "/update_weights_from_disk", "body": {}}', "url must be"),
        ('{"custom_id": "c", "url": "/v1/completions", "method": "GET", "body": {}}', "POST"),
        ('{"custom_id": "c", "url": "/v1/completions", "body": []}', "body must be"),
        ('{"custom_id": "c", "url": "/v1/completions", "body": {}, "n": 2}', "inside body"),
        ('{"custom_id": [], "prompt": "a"}', "custom_id"),
        ('{"prompt": "\udcff"}', "UTF-8"),
        ('{"prompt": ' + "[" * 100_000, "nested"),
        ('"a"', "object"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_a_refusal_names_its_cause_and_keeps_the_custom_id(line, cause):
    parsed = parse_line(line)
    assert isinstance(parsed, Refusal) and cause in str(parsed.error)
    assert parsed.custom_id == ("c" if '"c"' in line else None)


def test_max_tokens_fills_in_only_what_a_line_leaves_out():
    lines = '{"prompt": "a"}', '{"prompt": "a", "max_tokens": 16}', '{"messages": [], "max_tokens": null}'
    assert [parse_line(line, 99).body.max_tokens for line in lines] == [99, 16, 99]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").write_text(TEXT, "utf-8")
    return Input(tmp_path / "in")


def finish(path, source, model=MODEL):
    with closing(Output(path, source)) as output:
        output.begin(model)
        for number, line in output.unanswered():
            output.write(
                number, line_digest(line), None, RequestError("Bad.") if line == "bad" else {"echo": line}
            )
    assert (output.done, output.failed) == (3, 1)
    return path.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, source, encoding, newline):
    (tmp_path / "other").write_text(TEXT + "\n\n", encoding, newline=newline)
    other = Input(tmp_path / "other")
    assert list(other.lines()) == [(1, '{"prompt": "é\u2028😀"}'), (4, '{"prompt": "b"}'), (5, "bad")]
    assert other.digest == source.digest


def test_a_huge_line_is_cut_without_being_held(tmp_path):
    (tmp_path / "in").write_bytes(b"12345\n" + b"x" * (8 << 20) + b"\nend")
    tracemalloc.start()
    lines = list(read_lines(tmp_path / "in", 4096))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert lines == ["12345", "x" * 4097, "end"] and peak < 1 << 20


def test_an_output_that_is_cut_at_any_byte_is_completed(tmp_path, source, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    whole = finish(tmp_path / "out", source)
    for size in range(len(whole) + 1):
        zeros = b"\0" * 500 if size > whole.index(b"\n") and size % 2 else b""
        (tmp_path / "out").write_bytes(whole[:size] + zeros)
        assert finish(tmp_path / "out", source) == whole


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: [b"notes without an end of line"], "not a batch's output"),
        (lambda lines: [b"\0" * 10], "not a batch's output"),
        (lambda lines: [b"\n", *lines], "not a batch's output"),
        (lambda lines: [lines[0], lines[2]], "Line 2 "),
        (lambda lines: [lines[0][:-9] + b"\n", lines[1]], "Line 1 "),
        (lambda lines: [*lines, lines[2]], "Line 4 "),
        (lambda lines: [*lines, b"a note"], "Line 4 "),
        (lambda lines: [lines[0].replace(b"_v1_", b"_v2_")], "version 2"),
        (lambda lines: [lines[0].replace(MODEL.encode(), b"f" * 16)], "another model"),
    ],
)
def test_a_file_that_is_not_this_runs_is_refused_and_untouched(tmp_path, source, change, cause):
    content = b"".join(change(finish(tmp_path / "out", source).splitlines(keepends=True)))
    (tmp_path / "out").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        finish(tmp_path / "out", source)
    assert (tmp_path / "out").read_bytes() == content


def test_an_empty_input_is_refused(tmp_path):
    (tmp_path / "in").write_text("\n")
    with pytest.raises(StartupError, match="no request"):
        Input(tmp_path / "in")


def test_a_dash_is_not_taken_for_a_files_name(tmp_path, source, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match="must be a regular file"):
        Output(Path("-"), source)


def test_a_changed_input_is_refused(tmp_path, source):
    finish(tmp_path / "out", source)
    source.path.write_text(TEXT.replace('"b"', '"c"'), "utf-8")
    with pytest.raises(StartupError, match="another input"):
        Output(tmp_path / "out", Input(source.path))
    with pytest.raises(StartupError, match="changed during the run"):
        source.check_unchanged()


def test_the_input_is_never_the_output_and_two_runs_never_share_one(tmp_path, source):
    (tmp_path / "link").hardlink_to(source.path)
    with pytest.raises(StartupError, match="is the input"):
        Output(tmp_path / "link", source)
    with closing(Output(tmp_path / "out", source)), pytest.raises(StartupError, match="Another run"):
        Output(tmp_path / "out", source)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_mark_in_a_joined_file_does_not_count_towards_a_lines_length(tmp_path, mark):
    (tmp_path / "in").write_text("".join(f"{mark}{'a' * length}\n" for length in (1, 0, 4, 5, 6, 20, 2)))
    assert list(read_lines(tmp_path / "in", 4)) == ["a" * length for length in (1, 0, 4, 5, 5, 5, 2)]


@pytest.mark.parametrize("written", [3, 4])
def test_only_a_corrected_line_runs_again(tmp_path, written):
    def run(lines, most=None):
        (tmp_path / "in").write_text("\n".join(lines))
        with closing(Output(tmp_path / "link", Input(tmp_path / "in"))) as output:
            output.begin(MODEL)
            asked = list(output.unanswered())[:most]
            for number, line in asked:
                output.write(number, line_digest(line), None, RequestError("Bad.") if "bad" in line else line)
        return [number for number, _ in asked], (tmp_path / "out").read_bytes().splitlines()

    (tmp_path / "link").symlink_to(tmp_path / "out")
    _, before = run(["bad 1", "b", "bad 3", "bad 4"], written)
    assert run(["a", "b", "c", "bad 4"], 1) == ([1], before)  # an interrupted correction changes nothing
    asked, after = run(["a", "b", "c", "bad 4"])
    assert asked == [1, 3, 4][: 6 - written] and after[1] == before[1]
    assert [json.loads(line)["response"]["body"] for line in after[:3]] == ["a", "b", "c"]
    assert run(["a", "b", "c", "bad 4"]) == ([], after) and run(["a", "b", "c", "d"])[0] == [4]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "link", "out"]
    with pytest.raises(StartupError, match="line 2 differs"):
        run(["a", "other", "c", "d"])
