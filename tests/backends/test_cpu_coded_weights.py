"""Weights that come quantized: their values, their products, and their bits."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.coded import HALVES, coded_weight, shuffled
from tests.backends.oracle import Parts, error, expected, in_chunks, load, states
from tests.graph.parts import mixture_of
from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.packing import Packer, packed_bytes
from tokenloom._backends.cpu.weight_cache import WeightCache
from tokenloom._backends.runner import LowRank, Span
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Add, Embed, Expert, Linear, Normalize, Projection, Supplied, gated
from tokenloom._graph.weights import BLOCKS, Fp8, Grouped, row_bytes, to_float32
from tokenloom._protocol.errors import StartupError

# Each with a width. Most of them end in a short stretch, and some in a short group or block.
CASES = [(dtype, 512 if weights == 256 else 352) for dtype, (weights, _) in BLOCKS.items()] + [
    (Grouped(4, 128, "f16"), 576),
    (Grouped(4, 32, "bf16"), 288),
    (Grouped(4, 16, "f32"), 304),
    (Grouped(4, 301, "f16"), 301),
    (Grouped(4, 512, "f16"), 1024),
    (shuffled(Grouped(4, 96, "f16"), 384), 384),
    (Grouped(8, 64, "f32"), 320),
    (Grouped(8, 48, "bf16"), 290),
    (shuffled(Grouped(8, 270, "f16"), 270), 270),
    (Fp8(128), 300),
    (Fp8(271), 271),
    (Fp8(16), 48),
]
each_case = pytest.mark.parametrize(("dtype", "width"), CASES, ids=str)


def weight_of(dtype, outputs, width, seed=0, byte=None):
    return coded_weight(np.random.default_rng(seed), dtype, outputs, width, byte)


def supplying(rows, adapter=0):
    return Span([0] * len(rows), 0, [], supplied=rows, adapter=adapter)


def product_of(*weights):
    return Graph(Linear("product", Supplied(weights[0].shape[1]), [Projection(weight) for weight in weights]))


def rounded(inputs, dtype):
    """The inputs as the documented arithmetic has them: 8 bits, with a scale for each block."""
    if isinstance(dtype, Fp8):
        return inputs.astype(float)
    width, order = inputs.shape[1], getattr(dtype, "order", None)
    if isinstance(dtype, Grouped):
        block = 16 if dtype.group < width and dtype.group % 32 else 32
    else:
        block = BLOCKS[dtype][0]
    result, places = np.empty(inputs.shape), np.frombuffer(order, np.int32) if order else np.arange(width)
    for first in range(0, width, block):
        values = inputs[:, places[first : first + block]]
        if dtype == "q8_0":
            high, low = (end(values, axis=1, keepdims=True, initial=0) for end in (np.max, np.min))
            steps = high / 253 - low / 253
            seen = np.rint(values * (1 / steps)) * steps.astype(float)
        else:
            peaks = np.abs(values).max(axis=1, keepdims=True)
            seen = np.rint(values * (127 / peaks)) * peaks.astype(float) / 127
        result[:, places[first : first + block]] = seen
    return result


@each_case
def test_a_lookup_and_the_float32_values_are_exactly_the_oracles(dtype, width):
    weight = weight_of(dtype, 45, width)
    runner = load(Graph(Embed(weight)))
    assert weight.rows.shape[1] == row_bytes(dtype, width)
    np.testing.assert_array_equal(states(runner, Span(list(range(45)), 0, [])), weight.values)
    np.testing.assert_array_equal(to_float32(weight), weight.values)


@each_case
@pytest.mark.parametrize("byte", [None, 0x00, 0x80, 0xFF])
def test_a_product_errs_only_by_the_rounding_of_its_inputs(dtype, width, byte):
    """Equal codes times equal inputs give the largest sums that 16 bits must hold."""
    weight, inputs = weight_of(dtype, 45, width, byte=byte), Parts(1).floats(9, width)
    inputs[0], inputs[1], inputs[2, ::37] = 3, -3, 40
    found, seen = states(load(product_of(weight)), supplying(inputs)), rounded(inputs, dtype)
    # Each float step may err by half a unit of the sum so far. Offsets are summed apart, and may cancel.
    steps, largest = (
        width if isinstance(dtype, Fp8) else width / 16,
        max(np.abs(weight.values).max(), 8 * width**-0.5),
    )
    bound = steps * 2**-24 * np.abs(seen).sum(axis=1, keepdims=True) * largest
    assert (np.abs(found - seen @ weight.values.astype(float).T) <= bound).all()


@each_case
def test_bits_do_not_depend_on_rows_threads_shards_or_instruction_set(dtype, width, monkeypatch):
    weight, span = weight_of(dtype, 70, width), supplying(Parts(1).floats(200, width))
    runner = load(product_of(weight))
    whole = states(runner, span)
    for size in (1, 2, 3, 5, 7, 16):
        assert in_chunks(runner, span, size).tobytes() == whole.tobytes()
    shard = replace(weight, rows=weight.rows[11:50], values=weight.values[11:50])
    for isa in _core.usable_isas():
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        assert states(load(product_of(shard), threads=3), span).tobytes() == whole[:, 11:50].tobytes()


MIXES = [
    ("q4_k", "q4_k", "q6_k"),
    ("q8_0", "bf16", Fp8(128)),
    ("f16", "f32", "q5_0"),
    tuple(shuffled(Grouped(4, 64, "f16"), 256, seed) for seed in range(3)),
]


@pytest.mark.parametrize("dtypes", MIXES, ids=str)
@pytest.mark.parametrize("outputs", [(64, 32, 32), (41, 9, 50)])
def test_unlike_parts_give_the_bits_that_each_gives_alone(dtypes, outputs):
    weights = [weight_of(dtype, count, 256, count) for dtype, count in zip(dtypes, outputs, strict=True)]
    span = supplying(Parts(1).floats(35, 256))
    alone = np.concatenate([states(load(product_of(weight)), span) for weight in weights], axis=1)
    assert states(load(product_of(*weights), threads=2), span).tobytes() == alone.tobytes()


def layer(first, second, third):
    """Every op that takes a matrix, with biases. Its gates and values may be unlike."""
    parts, seeds = Parts(), iter(range(100))

    def projection(dtype, outputs, name=""):
        return Projection(weight_of(dtype, outputs, 256, next(seeds)), parts.floats(outputs, scale=0.3), name)

    x = Embed(weight_of(third, 50, 256), scale=16)
    gate, up = projection(first, 256, "gate"), projection(third, 256, "up")
    inner = gated("gate/up", Normalize(x, parts.norm(256)), gate, up, "gelu")
    x = Add(x, Linear("down", inner, [projection(second, 256, "down")]))
    experts = [
        Expert(projection(gate_dtype, 256), projection(third, 256), projection(second, 256))
        for gate_dtype in (first, third, second)
    ]
    router = projection(first, 3)
    x = Add(x, mixture_of(Normalize(x, parts.norm(256)), router, experts, 3, True))
    gate, up = projection(second, 41), projection(third, 41)
    return Graph(gated("odd", Normalize(x, parts.norm(256)), gate, up, "silu"))


@pytest.mark.parametrize("dtypes", [*MIXES, ("mxfp4",) * 3], ids=str)
def test_gates_mixtures_and_adapters_match_the_oracle_with_the_same_bits_alone(dtypes):
    graph, parts = layer(*dtypes), Parts(2)
    names = ["gate", "up", "down"]
    adapter = {
        name: LowRank(parts.floats(4, 256, scale=0.06), parts.floats(256, 4, scale=0.5)) for name in names
    }
    runner, span = load(graph, threads=2), Span(list(range(40)), 0, [], adapter=1)
    runner.add_adapter(1, adapter)
    found, wanted = states(runner, span), expected(graph, span, adapter)
    # Five products in a row, whose inputs each err by up to 1.5%: a uniform 254th of a peak of 13 deviations.
    assert error(found, wanted) < 5 * 0.015 < 0.5 < error(expected(graph, span), wanted)
    assert in_chunks(runner, span, 1).tobytes() == found.tobytes()


def test_a_tied_head_multiplies_by_the_embeddings():
    weight = weight_of("q6_k", 50, 256)
    runner = load(Graph(Embed(weight), None, weight))
    runner.forward([Span([3, 49], 0, [])], [0, 1])
    wanted = rounded(weight.values[[3, 49]], "q6_k") @ weight.values.T
    np.testing.assert_allclose(runner.logits(0, 2), wanted, atol=1e-5)


@pytest.mark.parametrize("options", [{"quantization": "int4"}, {"bfloat16": True}])
def test_no_option_rounds_them_again(options, caplog):
    graph, span = product_of(weight_of("q8_0", 40, 64)), supplying(Parts(1).floats(3, 64))
    assert states(load(graph, **options), span).tobytes() == states(load(graph), span).tobytes()
    assert "applies only to float matrices" in caplog.text


@pytest.mark.parametrize("dtype", ["q4_0", "q4_k", "q8_0"])
def test_an_input_that_is_not_a_number_spoils_only_its_own_row(dtype):
    inputs = Parts(1).floats(3, 256)
    inputs[1, 100] = np.nan
    found = states(load(product_of(weight_of(dtype, 40, 256))), supplying(inputs))
    assert np.isnan(found[1]).all()
    assert np.isfinite(found[[0, 2]]).all()


def damages(dtype, width):
    """Places in a row, with bytes that are not finite there."""
    if isinstance(dtype, Fp8):
        return [(width - 1, b"\xff"), (row_bytes(dtype, width) - 2, b"\x80\x7f")]
    if isinstance(dtype, Grouped):
        return [(row_bytes(dtype, width) + width // -dtype.group - 2, b"\xff\x7f")]
    last = row_bytes(dtype, width) - BLOCKS[dtype][1]
    halves = [(last + offset, bad) for offset in HALVES.get(dtype, [0]) for bad in (b"\x00\xfc", b"\x00\x7e")]
    return halves or [(last, b"\xff")]


@each_case
def test_a_scale_that_is_not_finite_is_refused(dtype, width):
    for offset, bad in damages(dtype, width):
        weight = weight_of(dtype, 45, width)
        weight.rows[-1, offset : offset + len(bad)] = list(bad)
        with pytest.raises(StartupError, match="not finite"):
            load(product_of(weight))


@pytest.mark.parametrize("dtype", [Grouped(4, 8, "f16"), Grouped(4, 32, "f16", bytes(4 * 64)), Fp8(24)])
def test_impossible_groups_and_orders_are_refused(dtype):
    with pytest.raises(StartupError, match="impossible"):
        load(product_of(weight_of(dtype, 8, 64)))


@pytest.mark.parametrize(
    "dtype", [*BLOCKS, Grouped(4, 128, "f16"), Grouped(8, 1024, "f32"), Fp8(128)], ids=str
)
def test_they_take_the_memory_of_their_rows(dtype, tmp_path):
    weight, packer = weight_of(dtype, 64, 1024), Packer(_core.Device(1), WeightCache(tmp_path, 0), False)
    packer.pack([weight], None, np.ones(1024, np.float32))
    assert packed_bytes(weight, "int8", False) == weight.rows.size
    assert weight.rows.size <= packer.bytes_taken <= weight.rows.size * (1 if dtype in BLOCKS else 1.02)
