"""Recurrent layers and gates: against the oracle, and the same bits however a sequence is run or stored."""

from itertools import count

import numpy as np
import pytest

from tests.backends.cuda import graphs
from tests.backends.cuda.on_device.check_ops import ON_GPU, TOKENS, assert_close, assert_same_bits, states
from tests.backends.oracle import Parts, assert_matches, expected
from tests.backends.rounding import Rounding, assert_explained
from tests.graph.parts import attention, delta_net
from tokenloom._backends.runner import Span
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Add,
    Columns,
    Concatenate,
    Convolve,
    DeltaRule,
    Embed,
    Linear,
    Multiply,
    MultiplyRuns,
    Supplied,
    split,
)
from tokenloom._protocol.cache_groups import GroupPages

LENGTH = 300 if ON_GPU else 10  # on a GPU, too long for a graph
DELTA, HEADS = ((2, 4, 128, 128), Heads(2, 2, 128)) if ON_GPU else ((1, 2, 23, 30), Heads(1, 1, 10))


def hybrid():
    """A state spans several pages, and its columns straddle the attention layers' shares of them."""
    parts = Parts(dtype="bf16")
    x = Embed(parts.weight(graphs.VOCAB, 64))
    mixed = delta_net(x, parts, *DELTA)
    qkv = Linear("qkv", mixed, [parts.projection(3 * HEADS.keys * HEADS.dim, mixed.width)])
    return Graph(
        Concatenate((Convolve(x, parts.floats(64, 3)), attention(qkv, HEADS), attention(qkv, HEADS), mixed))
    )


class Sequence:
    """Its pages are scattered, and hold NaNs at first."""

    def __init__(self, runner, free):
        self.runner, self._free = runner, free
        self.pages, self.state = self._take(-(-LENGTH // 32)), self.take_state()

    def take_state(self):
        return self._take(self.runner._program.state_pages)

    def _take(self, size):
        pages = [next(self._free) * 27 % 64 for _ in range(size)]
        self.runner.write_pages(pages, np.full_like(self.runner.read_pages(pages), 0xFF))
        return pages

    def span(self, start, end, tokens=TOKENS, **options):
        return Span(tokens[start:end], start, self.pages, groups=GroupPages([], self.state, **options))

    def run(self, start, end, **options):
        return states(self.runner, [self.span(start, end, **options)])

    def stored(self, pages=None):
        return self.runner.read_pages(pages or self.state, "state").tobytes()


@pytest.fixture(scope="module")
def runner(on_cuda):
    return on_cuda(hybrid)


@pytest.fixture
def new(runner):
    free = count()
    return lambda: Sequence(runner, free)


@pytest.fixture(scope="module")
def whole(runner):
    assert runner._program.state_pages > 1
    return Sequence(runner, count()).run(0, LENGTH)


def test_a_delta_net_matches_the_oracle(whole):
    assert_matches(whole, hybrid(), Span(TOKENS[:LENGTH], 0, []), "bf16")


def check_float32(on_cuda, op, rows):
    """The op is given float32, so only that format's rounding is allowed. Attention brings the pages."""
    runner = on_cuda(lambda: Graph(Concatenate((op, attention(op, Heads(1, 1, 96))))))
    state = list(range(1, 1 + runner._program.state_pages))
    span = Span([0] * len(rows), 0, [0], supplied=rows, groups=GroupPages([], state))
    halves = [
        span._replace(tokens=[0] * len(rows[part]), start=part.start, supplied=rows[part])
        for part in (slice(0, 2), slice(2, None))
    ]
    found = np.concatenate([states(runner, [half]) for half in halves])[:, : op.width]
    assert_explained(found, expected(Graph(op), span), expected(Graph(op), span, None, Rounding("f32")))


@pytest.mark.parametrize("taps", [1, 4, 7])
def test_a_convolution_matches_the_oracle(on_cuda, taps):
    parts = Parts()
    check_float32(
        on_cuda, Convolve(Supplied(600), parts.floats(600, taps), parts.floats(600)), parts.floats(4, 600)
    )


@pytest.mark.skipif(ON_GPU, reason="a GPU's exp and division err by more than float32's rounding")
def test_a_delta_rule_of_many_tiles_matches_the_oracle(on_cuda):
    parts, sizes = Parts(), [9 * 33, 3 * 60, 3 * 60, 9, 9]
    rates, biases = np.float32([-0.01, -0.3, -50] * 3), np.float32([0, 30, -8] * 3)
    rule = DeltaRule(*split(Supplied(sum(sizes)), sizes), 60, 33, rates, biases, cycles_keys=True)
    check_float32(on_cuda, rule, parts.floats(4, sum(sizes)))


def test_gates_match_the_scalar_kernels(on_cuda, on_scalar):
    x = Supplied(1100)
    gates = Activate(x, "sigmoid")
    product = Multiply(gates, gates)
    graph = Graph(Add(product, MultiplyRuns(x, Activate(Columns(product, 3, 4), "silu"))))
    spans = [Span([0] * 3, 0, [], supplied=Parts().floats(3, 1100))]
    assert_close(*(states(load(lambda: graph), spans) for load in (on_cuda, on_scalar)))


def test_bits_do_not_depend_on_chunks_neighbours_or_padding(runner, new, whole):
    first, second = new(), new()
    assert_same_bits(first.run(0, 1), whole[:1])
    assert_same_bits(first.run(1, 4), whole[1:4])  # recorded with a row of padding
    assert_same_bits(states(runner, [second.span(0, 2), first.span(4, 6)]), whole[[0, 1, 4, 5]])
    assert_same_bits(
        states(runner, [first.span(6, LENGTH), second.span(2, 3)]), whole[[*range(6, LENGTH), 2]]
    )


def test_a_snapshot_is_the_state_of_a_run_that_ends_there(runner, new, whole):
    sequence, plain = new(), new()
    snapshots = tuple((position, sequence.take_state()) for position in (2, 5))
    sequence.run(0, 1)
    sequence.run(1, 5, snapshots=snapshots)
    plain.run(0, 2)
    assert [sequence.stored(pages) for _, pages in snapshots] == [plain.stored(), sequence.stored()]
    for source, target in zip(snapshots[0][1], sequence.state, strict=True):
        runner.copy_page(source, target)
    assert_same_bits(sequence.run(2, 4), whole[2:4])


def test_a_sequence_goes_on_in_another_runner(on_cuda, runner, new, whole):
    sequence, other = new(), Sequence(on_cuda(hybrid, disable_cuda_graph=True), count(5))
    sequence.run(0, 2)
    other.runner.write_pages(other.pages, runner.read_pages(sequence.pages))
    other.runner.write_pages(other.state, runner.read_pages(sequence.state, "state"), "state")
    assert_same_bits(other.run(2, 4), whole[2:4])


@pytest.mark.parametrize(("start", "accepted"), [(0, 3), (2, 1)])
def test_accepted_drafts_leave_the_state_of_a_plain_run(runner, new, whole, start, accepted):
    """Two paths share the state. The second case replays the graph that the first has recorded."""
    sequence, plain = new(), new()
    if start:
        states(runner, [sequence.span(0, start), plain.span(0, start)])
    before, end = sequence.stored(), start + accepted
    other = sequence.span(start, start + 1, [7] * 9, is_draft=True)._replace(pages=new().pages)
    draft = sequence.span(start, start + 4, TOKENS[:end] + [7] * 9, is_draft=True)
    found = states(runner, [other, plain.span(start, end), draft])
    assert_same_bits(found[-4:][:accepted], whole[start:end])
    assert sequence.stored() == before
    runner.accept([(1 + accepted, accepted), (0, 0)])
    assert sequence.stored() == plain.stored()
    assert_same_bits(sequence.run(end, end + 1), whole[end : end + 1])


def test_graphs_follow_when_drafts_need_more_room(runner, new):
    sequence, plain = new(), new()
    plain.run(0, 2)
    sequence.run(0, 2, is_draft=True, tokens=[7, 7])
    sequence.run(0, 17, is_draft=True, tokens=[7] * 17)
    sequence.run(0, 2, is_draft=True)
    runner.accept([(0, 2)])
    assert sequence.stored() == plain.stored()


def test_only_the_last_steps_drafts_can_be_accepted(runner, new):
    runner.forward([new().span(0, 1), new().span(0, 1, is_draft=True)], [])
    for rows in [(0, 1)], [(1, 2)], [(1, -1)], [(1, 1), (1, 1)], [(2, 1)]:
        with pytest.raises(IndexError, match="last step's drafts"):
            runner.accept(rows)
    runner.accept([(1, 1)])
    with pytest.raises(IndexError, match="last step's drafts"):
        runner.accept([(1, 1)])


def test_pages_that_do_not_fit_a_state_never_reach_the_device(runner, new):
    span = new().span(0, 4)
    groups, state = span.groups, span.groups.state
    for wrong, cause in [
        (None, "needs its pages"),
        (groups._replace(state=state[1:]), "number of pages"),
        (groups._replace(state=[64, *state[1:]]), "out of range"),
        (groups._replace(snapshots=((5, state),)), "within their span"),
        (groups._replace(snapshots=((2, [-1, *state[1:]]),)), "out of range"),
    ]:
        with pytest.raises((IndexError, ValueError), match=cause):
            runner.forward([span._replace(groups=wrong)], [])
    with pytest.raises(ValueError, match="whole states"):
        runner.read_pages(state[1:], "state")
    with pytest.raises(ValueError, match="states of this model"):
        runner.write_pages(state, runner.read_pages([0]), "state")
    with pytest.raises(ValueError, match="no such cache group"):
        runner.read_pages([0], "window")
