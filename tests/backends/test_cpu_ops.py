"""Norms, activations, lookups and mixtures, each against the oracle."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.backends.oracle import (
    ACTIVATIONS,
    ArrayWeight,
    Parts,
    assert_matches,
    error,
    expected,
    in_chunks,
    load,
    normalized,
    routed,
    states,
)
from tests.backends.rounding import FLOAT32, Rounding, assert_explained
from tests.graph.parts import mixture_of
from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.packing import Packer
from tokenloom._backends.cpu.tuning import open_device
from tokenloom._backends.cpu.weight_cache import WeightCache
from tokenloom._backends.runner import Span
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Add,
    ClampedGate,
    Embed,
    Expert,
    Experts,
    Linear,
    Lookup,
    Normalize,
    Projection,
    Route,
    Supplied,
    gated,
)

PRECISIONS = [("f32", None), ("bf16", None), ("f32", "int8"), ("bf16", "int4")]


def supplying(rows):
    return Span([0] * len(rows), 0, [], supplied=rows)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_an_activation_is_exact_to_a_millionth(activation):
    identity = Projection(ArrayWeight(np.ones((1, 1), np.float32)))
    graph = Graph(Activate(Linear("f", Supplied(1), [identity]), activation))
    inputs = np.float32([*np.linspace(-12, 12, 4801), -1e30, -200, 200, 1e30, np.nan])[:, None]
    found, wanted = states(load(graph), supplying(inputs)), ACTIVATIONS[activation](inputs.astype(float))
    np.testing.assert_allclose(found, wanted, rtol=5e-7, atol=5e-7)


@pytest.mark.parametrize(("dtype", "quantization"), PRECISIONS)
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_layer_norm_and_an_activation_around_a_product(dtype, quantization, activation, is_gated):
    parts = Parts(dtype=dtype)
    x = Normalize(Supplied(70), parts.norm(70, layer=True))
    pair = [parts.projection(41, 70), parts.projection(41, 70)]
    graph = Graph(
        gated("up", x, *pair, activation) if is_gated else Activate(Linear("up", x, pair), activation)
    )
    span = supplying(Parts(1).floats(30, 70) + 3)
    found = states(load(graph, quantization), span)
    assert_matches(found, graph, span, quantization or dtype)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantized_product_is_that_of_the_weights_as_they_were_rounded(quantization):
    """The weights' rounding would hide a small fault in the product, so each is checked by itself."""
    weight, inputs, rounding = Parts().weight(90, 192), Parts(1).floats(60, 192), Rounding(quantization)
    look_up, multiply = Graph(Embed(weight)), Graph(Linear("f", Supplied(192), [Projection(weight)]))
    held = states(load(look_up, quantization), Span(list(range(90)), 0, [])).astype(float)
    assert_explained(held, weight.values, rounding.weights(weight.values))
    found = states(load(multiply, quantization), supplying(inputs))
    assert_explained(found, inputs @ held.T, rounding.inputs(inputs) @ held.T)


def embedder(dtype="f32", segments=2):
    parts = Parts(dtype=dtype)
    x = Add(Embed(parts.weight(50, 70), 1.5), Lookup(parts.weight(40, 70), "position"))
    x = Add(x, Lookup(parts.weight(segments, 70), "segment"))
    x = Add(x, Normalize(Normalize(x, parts.norm(70, layer=True)), parts.norm(70)))
    return Graph(x, parts.norm(70, layer=True))


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("second_segment", [None, 0, 17])
def test_lookups_and_norms(dtype, second_segment):
    span = Span(list(range(10, 50)), 0, [], Parts(1).floats(3, 70), second_segment=second_segment)
    # A value is rounded about 20 times, in sums and three norms. The worst row may err twice as much.
    bound = 2 * 20**0.5 * FLOAT32
    assert error(states(load(embedder(dtype)), span), expected(embedder(dtype), span)) < bound


def test_a_lookup_counts_positions_from_the_start_of_the_sequence():
    runner, span = load(embedder()), Span(list(range(40)), 0, [], second_segment=17)
    whole = states(runner, span)
    assert in_chunks(runner, span, 7).tobytes() == whole.tobytes()
    runner.forward([span], [5, 30])
    assert runner.hidden_states(0, 2).tobytes() == whole[[5, 30]].tobytes()


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        (Span([50], 0, []), "token"),
        (Span([1] * 41, 0, []), "position"),
        (Span([1], 40, []), "position"),
        (Span([1, 1], 2**31 - 1, []), "position"),
        (Span([1, 1], 0, [], second_segment=1), "segment"),
        (Span([1], 0, [], np.zeros((1, 71), np.float32)), "embeddings"),
        (Span([1], 0, [], adapter=3), "adapter"),
    ],
)
def test_a_lookup_beyond_its_table_is_refused(span, cause):
    with pytest.raises((IndexError, ValueError), match=cause):
        load(embedder(segments=1)).forward([span], [0])


def test_a_graph_without_output_weights_or_pages_says_so():
    runner = load(embedder())
    runner.forward([Span([1], 0, [])], [0])
    with pytest.raises(ValueError, match="no logits"):
        runner.logits(0, 1)
    with pytest.raises(IndexError, match="no KV pages"):
        runner.copy_page(0, 1)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_bfloat16_rounds_matrices_as_torch_does(dtype):
    weight = Parts(dtype=dtype).weight(45, 70)
    graph = Graph(Linear("f", Supplied(70), [Projection(weight)]))
    found = states(load(graph, bfloat16=True), supplying(np.eye(70, dtype=np.float32)))
    assert np.array_equal(found.T, torch.tensor(weight.values).bfloat16().float().numpy())


def mixture_and_norm(dtype="f32", count=19, chosen=3, renormalize=True, tied=False):
    parts, shapes = Parts(dtype=dtype), [(41, 70), (41, 70), (70, 41)]
    experts = [Expert(*(parts.projection(*shape) for shape in shapes)) for _ in range(count)]
    router = Projection(parts.weight(count, 70, 0 if tied else 0.2))
    return (router, experts, chosen, renormalize), parts.norm(70)


def mixer(dtype="f32", **options):
    x, (mixture, norm) = Supplied(70), mixture_and_norm(dtype, **options)
    return Graph(Add(x, mixture_of(Normalize(x, norm), *mixture)))


@pytest.mark.parametrize(("dtype", "quantization"), PRECISIONS)
@pytest.mark.parametrize(
    "options", [{}, {"renormalize": False}, {"tied": True}, {"count": 2, "chosen": 2}], ids=str
)
def test_a_mixture_is_the_weighted_sum_of_its_experts(dtype, quantization, options):
    """Run as a dense layer, an expert rounds just as in the mixture. That leaves float32's rounding alone."""
    (router, experts, *choice), norm = mixture_and_norm(dtype, **options)
    span = supplying(Parts(1).floats(60, 70))

    def alone(expert):
        inner = gated("up", Normalize(Supplied(70), norm), expert.gate, expert.up, "silu")
        graph = Graph(Linear("down", inner, [expert.down]))
        found = states(load(graph, quantization), span)
        return (
            found,
            expected(graph, span),
            expected(graph, span, None, Rounding(quantization or dtype)),
        )

    results, *references = np.stack([alone(expert) for expert in experts], 1)
    assert_explained(results, *references)

    def mixed(inputs):
        shares = routed(inputs @ router.weight.values.T, *choice)
        return span.supplied + np.einsum("re,erw->rw", shares, results)

    inputs, rounding = normalized(span.supplied.astype(float), norm), Rounding("f32")
    found = states(load(mixer(dtype, **options), quantization), span)
    assert_explained(found, mixed(inputs), rounding.inputs(mixed(rounding.inputs(inputs))))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_mixture_gives_a_row_the_same_bits_among_any_others(quantization):
    graph, span = mixer("bf16", count=128, chosen=8), supplying(Parts(1).floats(1100, 70))
    span.supplied[[5, 700]] = [[np.nan], [np.inf]]
    sound = np.isfinite(span.supplied[:, 0])
    together = states(load(graph, quantization, threads=3), span)[sound]
    assert np.isfinite(together).all()
    for size in (1, 50):
        assert in_chunks(load(graph, quantization), span, size)[sound].tobytes() == together.tobytes()


@pytest.mark.parametrize("activation", ["gelu_tanh", ClampedGate(0.8, 1.702)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "sigmoid", "choice_bias": Parts(2).floats(19, scale=0.3), "epsilon": 0.2},
        {"choice_bias": Parts(2).floats(19, scale=0.1), "gains": Parts(3).floats(19)},
    ],
    ids=["sigmoid", "gains"],
)
def test_a_router_with_options_and_an_input_of_its_own(activation, options):
    (_, experts, *choice), norm = mixture_and_norm()
    x, parts = Supplied(70), Parts(4)
    routed_rows = Normalize(Linear("f", x, [parts.projection(33, 70)]), parts.norm(33))
    route = Route(routed_rows, parts.projection(19, 33), *choice, **options)
    graph = Graph(Experts("experts", Normalize(x, norm), route, experts, activation))
    span = supplying(Parts(1).floats(60, 70))
    found = states(load(graph, threads=2), span)
    assert_matches(found, graph, span, "f32")
    assert in_chunks(load(graph), span, 1).tobytes() == found.tobytes()


@pytest.mark.parametrize(("scale", "cap"), [(0.25, None), (1.0, 5.0), (3.0, 30.0)])
def test_logits_are_scaled_and_then_capped(scale, cap):
    def logits(**options):
        runner = load(Graph(Supplied(16), None, Parts().weight(8203, 16), **options), threads=2)
        runner.forward([supplying(Parts(1).floats(3, 16))], [0, 2])
        return runner.logits(0, 2).astype(float)

    scaled = logits() * scale
    wanted = cap * np.tanh(scaled / cap) if cap else scaled
    # The bounds of `test_an_activation_is_exact_to_a_millionth`.
    np.testing.assert_allclose(logits(logit_scale=scale, logit_cap=cap), wanted, 5e-7, 5e-7 * (cap or 0))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_router_of_16_bit_weights_gives_the_bits_of_float32(dtype, monkeypatch):
    graph, span = mixer(dtype), supplying(Parts(1).floats(60, 70))
    packer = Packer(open_device(1), WeightCache.from_environment(writable=False), bfloat16=False)
    assert packer.widen(graph.final.x.route.router.weight).matrix.format == _core.Format.f16
    found = states(load(graph), span)
    monkeypatch.setattr(
        Packer, "widen", lambda self, weight: packer.pack([replace(weight, dtype="f32")], None, None)
    )
    assert states(load(graph), span).tobytes() == found.tobytes()
