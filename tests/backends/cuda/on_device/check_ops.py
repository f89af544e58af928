"""Every op against the CPU's scalar kernels, and against itself in other batches."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch

from tests.backends.cuda import graphs
from tests.graph.parts import attention
from tokenloom import StartupError
from tokenloom._backends.cuda import step
from tokenloom._backends.cuda.kernels.product import TILES, product
from tokenloom._backends.cuda.startup import open_gpu
from tokenloom._backends.cuda.weights import Matrix
from tokenloom._backends.runner import Span
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Add, Attend, Supplied

TOKENS = np.random.default_rng(1).integers(graphs.VOCAB, size=330).tolist()  # past a piece and a window
ON_GPU = torch.cuda.is_available()  # where a check can afford a real size
PAGES = [40, 3, 17, 8, 9, 30, 2, 50, 41, 6, 12]


def assert_close(ours, theirs):
    """Both sides round what they multiply to bfloat16, whose steps are 0.4 to 0.8%, but not alike."""
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    assert errors.max() < 0.02, errors


def assert_same_bits(ours, theirs):
    assert np.isfinite(ours).all()
    np.testing.assert_array_equal(ours, theirs)


def states(runner, spans, outputs=None):
    outputs = list(range(sum(len(span.tokens) for span in spans))) if outputs is None else outputs
    runner.forward(spans, outputs)
    return runner.hidden_states(0, len(outputs))


@pytest.fixture(scope="module")
def whole(runner):
    """Leaves the KV of `TOKENS` in `PAGES`, whose other contents must not matter."""
    runner.write_pages(PAGES, np.full_like(runner.read_pages(PAGES), 0xFF))  # NaN
    return states(runner, [Span(TOKENS, 0, PAGES)]), runner.logits(320, 10).copy(), runner.raw_states(320, 10)


def test_a_decoder_matches_the_scalar_kernels(runner, scalar, whole):
    hidden, logits, raw = whole
    assert_close(hidden, states(scalar, [Span(TOKENS, 0, PAGES)]))
    assert_close(logits, scalar.logits(320, 10))
    assert_close(raw, scalar.raw_states(320, 10))
    assert_close(runner.retained(PAGES, 20, 50), scalar.retained(PAGES, 20, 50))


def test_bits_do_not_depend_on_chunks_neighbours_or_padding(runner, whole):
    hidden, logits, _ = whole
    for start, end in [(329, 330), (255, 256), (256, 257), (250, 261), (60, 72), (322, 325), (3, 6)]:
        assert_same_bits(states(runner, [Span(TOKENS[start:end], start, PAGES)]), hidden[start:end])
    spans = [Span(TOKENS[:5], 0, [1]), Span(TOKENS[329:], 329, PAGES), Span(TOKENS[240:280], 240, PAGES)]
    assert_same_bits(states(runner, spans), hidden[[*range(5), 329, *range(240, 280)]])
    assert_same_bits(runner.logits(5, 1).copy(), logits[9:])


def test_heads_of_128_match_the_scalar_kernels_in_any_batch(on_cuda, on_scalar):
    length = 1200 if ON_GPU else 18
    tokens, pages = (TOKENS * 4)[:length], list(range(63, 0, -1))
    runner, spans = on_cuda(graphs.llama_heads), [Span(tokens, 0, pages)]
    together = states(runner, spans)
    assert_close(together, states(on_scalar(graphs.llama_heads), spans))
    for count in (1, 1, 16, 17, 256) if ON_GPU else (1,):
        start = length - count
        assert_same_bits(states(runner, [Span(tokens[start:], start, pages)]), together[start:])


def test_spans_past_the_room_for_partial_sums_get_the_same_bits(runner, whole, monkeypatch):
    monkeypatch.setattr(step, "MOST_PARTIALS", 3)
    monkeypatch.setattr(runner._graphs, "_graphs", {})  # later steps would overrun this graph's partials
    spans = [Span(TOKENS[start : start + 1], start, PAGES) for start in (300, 329)]
    assert step.StepLayout(spans, 2, graphs.Heads(6, 2, 24)).partial_count == 2
    assert_same_bits(states(runner, spans), whole[0][[300, 329]])


def test_a_replay_reads_its_own_step_and_padding_writes_nothing(runner, whole, monkeypatch):
    states(runner, [Span(TOKENS[:8], 0, [0])])
    before = runner.read_pages([0])
    monkeypatch.setattr(runner.device, "capture", None)
    monkeypatch.setattr(runner._program, "run", None)
    spans = [Span(TOKENS[300:302], 300, PAGES), Span(TOKENS[:3], 0, [1])]
    assert_same_bits(states(runner, spans), whole[0][[300, 301, 0, 1, 2]])
    np.testing.assert_array_equal(runner.read_pages([0]), before)


def test_pages_move_to_another_runner_and_survive_no_release(on_cuda, runner, whole):
    other = on_cuda(graphs.decoder, disable_cuda_graph=True)
    pages = list(range(len(PAGES)))
    other.write_pages(pages, runner.read_pages(PAGES))
    other.copy_page(10, 20)
    assert_same_bits(states(other, [Span(TOKENS[329:], 329, [*pages[:10], 20])]), whole[0][329:])
    assert_same_bits(other.retained([20], 0, 9), runner.retained(PAGES, 320, 9))
    other.release_kv()
    assert not other.read_pages(pages).any()
    assert_same_bits(states(other, [Span(TOKENS[:3], 0, [5])]), whole[0][:3])


def test_adapters_and_given_embeddings_touch_only_their_rows(runner, scalar, whole):
    assert runner.adapter_targets() == scalar.adapter_targets()
    for each in (runner, scalar):
        each.add_adapter(1, graphs.decoder_adapter(1, ["q", "v", "up"]))
        each.add_adapter(2, graphs.decoder_adapter(2, ["v", "o", "down"]))
    embeds = np.random.default_rng(0).standard_normal((2, graphs.WIDTH), np.float32)
    spans = [Span(TOKENS[:4], 0, [20 + index], adapter=number) for index, number in enumerate([1, 0, 2, 1])]
    spans.append(Span(TOKENS[:4], 0, [24], embeds))
    mixed = states(runner, spans)
    assert_close(mixed, states(scalar, spans))
    assert_same_bits(mixed[4:8], whole[0][:4])
    assert_same_bits(states(runner, spans[2:3]), mixed[8:12])
    assert np.abs(mixed[:4] - mixed[4:8]).max() > 0.3
    with pytest.raises(ValueError, match="missing"):
        runner.add_adapter(3, {"missing": graphs.decoder_adapter(1, ["q"])["q"]})


@pytest.mark.parametrize("span", [Span([graphs.VOCAB], 0, [0]), Span([-1], 0, [0]), Span([0], 0, [64])])
def test_a_stray_token_or_page_never_reaches_the_device(runner, span):
    with pytest.raises(IndexError):
        runner.forward([span], [0])


@pytest.mark.parametrize(
    "option", [{"rope_positions": np.zeros((1, 3), np.int32)}, {"rope_shift": -1}, {"mutual_rows": 1}]
)
def test_a_span_of_an_image_is_refused_by_name(runner, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        runner.forward([Span([0], 0, [0], **option)], [0])


def test_optional_rows_that_no_span_supplies_are_zeros(on_cuda):
    runner, rows = on_cuda(lambda: Graph(Supplied(5, optional=True))), np.ones((1, 5), np.float32)
    assert not states(runner, [Span([0, 0], 0, [])]).any()
    found = states(runner, [Span([0], 0, []), Span([0, 0], 0, [], supplied=rows)])
    assert found.tolist() == [[0] * 5, [1] * 5, [0] * 5]


def test_a_pool_takes_memory_only_when_it_is_needed(on_cuda):
    runner = on_cuda(graphs.decoder)
    assert "kv" not in vars(runner._pool)
    runner.take_kv()
    pool = weakref.ref(vars(runner._pool)["kv"])
    runner.release_kv()
    assert pool() is None


def test_timings_name_the_ops(runner):
    runner.take_timings()
    states(runner, [Span(TOKENS[:1], 0, [1])])
    timings = runner.take_timings()
    runner.stop_timings()
    assert timings.keys() >= {"qkv", "attention", "gate/up", "down"} and min(timings.values()) > 0


def test_a_mixture_matches_the_scalar_kernels_in_any_batch(on_cuda, on_scalar):
    runner, spans = on_cuda(graphs.mixture), [Span(TOKENS[:24], 0, [0])]
    together = states(runner, spans)
    assert_close(together, states(on_scalar(graphs.mixture), spans))
    assert_same_bits(states(runner, [Span(TOKENS[21:24], 21, [0])]), together[21:])


def test_an_encoder_matches_the_scalar_kernels_in_any_batch(on_cuda, on_scalar):
    runner = on_cuda(graphs.encoder)
    spans = [Span(TOKENS[:70], 0, []), Span(TOKENS[70:79], 0, [], second_segment=4)]
    together = states(runner, spans)
    assert_close(together, states(on_scalar(graphs.encoder), spans))
    assert_same_bits(states(runner, spans[1:]), together[70:])


def test_norms_outside_attention_match_the_scalar_kernels(on_cuda, on_scalar):
    spans = [Span(TOKENS[:20], 0, [0])]
    found, wanted = (states(load(graphs.separate_norms), spans) for load in (on_cuda, on_scalar))
    assert_close(found, wanted)


def test_attention_that_the_kernels_lack_is_refused_by_name(on_cuda):
    parts, qkv = graphs.Parts(), Supplied(96)
    plain = attention(qkv, Heads(2, 2, 16))
    cases = {
        "a bias by distance": attention(qkv, Heads(2, 2, 16, distance_bias=parts.vector((2, 3)))),
        "heads differ": Add(plain, attention(qkv, Heads(1, 1, 32))),
        "another layer's KV": Attend(plain, plain.kv),
    }
    for cause, final in cases.items():
        with pytest.raises(StartupError, match=f"Attention op, .*{cause}"):
            on_cuda(partial(Graph, final))


def test_a_graph_of_supplied_rows_matches_the_scalar_kernels(on_cuda, on_scalar):
    rows = np.random.default_rng(0).standard_normal((7, 40), np.float32)
    spans = [Span([0] * 3, 0, [], supplied=rows[:3]), Span([0] * 4, 0, [], supplied=rows[3:])]
    assert_close(states(on_cuda(graphs.supplied), spans), states(on_scalar(graphs.supplied), spans))


@pytest.mark.parametrize("gated", [False, True])
def test_every_tile_gives_the_same_product(gated):
    device, parts = open_gpu(1), graphs.Parts()
    rows, inputs = (2100, 1000) if ON_GPU else (150, 200)  # two bands of the tallest tile, or the lowest
    projections = [parts.projection(70, inputs, biased=True) for _ in range(2)]
    matrix = Matrix([projections], gated)
    matrix.load(device)
    x = torch.randn(rows, inputs, generator=torch.Generator().manual_seed(0)).bfloat16()
    results = [device.floats(len(x), matrix.width) for _ in TILES]
    for tile, out in zip(TILES, results, strict=True):
        product(device, x.to(device.place), matrix, out, "silu" if gated else None, tile=tile)
        assert torch.equal(out, results[0])
    first, second = (
        x.double() @ torch.from_numpy(part.weight.read()).view(torch.bfloat16).double().T
        + torch.tensor(part.bias)
        for part in projections
    )
    expected = torch.nn.functional.silu(first) * second if gated else torch.cat([first, second], 1)
    torch.testing.assert_close(results[0].cpu().double(), expected, rtol=1e-4, atol=1e-4)
