from dataclasses import replace

import numpy as np
import pytest

from tests.backends.oracle import Parts, assert_matches, in_chunks, load, states
from tests.graph.parts import attention
from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.backend import CpuBackend
from tokenloom._backends.cpu.tuning import open_device
from tokenloom._backends.runner import Span
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Attend,
    Concatenate,
    Linear,
    Rope,
    Rotate,
    ScaleByPosition,
    StoreKv,
    Supplied,
    split,
)

PLAIN = Heads(4, 2, 18)
ROPE = Rope(tuple(0.5 ** np.arange(9)))
CASES = {
    "no rope": PLAIN,
    "partial scaled rope": replace(PLAIN, rope=Rope((1.0, 0.3, 0.01), 1.2)),
    "score scale": replace(PLAIN, rope=ROPE, scale=0.1),
    "norms": replace(PLAIN, rope=ROPE, query_norm=Parts(2).norm(18), key_norm=Parts(3).norm(18)),
    "many heads of odd size": Heads(50, 1, 5, window=40),
    "bias by distance": replace(PLAIN, distance_bias=Parts(4).floats(4, 41)),
    "sinks": replace(PLAIN, window=300, sinks=np.float32([-3, 0, 2, 5])),
    "heads of 512": Heads(2, 1, 512, Rope((1.0, 0.1, *[0.0] * 254))),
    **{f"window {size}": replace(PLAIN, window=size) for size in (1, 2, 32, 100, 256, 257, 300)},
}
ENCODER = replace(PLAIN, causal=False)


def attending(*layers):
    qkv = Supplied(max((heads.queries + 2 * heads.keys) * heads.dim for heads in layers))
    return Graph(Concatenate(tuple(attention(qkv, heads) for heads in layers)))


def sequence(heads, length, seed=0):
    rows = Parts(seed).floats(length, (heads.queries + 2 * heads.keys) * heads.dim)
    return Span([0] * length, 0, list(range(30, 0, -1)) if heads.causal else [], supplied=rows)


@pytest.mark.parametrize("kv_format", _core.KvFormat, ids=lambda format: format.name)
@pytest.mark.parametrize("heads", CASES.values(), ids=CASES)
def test_causal_attention_matches_the_oracle_in_chunks_of_any_size(heads, kv_format):
    graph, span = attending(heads), sequence(heads, 300 if heads.queries * heads.dim > 72 else 800)
    found = states(load(graph, kv_format=kv_format), span)
    assert_matches(found, graph, span, "f32", kv_format=kv_format.name)
    for size, threads in [(1, 1), (7, 2), (61, 3)]:
        runner = load(graph, threads=threads, kv_format=kv_format)
        assert in_chunks(runner, span, size).tobytes() == found.tobytes()


@pytest.mark.parametrize("dim", [32, 64, 96, 128])
def test_int8_pages_are_small_and_what_an_earlier_owner_left_in_them_changes_nothing(dim):
    heads = Heads(2, 1, dim)
    graph, span = attending(heads), sequence(heads, 70)
    clean, dirty = (load(graph, kv_format=_core.KvFormat.int8) for _ in range(2))
    size = clean.read_pages([0]).size
    assert load(graph).read_pages([0]).size >= 1.8 * size
    rubbish = np.random.default_rng(0).integers(256, size=(3, size), dtype=np.uint8)
    rubbish[0] = 0xFF  # every step is NaN
    dirty.write_pages(span.pages[:3], rubbish)
    assert np.array_equal(dirty.read_pages(span.pages[:3]), rubbish)
    assert in_chunks(dirty, span, 5).tobytes() == states(clean, span).tobytes()


def test_each_layer_has_its_own_window_and_rope():
    graph = attending(CASES["window 100"], CASES["norms"], CASES["partial scaled rope"], CASES["window 2"])
    span = sequence(PLAIN, 600)
    found = states(load(graph), span)
    assert_matches(found, graph, span, "f32")
    assert in_chunks(load(graph), span, 3).tobytes() == found.tobytes()


def test_layers_may_differ_in_their_heads():
    graph = attending(CASES["norms"], Heads(2, 1, 36, ROPE, window=50), Heads(6, 6, 8), Heads(1, 1, 48))
    span, runner = sequence(PLAIN, 300), load(graph)
    found = states(runner, span)
    assert_matches(found, graph, span, "f32")
    assert in_chunks(load(graph, threads=3), span, 7).tobytes() == found.tobytes()

    other, rows = load(graph), runner.read_pages(span.pages[:9])
    assert rows.shape[1] == CpuBackend(open_device(1), graph, None).page_bytes()
    other.write_pages(list(range(9)), rows)
    other.copy_page(8, 40)
    tail = Span([0] * 20, 280, [*range(8), 40, 9], supplied=span.supplied[280:])
    assert states(other, tail).tobytes() == found[280:].tobytes()


def test_a_layer_may_read_the_kv_of_another():
    alone = attending(CASES["norms"])
    (first,) = alone.final.parts
    queries = Rotate(Linear("q", first, [Parts().projection(36, 72)]), 18, ROPE)
    graph, span = Graph(Concatenate((first, Attend(queries, first.kv, window=70)))), sequence(PLAIN, 300)
    found = states(load(graph), span)
    assert_matches(found, graph, span, "f32")
    assert in_chunks(load(graph, threads=2), span, 7).tobytes() == found.tobytes()
    assert load(graph).read_pages([0]).size == load(alone).read_pages([0]).size


def test_sequences_with_different_windows_on_a_shared_prefix_get_the_bits_they_get_alone():
    runner, span = load(attending(CASES["window 300"])), sequence(PLAIN, 800)
    whole, starts = states(runner, span), [512, 544, 608, 736, 768]
    tails = [
        Span([0, 0], start, [*span.pages[: start // 32], 40 + index], supplied=span.supplied[start:][:2])
        for index, start in enumerate(starts)
    ]
    assert states(runner, *tails).tobytes() == whole[np.add.outer(starts, [0, 1])].tobytes()


def test_keys_out_of_the_window_may_hold_anything():
    runner, span = load(attending(CASES["window 100"])), sequence(PLAIN, 500)
    clean = states(runner, span)
    span.supplied[:301] = np.nan
    assert states(runner, span)[400:].tobytes() == clean[400:].tobytes()


def test_an_encoder_sees_its_whole_span_and_nothing_else():
    graph = attending(
        ENCODER,
        replace(ENCODER, rope=ROPE),
        Heads(2, 1, 34, causal=False, distance_bias=Parts(4).floats(2, 601)),
    )
    spans = [sequence(ENCODER, length, seed=length) for length in (1, 33, 600, 10, 256)]
    runner = load(graph, pages=0)
    alone = [states(runner, span) for span in spans]
    for found, span in zip(alone, spans, strict=True):
        assert_matches(found, graph, span, "f32")
    runner = load(graph, threads=3, pages=0)
    states(runner, sequence(ENCODER, 1000)._replace(supplied=np.full((1000, 144), np.nan, np.float32)))
    assert states(runner, *spans).tobytes() == np.concatenate(alone).tobytes()
    runner.forward(spans, [0, 40, 899])
    assert runner.hidden_states(0, 3).tobytes() == np.concatenate(alone)[[0, 40, 899]].tobytes()


@pytest.mark.parametrize("window", [1, 8, 65, 300])
def test_an_encoders_window_reaches_both_ways(window):
    graph = attending(replace(ENCODER, window=window))
    spans = [sequence(ENCODER, length, seed=length) for length in (40, 700)]
    alone = [states(load(graph), span) for span in spans]
    for found, span in zip(alone, spans, strict=True):
        assert_matches(found, graph, span, "f32")
    assert states(load(graph, threads=3), *spans).tobytes() == np.concatenate(alone).tobytes()


@pytest.mark.parametrize("scales_first", [False, True])
def test_queries_may_be_scaled_on_either_side_of_their_rope(scales_first):
    queries, keys, values = split(Supplied(144), [72, 36, 36])
    if scales_first:
        queries = Rotate(ScaleByPosition(queries, 16, 0.3), 18, ROPE)
    else:
        queries = ScaleByPosition(Rotate(queries, 18, ROPE), 16, 0.3)
    graph, span = Graph(Attend(queries, StoreKv(Rotate(keys, 18, ROPE), values, 18))), sequence(PLAIN, 100)
    found = states(load(graph), span)
    assert_matches(found, graph, span, "f32")
    assert in_chunks(load(graph, threads=2), span, 7).tobytes() == found.tobytes()


def test_an_encoder_keeps_no_pages_and_cannot_go_on():
    assert CpuBackend(open_device(1), attending(ENCODER), None).page_bytes() == 0
    with pytest.raises(IndexError, match="start at 0"):
        load(attending(ENCODER)).forward([sequence(ENCODER, 3)._replace(start=1)], [0])


@pytest.mark.parametrize(
    "heads",
    [
        replace(PLAIN, rope=Rope((1.0,) * 10)),
        replace(PLAIN, window=0),
        replace(PLAIN, sinks=Parts().floats(3)),
        replace(PLAIN, key_norm=Parts().norm(17)),
        replace(PLAIN, distance_bias=Parts().floats(4, 6)),
    ],
)
def test_impossible_heads_are_refused(heads):
    with pytest.raises(ValueError, match=r"fit|window|broadcast"):
        load(attending(heads))
