"""Whatever a parser of ours is given, it answers, or raises an error of ours."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import strategies as st
from safetensors.numpy import save

from tests.api.robustness.fuzzing import damaged_json, damaged_safetensors, fuzz
from tests.frontend.chat.test_parsers import MARKERS, F, G, each_format, parse
from tests.models.tiny import load, logits_of
from tests.support import copy_model
from tokenloom._cli.batch.lines import Refusal, Request, parse_line
from tokenloom._frontend.control.tensor_staging import split_safetensors
from tokenloom._frontend.requests import limits
from tokenloom._models.lora import read_adapter
from tokenloom._protocol.errors import RequestError, StartupError

FACTORS = save(
    {
        "model.q_proj.lora_A.weight": np.ones((2, 4), np.float32),
        "model.q_proj.lora_B.weight": np.ones((3, 2), np.float16),
    }
)
ADAPTER = {"r": 2, "lora_alpha": 4, "use_rslora": True, "rank_pattern": {"k": 1}, "alpha_pattern": {"q.*": 1}}
BATCH_LINE = {
    "custom_id": "a",
    "method": "POST",
    "url": "/v1/chat/completions",
    "body": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "logit_bias": {"1": 2}},
}


@each_format
def test_tool_calls(form):
    calls = damaged_json(json.loads(F)).map(lambda data: data.decode(errors="replace"))
    fragments = calls | st.sampled_from([*MARKERS, F, G, "f", "[", "]", ",", "</think>"])

    @fuzz(60, st.lists(fragments, min_size=1, max_size=6), st.integers(1, 9))
    def check(fragments, step):
        text = "".join([form.opener, *fragments]) + " "
        whole = parse([text], form)
        assert parse([text[start : start + step] for start in range(0, len(text), step)], form) == whole
        json.dumps(whole, ensure_ascii=False).encode()  # an escaped surrogate must stay an escape

    check()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_checkpoints(tiny_model, tmp_path, name):
    clean = (tiny_model / name).read_bytes()
    folder = copy_model(tiny_model, tmp_path, {name: clean})

    @fuzz(150, damaged_json(json.loads(clean)) if name == "config.json" else damaged_safetensors(clean))
    def check(content):
        (folder / name).write_bytes(content)
        with contextlib.suppress(StartupError):
            assert logits_of(load(folder, threads=1), [1, 2]).shape == (2, 301)

    check()


@fuzz(
    200,
    st.tuples(damaged_json(ADAPTER), st.just(FACTORS))
    | st.tuples(st.just(json.dumps(ADAPTER).encode()), damaged_safetensors(FACTORS)),
)
def test_adapters(files):
    with contextlib.suppress(RequestError):
        deltas = read_adapter(files[0].decode(errors="replace"), files[1], {"model.q_proj": (3, 4)}, None)
        down, up = deltas["model.q_proj"]
        assert (up @ down).shape == (3, 4)


@fuzz(150, damaged_safetensors(FACTORS))
def test_uploaded_tensors(content):
    with contextlib.suppress(RequestError):
        assert sum(tensor.data.nbytes for tensor in split_safetensors(content)) < len(content)


@fuzz(200, damaged_json(BATCH_LINE) | damaged_json(BATCH_LINE["body"]))
def test_batch_lines(line):
    assert isinstance(parse_line(line.decode(errors="surrogateescape"), 5), Request | Refusal)


def items_in(value):
    children = [*value, *value.values()] if isinstance(value, dict) else value
    return isinstance(value, str) or (isinstance(value, dict | list) and 1 + sum(map(items_in, children)))


AWKWARD = st.text('\\"[{a', max_size=6)


@fuzz(
    100,
    st.recursive(AWKWARD | st.none(), lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner)),
    st.integers(1, 7),
)
def test_json_items_are_counted_wherever_the_pieces_end(value, piece_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_PIECE_BYTES", piece_bytes)
        assert limits.count_json(json.dumps(value).encode()).items == items_in(value)
        for spare in 0, -1:
            patch.setattr(limits, "MAX_JSON_ITEMS", items_in(value) + spare)
            assert limits.has_too_many_items(json.dumps(value).encode()) == (spare < 0)
