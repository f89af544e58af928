import random

import pytest

from tests.api.helpers import post, refusal, strict_json
from tokenloom._api.infill import _Lines

GAP = "<|fim_prefix|>def f(<|fim_suffix|>):\n<|fim_middle|>"


def prompt_in(api, receipt):
    return post(api, "/detokenize", tokens=receipt["prompt_ids"], skip_special_tokens=False)["text"]


def test_every_route_writes_the_gap_in_the_models_tokens(api):
    options = {"seed": 3, "max_tokens": 4, "return_receipt": True}
    (choice,) = post(api, "/v1/completions", prompt="def f(", suffix="):\n", **options)["choices"]
    assert prompt_in(api, choice["receipt"]) == GAP
    infill = post(api, "/infill", input_prefix="def ", prompt="f(", input_suffix="):\n", **options)
    ollama = post(api, "/api/generate", prompt="def f(", suffix="):\n", options=options, stream=False)
    assert infill["receipt"] == ollama["receipt"] == choice["receipt"]
    assert infill["content"] == ollama["response"] == choice["text"]


def test_other_files_come_first_and_a_separator_ends_the_reply(api):
    (separator,) = post(api, "/tokenize", prompt="<|file_sep|>")["tokens"]
    body = {
        "input_prefix": "def f(",
        "input_suffix": "):\n",
        "input_extra": [{"filename": "a.py", "text": "x\n"}],
    }
    reply = post(api, "/infill", **body, return_receipt=True, custom_params={"tokens": [100, separator, 100]})
    assert prompt_in(api, reply["receipt"]) == f"<|file_sep|>a.py\nx\n<|file_sep|>current\n{GAP}"
    assert (reply["tokens_predicted"], reply["stop_type"]) == (2, "eos")


def test_the_request_of_an_editors_plug_in(api, saying):
    body = {
        "input_prefix": "def f():\n",
        "input_suffix": "",
        "prompt": "    ",
        "input_extra": [{"text": "", "time": 1}],
    }
    body |= {
        "id_slot": 0,
        "n_predict": 128,
        "stop": [],
        "n_indent": 4,
        "samplers": ["top_k", "top_p", "infill"],
    }
    body |= {
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 1e6,
        **saying("a\n    b\n  c\nd"),
    }
    reply = post(api, "/infill", **body, response_fields=["content", "timings/prompt_n", "absent"])
    assert (reply["content"], reply.keys()) == ("a\n    b\n", {"content", "timings/prompt_n"})

    *blocks, _ = api.post("/infill", json=body | {"stream": True}).text.split("\n\n")
    events = [strict_json(block.removeprefix("data: ")) for block in blocks]
    assert "".join(event["content"] for event in events) == reply["content"]
    assert events[-1]["relaxed_keywords"] == ["infill"]
    assert [event["stop"] for event in events[-2:]] == [False, True]
    assert post(api, "/infill", **body | {"t_max_predict_ms": 1e-6})["content"] == "a\n"


@pytest.mark.parametrize("seed", range(3))
def test_the_cut_by_indentation_does_not_depend_on_the_pieces(seed):
    draw = random.Random(seed)
    for _ in range(300):
        pieces = ["".join(draw.choices(" \t\nx", [5, 1, 2, 2], k=draw.randrange(4))) for _ in range(8)]
        indent, (expected, *later) = draw.randrange(3), "".join(pieces).splitlines(keepends=True) or [""]
        for line in later:
            if line.strip(" \t") and len(line) - len(line.lstrip(" \t")) < indent:
                break
            expected += line
        lines, kept = _Lines(indent, 0), ""
        for index, piece in enumerate(pieces):
            kept += "" if lines.has_ended else lines.feed(piece, index == 7)
        assert kept == expected


def test_a_model_without_the_tokens_is_refused(http):
    assert "fills in the middle" in refusal(http.post("/infill", json={"input_prefix": "a"}))
