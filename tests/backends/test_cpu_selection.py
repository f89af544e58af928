"""Attention to the blocks of keys that an indexer selects."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.oracle import Parts, assert_matches, in_chunks, load, states
from tests.graph.parts import attention
from tokenloom._backends.cpu import _core
from tokenloom._backends.runner import Span
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Concatenate, Rope, Select, Similarity, Supplied, split

HEADS, DIM, COUNT = Heads(4, 2, 18), 70, 700
WIDTHS = [8 * HEADS.dim, 3 * DIM, DIM]
# The indexer's inputs are small whole numbers, so its scores are exact, and many of them are equal.
ROWS = np.hstack([Parts().floats(COUNT, WIDTHS[0]), Parts(1).floats(COUNT, 4 * DIM, scale=0.4).round()])
SPAN = Span([0] * COUNT, 0, list(range(30, 8, -1)), supplied=ROWS)


def graph_of(block, chosen, heads=HEADS):
    qkv, queries, keys = split(Supplied(sum(WIDTHS)), WIDTHS)
    return Graph(replace(attention(qkv, heads), selection=Select(queries, keys, Rope(()), block, chosen)))


@pytest.mark.parametrize(("block", "chosen"), [(1, 40), (4, 1), (4, 16), (32, 3)])
def test_it_matches_the_oracle_with_the_same_bits_in_any_chunks(block, chosen):
    graph = graph_of(block, chosen)
    whole = states(load(graph), SPAN)
    assert_matches(whole, graph, SPAN, "bf16")
    for size, threads in (1, 2), (7, 1), (61, 3):
        assert in_chunks(load(graph, threads=threads), SPAN, size).tobytes() == whole.tobytes()


def test_every_instruction_set_gives_the_same_bits(monkeypatch):
    found = set()
    for isa in _core.usable_isas():
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        found.add(states(load(graph_of(4, 16)), SPAN).tobytes())
    assert len(found) == 1


def test_within_its_budget_it_is_plain_attention():
    graph = graph_of(4, 100)
    found, plain = (states(load(each), SPAN) for each in (graph, Graph(replace(graph.final, selection=None))))
    assert found[:403].tobytes() == plain[:403].tobytes()
    assert (found[403:] != plain[403:]).any(1).all()


def test_sequences_with_a_common_prefix_keep_their_own_selections():
    first, second = load(graph_of(4, 16)), load(graph_of(4, 16), threads=2)
    other = np.concatenate([ROWS[:530], ROWS[:3]])
    alone = [states(first, SPAN._replace(tokens=[0] * 533, supplied=rows[:533])) for rows in (other, ROWS)]
    second.write_pages(SPAN.pages[:17], first.read_pages(SPAN.pages[:17]))
    second.copy_page(SPAN.pages[16], 0)
    spans = [
        Span([0] * 3, 530, pages, supplied=rows[530:533])
        for pages, rows in (([*SPAN.pages[:16], 0], other), (SPAN.pages, ROWS))
    ]
    assert states(second, *spans).tobytes() == np.concatenate([each[530:] for each in alone]).tobytes()


def test_what_a_selection_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="impossible shape"):
        load(graph_of(3, 16))
    with pytest.raises(ValueError, match="no window"):
        load(graph_of(4, 16, replace(HEADS, window=8)))
    layer = graph_of(4, 16).final
    with pytest.raises(ValueError, match="only the next layer"):
        load(Graph(Concatenate((layer, replace(layer, scale=1.0)))))


def test_a_similarity_matches_the_oracle():
    x, y = split(Supplied(2 * DIM), [DIM, DIM])
    rows = abs(Parts().floats(40, 2 * DIM))
    rows[:, :DIM] *= np.resize(np.float32([1, -1, 0, -1e-9]), (40, 1))
    graph, span = Graph(Similarity(x, y)), Span([0] * 40, 0, [], supplied=rows)
    assert_matches(states(load(graph), span), graph, span, "f32")
