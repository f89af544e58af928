import numpy as np
import pytest

from tests.backends.oracle import Parts, assert_matches, error, expected, in_chunks, load, states
from tests.graph.parts import attention
from tokenloom._backends.cpu import _core
from tokenloom._backends.runner import LowRank, Span
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Add,
    Embed,
    Linear,
    Normalize,
    gated,
)

SHAPES = {"q": (72, 70), "k": (36, 70), "v": (36, 70), "o": (70, 72)}
SHAPES |= {"gate": (41, 70), "up": (41, 70), "down": (70, 41)}
RANKS = {
    1: dict.fromkeys(SHAPES, 16),
    2: {"q": 3, "v": 256},
    3: {"k": 9, "up": 1},
    4: {"gate": 20, "down": 8},
    5: dict.fromkeys(SHAPES, 16),
}


def describe():
    parts = Parts(dtype="bf16")
    named = {name: parts.projection(*shape, name) for name, shape in SHAPES.items()}
    x = Embed(parts.weight(50, 70))
    qkv = Linear("qkv", Normalize(x, parts.norm(70, layer=True)), [named[name] for name in "qkv"])
    x = Add(x, Linear("out", attention(qkv, Heads(4, 2, 18)), [named["o"]]))
    inner = gated("gate/up", Normalize(x, parts.norm(70)), named["gate"], named["up"], "silu")
    return Graph(Add(x, Linear("down", inner, [named["down"]])))


def adapter(number):
    parts = Parts(number)
    return {
        name: LowRank(
            parts.floats(rank, SHAPES[name][1], scale=0.08),
            parts.floats(SHAPES[name][0], rank, scale=rank**-0.5),
        )
        for name, rank in RANKS[number].items()
    }


def adapted(quantization=None, threads=1):
    runner = load(describe(), quantization, threads)
    for number in RANKS:
        runner.add_adapter(number, adapter(number))
    return runner


def sequence(number, length=40, page=0):
    return Span([7 * index % 50 for index in range(length)], 0, [page, page + 1], adapter=number)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("number", RANKS)
def test_an_adapter_matches_the_oracle(number, quantization):
    span = sequence(number)
    wanted = expected(describe(), span, adapter(number))
    assert error(expected(describe(), span), wanted) > 0.3
    assert_matches(
        states(adapted(quantization), span), describe(), span, quantization or "bf16", adapter(number)
    )


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_mixed_adapters_get_the_bits_they_get_alone(quantization):
    spans = [sequence(number, 5 + 8 * index, 2 * index) for index, number in enumerate([3, 0, 1, 2, 1, 4, 0])]
    base, single = load(describe(), quantization), adapted(quantization)
    alone = np.concatenate([in_chunks(single if span.adapter else base, span, 1) for span in spans])
    runner = adapted(quantization, threads=3)
    assert states(runner, *spans).tobytes() == alone.tobytes()
    last_rows = (np.cumsum([len(span.tokens) for span in spans]) - 1).tolist()
    runner.forward(spans, last_rows)
    assert runner.hidden_states(0, len(spans)).tobytes() == alone[last_rows].tobytes()


@pytest.mark.parametrize("isa", _core.usable_isas())
def test_rows_that_are_multiplied_together_get_the_bits_of_single_rows(isa, monkeypatch):
    """Four rows of an adapter go down together, wherever they lie; neighbours of equal rank go up so."""
    monkeypatch.setenv("TOKENLOOM_ISA", isa)
    numbers = [1, 5, 5, 1, 1, 5, 1, 5, 0, 2, 2, 2, 2, 3, 1, 4, 0, 5, 1, 1, 1, 1, 4]
    spans = [Span([row], 0, [row], adapter=number) for row, number in enumerate(numbers)]
    runner = adapted()
    alone = np.concatenate([states(runner, span) for span in spans])
    assert states(runner, *spans).tobytes() == alone.tobytes()


def test_a_removed_adapter_is_refused_and_the_others_stay():
    runner = adapted()
    before = states(runner, sequence(1))
    runner.remove_adapter(2)
    for call in (lambda: runner.remove_adapter(2), lambda: states(runner, sequence(2))):
        with pytest.raises(ValueError, match="no such adapter"):
            call()
    assert states(runner, sequence(1)).tobytes() == before.tobytes()


def test_the_named_projections_are_the_targets():
    assert load(describe()).adapter_targets() == SHAPES


@pytest.mark.parametrize(
    ("number", "name", "down", "up", "cause"),
    [
        (0, "q", (4, 70), (72, 4), "number"),
        (1, "q", (4, 70), (72, 4), "number"),
        (9, "router", (4, 70), (72, 4), "'router' is not"),
        (9, "q", (4, 71), (72, 4), "do not fit"),
        (9, "k", (4, 70), (72, 4), "do not fit"),
        (9, "q", (4, 70), (72, 5), "do not fit"),
        (9, "q", (0, 70), (72, 0), "do not fit"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(number, name, down, up, cause):
    with pytest.raises(ValueError, match=cause):
        adapted().add_adapter(number, {name: LowRank(np.ones(down, np.float32), np.ones(up, np.float32))})
