"""Calls into the native core with one argument gone wrong. Run it under valgrind to see stray reads too."""

import random
from collections import Counter

import numpy as np
import pytest

from tests.api.robustness.fuzzing import EFFORT, SEED
from tokenloom._backends.runner import LowRank, Span
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig

PAGES, VOCABULARY, WIDTH = 4, 301, 128
PROJECTION = "model.layers.0.self_attn.q_proj"
NUMBERS = [
    -(2**63),
    -(2**31),
    -33,
    -1,
    0,
    1,
    3,
    4,
    31,
    32,
    33,
    127,
    128,
    257,
    300,
    301,
    2**31 - 1,
    2**32,
    2**64,
]
FLOATS = [float("nan"), float("inf"), -float("inf"), -1.0, 0.0, 1e-300, 1e300]


def ones(*shape):
    return np.ones(shape, np.float32)


def spoiled(value, rng):
    if isinstance(value, list | tuple):
        items, place = list(value), rng.randrange(len(value))
        items[place : place + 1] = rng.choices([[spoiled(value[place], rng)], [], items], [8, 1, 1])[0]
        return type(value)(items)
    if isinstance(value, np.ndarray):
        others = [value[:0], value[1:], value[:, :0], value[:, 1:], value[:, 1:].copy(), value[::-1]]
        others += [value[:, ::-1], value.T.copy(), value[0], np.tile(value, 2), np.tile(value, (50, 1))]
        return rng.choice([*others, np.full_like(value, 255 if value.dtype == np.uint8 else np.nan)])
    return rng.choice(FLOATS if isinstance(value, float) else NUMBERS)


def valid_calls(runner, logits):
    program = runner._program  # the runner's own `add_adapter` would catch a bad shape first
    spans = [([5] * 35, 0, [0, 1], ones(2, WIDTH), None, 1, 0), ([7], 33, [2, 3], None, None, 0)]
    draws = [(0, 0.8, 5, 0.9, 0.1, 1, 0, 3), (1, 1.0, -1, 0.5, 0.0, 1, 0, 3)]

    def add_and_use_adapter(number, parts):
        program.add_adapter(number, parts)
        runner.forward([Span([1, 2], 0, [0], adapter=number)], [1])
        if number != 1:
            runner.remove_adapter(number)

    return {
        "forward": (runner.forward, [spans, [0, 34, 35]]),
        "logits": (runner.logits, [0, 1]),
        "hidden_states": (runner.hidden_states, [0, 1]),
        "raw_states": (runner.raw_states, [0, 1]),
        "copy_page": (runner.copy_page, [0, 1]),
        "read_pages": (runner.read_pages, [[0, 3]]),
        "write_pages": (runner.write_pages, [[1, 2], runner.read_pages([0, 3])]),
        "sample": (runner.sample, [logits, draws]),
        "log_normalizers": (runner.log_normalizers, [logits, [0, 1]]),
        "add_adapter": (add_and_use_adapter, [2, [(0, 0, ones(2, WIDTH), ones(WIDTH, 2))]]),
    }


def hammer(folder, quantization, calls):
    config = EngineConfig(
        model_path=str(folder), max_total_tokens=32 * PAGES, threads=2, quantization=quantization
    )
    runner, rng, refused = load_model(config, lambda *_: None).runner, random.Random(SEED), Counter()
    runner.add_adapter(1, {PROJECTION: LowRank(ones(2, WIDTH), ones(WIDTH, 2))})

    def known_logits():
        runner.forward([Span([1, 2, 3], 0, [0])], [1, 2])
        return runner.logits(0, 2).copy()

    before = known_logits()
    choices = valid_calls(runner, before)
    for call, arguments in choices.values():
        call(*arguments)
    for name in rng.choices([*choices, "forward", "forward", "sample"], k=calls):
        call, arguments = choices[name]
        try:
            result = call(*spoiled(arguments, rng))
        except (IndexError, ValueError, TypeError, RuntimeError, MemoryError):
            refused[name] += 1
            continue
        if name == "sample":
            assert all(-1 <= token < 2 * VOCABULARY for token in result)  # a spoiled row may be twice as wide
        if isinstance(result, np.ndarray):
            result.tobytes()  # reads all that the array claims to hold
        if rng.random() < 0.02:
            runner.release_kv()
    assert refused.keys() == choices.keys()
    np.testing.assert_array_equal(known_logits(), before)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_bad_call_raises_and_leaves_the_model_as_it_was(tiny_model, quantization):
    hammer(tiny_model, quantization, 3000 * EFFORT)
