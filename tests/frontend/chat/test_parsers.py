import itertools
import json
import random
import sys

import pytest

from tokenloom._frontend.chat import ReplyParser
from tokenloom._frontend.chat.formats import HERMES, LLAMA3, MISTRAL, MISTRAL_NAME_FIRST, ReasoningFormat
from tokenloom._frontend.chat.markup import Markers
from tokenloom._frontend.chat.reply_parser import MarkerRemover, ReasoningParser
from tokenloom._frontend.chat.tool_parser import ToolCallParser

FORMATS = {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL, "mistral-name-first": MISTRAL_NAME_FIRST}
each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
F = '{"name": "f", "arguments": {"a":{"b":1}}}'
G = '{"name": "g"}'
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
F_CALL, G_CALL = ("f", '{"a":{"b":1}}'), ("g", "{}")


def parse(pieces, form=HERMES, *, thinking=False, parallel=True):
    """Returns the reasoning, the content and the calls, checking the shape of the stream on the way."""
    parser = ReplyParser(
        MarkerRemover(Markers(["<|pad|>"])),
        ReasoningParser(ReasoningFormat(), already_open=thinking),
        ToolCallParser(form, {"f", "g"}, parallel=parallel),
    )
    replies = [parser.feed(piece, number == len(pieces)) for number, piece in enumerate(pieces, 1)]
    calls, ids = [], set()
    for piece in (piece for reply in replies for piece in reply.tool_calls):
        if piece.id is not None:
            assert piece.id not in ids
            ids.add(piece.id)
            calls.append((piece.name, ""))
        assert piece.index == len(calls) - 1 and (piece.name is None) == (piece.id is None)
        calls[-1] = (calls[-1][0], calls[-1][1] + piece.arguments)
    return "".join(r.reasoning for r in replies), "".join(r.content for r in replies), calls


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "", [F_CALL, G_CALL]),
        (HERMES, f"Let me see.\n<tool_call>{F}</tool_call>\nDone", "Let me see.\nDone", [F_CALL]),
        (HERMES, f"<tool_call>{F}\n<tool_call>{G}", "", [F_CALL, G_CALL]),
        (HERMES, f"<<tool_call>{F}</tool_", "<", [F_CALL]),
        (HERMES, '<tool_call>{"arguments": {"a":{"b":1}}, "name": "f"}</tool_call>', "", [F_CALL]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\":{\\"b\\":1}}"}</tool_call>', "", [F_CALL]),
        (HERMES, '<tool_call>{"name": "g", "arguments": null}</tool_call>', "", [G_CALL]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cut', "", [("f", '{"a": "cut')]),
        (LLAMA3, f"<|python_tag|>{F}; {G}", "", [F_CALL, G_CALL]),
        (
            LLAMA3,
            ' {"type": "function", "name": "f", "parameters": {"a":{"b":1}}}\n' + G,
            "",
            [F_CALL, G_CALL],
        ),
        (MISTRAL, f"Sure.[TOOL_CALLS] [{F}, {G}]", "Sure.", [F_CALL, G_CALL]),
        (
            MISTRAL_NAME_FIRST,
            '[TOOL_CALLS]f[ARGS]{"a":{"b":1}}[TOOL_CALLS]g[CALL_ID]x[ARGS]{}',
            "",
            [F_CALL, G_CALL],
        ),
    ],
)
def test_calls_are_found_wherever_the_text_is_cut(form, text, content, calls):
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], form) == ("", content, calls)


@each_format
@pytest.mark.parametrize(
    "text",
    [
        " a < b [c] {d} \n",
        '{"name": "Alice", "age": 3}',
        f"Like so: {F}",
        '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>',
        "<tool_call> is a tag, as are [TOOL_CALLS] and <|python_tag|>",
        "<tool_ca",
        "<thin",
    ],
)
def test_text_that_is_no_call_is_content_unchanged(form, text):
    assert parse(list(text), form) == ("", text, [])


def test_arguments_stream_before_the_call_ends():
    parser = ToolCallParser(HERMES, {"f"}, parallel=True)
    _, (first,) = parser.feed('<tool_call>{"name": "f", "arguments": {"a', False)
    _, (second,) = parser.feed('": 1', False)
    assert (first.name, first.arguments, second.arguments) == ("f", '{"a', '": 1')


def test_only_the_first_call_is_kept_when_calls_are_not_parallel():
    assert parse([HERMES.write([F_CALL, G_CALL])], parallel=False) == ("", "", [F_CALL])


@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "content"),
    [
        ("\n<think>\nOne.\n\nTwo.\n</think>\n\nAnswer ", False, "One.\n\nTwo.", "Answer "),
        ("One.</think>Answer</think>", True, "One.", "Answer</think>"),
        ("<think>One.</think>Answer", True, "One.", "Answer"),
        ("<think>Cut </thi", False, "Cut </thi", ""),
        ("No <think>thought</think>", False, "", "No <think>thought</think>"),
        (f"<think><tool_call>{F}</think>", False, f"<tool_call>{F}", ""),
        ("<|pad|><think>a<|pad|></think>b<|pa", False, "a", "b<|pa"),
    ],
)
def test_reasoning_is_split_off_wherever_the_text_is_cut(text, thinking, reasoning, content):
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], thinking=thinking) == (reasoning, content, [])


def cut_at_random(text, generator):
    cuts = sorted(generator.choices(range(len(text) + 1), k=generator.randint(1, 12)))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


@each_format
def test_any_chunking_of_any_text_gives_the_same_reply(form):
    generator = random.Random(1)
    fragments = [
        *MARKERS,
        *[form.opener] * 3,
        F,
        G,
        F[:-4],
        "f",
        "<think>",
        "</think>",
        "<|pad|>",
        "<|",
        *'{}[]<",;:\\ \nxż',
    ]
    for _ in range(1500):
        text = "".join(generator.choices(fragments, k=generator.randint(0, 12)))
        thinking = generator.random() < 0.2
        whole = parse([text], form, thinking=thinking)
        assert parse(cut_at_random(text, generator), form, thinking=thinking) == whole, text
        assert parse([*text, ""], form, thinking=thinking) == whole, text


@each_format
def test_written_calls_are_read_back(form):
    generator = random.Random(2)
    for _ in range(200):
        awkward = ["".join(generator.choices([*MARKERS, *'{}[]"\\,\nż'], k=5)) for _ in range(3)]
        calls = [("f", json.dumps({text: [text, {}]})) for text in awkward[: generator.randint(1, 3)]]
        assert parse(cut_at_random(form.write(calls), generator), form) == ("", "", calls)


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("", " "),
        ("<think>", " a </ "),
        ("", "<tool_call>{"),
        ("", "<tool_call> "),
        ('<tool_call>{"name": "f", "arguments": {"a": "', "xy"),
        ('<tool_call>{"arguments": ', "["),
    ],
)
def test_the_work_grows_linearly(start, unit):
    def work(repeats):
        """Counts the lines run, and the characters of the strings that each function ends with."""
        total = 0

        def trace(frame, event, argument):
            nonlocal total
            if "tokenloom" in frame.f_globals["__name__"]:
                strings = frame.f_locals.values() if event == "return" else ()
                total += 1 + sum(len(value) for value in strings if isinstance(value, str))
                return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            parse([start, *[unit] * repeats])
        finally:
            sys.settrace(previous)
        return total

    assert work(400) < 4.5 * work(100)
