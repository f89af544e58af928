"""What a span says of an image: rope positions, rows that see each other, and features for later layers."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.backends.oracle import Parts, assert_matches, load, states
from tests.graph.parts import attention
from tokenloom._backends.runner import Span
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Add, Clamp, Columns, Embed, Linear, Lookup, Rope, Rotate, Supplied

WIDTH, DIM = 48, 16
ROPE = Rope(tuple(0.6**index for index in range(6)), axes=(0, 1, 2, 0, 1, 0))
TOKENS = np.random.default_rng(0).integers(0, 50, 340).tolist()
PAGES = list(range(11))


def decoder(reads_images=True):
    """Of its layers, one is mutual, one is mutual through a window, and one is plainly causal."""
    parts, features = Parts(), Supplied(2 * WIDTH, optional=True)
    rope = ROPE if reads_images else replace(ROPE, axes=())
    x = Add(Embed(parts.weight(50, WIDTH)), Lookup(parts.weight(50, WIDTH), "token"))
    for index, (window, mutual) in enumerate([(None, True), (9, True), (None, False)]):
        qkv = Linear("qkv", x, [parts.projection(8 * DIM, WIDTH)])
        attended = attention(qkv, Heads(4, 2, DIM, rope, window=window))
        attended = replace(attended, mutual=mutual and reads_images)
        x = Add(x, Linear("out", attended, [parts.projection(WIDTH, 4 * DIM)]))
        if index < 2 and reads_images:
            x = Add(x, Columns(features, index * WIDTH, WIDTH))
    return Graph(x)


def image_span(start, rows, end):
    positions = np.random.default_rng(1).integers(start, start + 5, (rows, 3), np.int32)
    embeds, features = Parts(2).floats(rows, WIDTH), Parts(3).floats(rows, 2 * WIDTH)
    image = {"rope_positions": positions, "rope_shift": 5 - rows, "mutual_rows": rows}
    return Span(TOKENS[start:end], start, PAGES, embeds, features, **image)


@pytest.mark.parametrize(("start", "rows"), [(0, 20), (230, 70), (254, 4)])
def test_an_image_matches_the_oracle_and_has_the_same_bits_in_any_step(start, rows):
    graph, image, end = decoder(), image_span(start, rows, len(TOKENS)), start + rows
    runner, before = load(graph, threads=2), [Span(TOKENS[:start], 0, PAGES)] * bool(start)
    found = np.concatenate([states(runner, span) for span in (*before, image)])

    # The oracle takes one span, so the text before the image is given what it would have had.
    embed = next(op for op in graph.ops if isinstance(op, Embed))
    whole = image._replace(
        tokens=TOKENS,
        embeds=np.concatenate([embed.table.values[TOKENS[:start]], image.embeds]),
        supplied=np.pad(image.supplied, ((start, 0), (0, 0))),
        rope_positions=np.concatenate([np.arange(start).repeat(3).reshape(-1, 3), image.rope_positions]),
    )
    assert_matches(found, graph, whole, "f32", mutual=range(start, end))

    other = image_span(0, 11, 15)._replace(pages=[20])
    crowded = states(runner, other, image._replace(tokens=TOKENS[start:end]))[15:]
    assert crowded.tobytes() == found[start:end].tobytes()
    for at in range(end, end + 3):
        step = Span(TOKENS[at : at + 1], at, PAGES, rope_shift=image.rope_shift)
        assert states(runner, step).tobytes() == found[at].tobytes()


def test_text_has_the_bits_of_a_model_that_reads_no_images():
    found, wanted = (states(load(decoder(each)), Span(TOKENS, 0, PAGES)) for each in (True, False))
    assert found.tobytes() == wanted.tobytes()


def test_a_tower_turns_its_rows_by_their_own_positions_and_clamps_them():
    parts, x = Parts(), Clamp(Rotate(Supplied(WIDTH), DIM, ROPE), -0.5, math.inf)
    qkv = Clamp(Linear("qkv", x, [parts.projection(6 * DIM, WIDTH)]), -1.5, 1)
    graph = Graph(attention(qkv, Heads(2, 2, DIM, ROPE, causal=False)))
    positions = np.random.default_rng(1).integers(0, 30, (60, 3), np.int32)
    span = Span([0] * 60, 0, [], supplied=parts.floats(60, WIDTH), rope_positions=positions)
    assert_matches(states(load(graph), span), graph, span, "f32")


@pytest.mark.parametrize(
    "change",
    [
        {"mutual_rows": 9},
        {"mutual_rows": -1},
        {"rope_positions": np.zeros((9, 3), np.int32)},
        {"supplied": np.zeros((9, 2 * WIDTH), np.float32)},
        {"supplied": np.zeros((1, 5), np.float32)},
    ],
)
def test_what_does_not_fit_its_span_is_refused(change):
    with pytest.raises(ValueError, match="do not fit their span"):
        states(load(decoder()), image_span(0, 4, 8)._replace(**change))


@pytest.mark.parametrize("axes", [(0, 1), (0, 1, 2, 3, 0, 0)])
def test_a_rope_needs_one_of_three_axes_for_each_frequency(axes):
    with pytest.raises(ValueError, match="does not fit its heads"):
        load(Graph(Rotate(Supplied(WIDTH), DIM, replace(ROPE, axes=axes))))
