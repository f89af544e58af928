"""Recurrent layers, and the window and state groups: the same bits however a sequence is run or stored."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.oracle import Parts, assert_matches, load, states
from tests.graph.parts import attention, delta_net
from tokenloom._backends.cpu.backend import CpuBackend
from tokenloom._backends.cpu.tuning import open_device
from tokenloom._backends.runner import Span
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Attend, Concatenate, Convolve, DeltaRule, Supplied, split
from tokenloom._protocol.cache_groups import NO_PAGE, CacheGroups, GroupPages

WIDTH, PAGES = 600, 400
ROWS = Parts(1).floats(600, WIDTH)
WINDOWED = Heads(4, 2, 18, window=70)


def groups_of(graph):
    return CpuBackend(open_device(1), graph, None).cache_groups()


def mixed_graph():
    """Every group. Pieces differ in size, and one layer reads another's KV through a wider window."""
    x, parts = Supplied(WIDTH), Parts()
    layers = [Heads(2, 1, 18), replace(WINDOWED, window=5), Heads(1, 1, 40, window=33), WINDOWED]
    attended = [attention(x, heads) for heads in layers]
    reader = Attend(attended[1], attended[1].kv, window=100)
    recurrent = Convolve(x, parts.floats(WIDTH, 7)), delta_net(x, parts, value_dim=40)
    return Graph(Concatenate((*attended, reader, *recurrent)), frees_windows=True)


class Pool:
    """Hands out pages in a seeded order. The last ones that were freed are taken first."""

    def __init__(self, graph, threads=1):
        self.runner, self.groups = load(graph, threads=threads, pages=PAGES), groups_of(graph)
        self.free = np.random.default_rng(threads).permutation(PAGES).tolist()

    def take(self, count):
        return [self.free.pop() for _ in range(count)]

    def take_state(self):
        return self.take(self.groups.state_pages)


class Sequence:
    def __init__(self, pool):
        self.pool, self.pages, self.window, self.state = pool, [], [], pool.take_state()

    def span(self, start, end, rows=ROWS, **options):
        """It first frees the blocks that the window has passed."""
        pool, each = self.pool, self.pool.groups.window_pages
        passed = max(start + 1 - pool.groups.window, 0) // 32 * each
        pool.free += [page for page in self.window[:passed] if page != NO_PAGE]
        self.window[:passed] = [NO_PAGE] * passed
        while len(self.pages) * 32 < end:
            self.pages += pool.take(1)
            self.window += pool.take(each)
        groups = GroupPages(list(self.window), self.state, **options)
        return Span([0] * (end - start), start, list(self.pages), supplied=rows[start:end], groups=groups)

    def run(self, start, end, **options):
        return states(self.pool.runner, self.span(start, end, **options))

    def stored_state(self, pages=None):
        return self.pool.runner.read_pages(pages or self.state, "state").tobytes()


@pytest.fixture(scope="module")
def whole():
    """In one step, with every layer's KV in the full group."""
    return Sequence(Pool(replace(mixed_graph(), frees_windows=False))).run(0, len(ROWS))


@pytest.mark.parametrize("taps", [1, 2, 4, 7])
def test_a_convolution_matches_the_oracle(taps):
    graph = Graph(Convolve(Supplied(WIDTH), Parts().floats(WIDTH, taps), Parts(2).floats(WIDTH)))
    sequence = Sequence(Pool(graph))
    assert_matches(sequence.run(0, 40), graph, sequence.span(0, 40), "f32")


@pytest.mark.parametrize("cycles_keys", [False, True])
@pytest.mark.parametrize(("key_dim", "value_dim"), [(64, 64), (23, 41)])
def test_a_delta_rule_matches_the_oracle(cycles_keys, key_dim, value_dim):
    inputs = split(Supplied(WIDTH), [4 * value_dim, 2 * key_dim, 2 * key_dim, 4, 4])
    rates, biases = np.float32([-0.01, -0.3, -2, -50]), np.float32([0, 1, 30, -8])
    graph = Graph(DeltaRule(*inputs, key_dim, value_dim, rates, biases, cycles_keys))
    sequence = Sequence(Pool(graph))
    assert_matches(sequence.run(0, 200), graph, sequence.span(0, 200), "f32")


@pytest.mark.parametrize(("size", "threads"), [(1, 1), (5, 2), (61, 3), (300, 1)])
def test_chunks_and_freed_windows_change_no_bit(whole, size, threads):
    sequence = Sequence(Pool(mixed_graph(), threads))
    found = [sequence.run(start, min(start + size, len(ROWS))) for start in range(0, len(ROWS), size)]
    assert np.concatenate(found).tobytes() == whole.tobytes()
    assert size == 300 or sequence.window.count(NO_PAGE) > len(sequence.window) / 2


def test_sequences_share_a_step(whole):
    pool = Pool(mixed_graph(), 2)
    first, second = Sequence(pool), Sequence(pool)
    first.run(0, 300)
    found = states(pool.runner, first.span(300, 302), second.span(0, 40))
    assert found.tobytes() == whole[[300, 301, *range(40)]].tobytes()


@pytest.mark.parametrize("byte", [0xFF, 0x7F])
def test_what_another_group_left_in_a_page_reaches_no_result(whole, byte):
    pool = Pool(mixed_graph())
    count = PAGES // pool.groups.state_pages
    rows = np.full((count, pool.groups.state_bytes), byte, np.uint8)
    pool.runner.write_pages(pool.free[-count * pool.groups.state_pages :], rows, "state")
    for page in pool.free[:40]:  # a copy counts as what it copies
        pool.runner.copy_page(pool.free[-2], page)
    pool.free = pool.free[40:] + pool.free[:40]
    sequence = Sequence(pool)
    found = [sequence.run(start, start + 10) for start in range(0, 200, 10)]
    assert np.concatenate(found).tobytes() == whole[:200].tobytes()


def test_a_snapshot_is_the_state_of_a_run_that_ends_there():
    pool = Pool(mixed_graph(), 2)
    sequence, snapshots = Sequence(pool), tuple((position, pool.take_state()) for position in (4, 5, 37, 50))
    sequence.run(0, 3)
    sequence.run(3, 50, snapshots=snapshots)
    for position, pages in snapshots:
        other = Sequence(pool)
        other.run(0, position)
        assert other.stored_state() == sequence.stored_state(pages)
    assert sequence.stored_state() == other.stored_state()


@pytest.mark.parametrize("start", [0, 30])
@pytest.mark.parametrize("count", [1, 3, 9])
def test_accepted_drafts_leave_the_state_of_a_plain_run(whole, start, count):
    pool = Pool(mixed_graph(), 2)
    sequence, plain, rejected = Sequence(pool), Sequence(pool), Sequence(pool)
    rejected.run(0, 8)
    if start:
        sequence.run(0, start)
    before = [each.stored_state() for each in (rejected, sequence)]
    wrong = np.concatenate([ROWS[: start + count], -ROWS[start + count :]])
    drafts = rejected.span(8, 12, is_draft=True), sequence.span(start, start + 9, wrong, is_draft=True)
    found = states(pool.runner, plain.span(0, start + count), *drafts)
    assert found[-9:][:count].tobytes() == whole[start : start + count].tobytes()
    assert [each.stored_state() for each in (rejected, sequence)] == before

    pool.runner.accept([(len(found) - 9, count), (len(found) - 13, 0)])
    assert [each.stored_state() for each in (rejected, sequence)] == [before[0], plain.stored_state()]
    assert sequence.run(start + count, 60).tobytes() == whole[start + count : 60].tobytes()


@pytest.mark.parametrize(
    "rows", [[(0, 1)], [(3, 1)], [(2, 4)], [(2, -1)], [(2, 1), (2, 1)], [(9, 1)]], ids=str
)
def test_only_the_last_steps_drafts_can_be_accepted(rows):
    pool = Pool(mixed_graph())
    pool.runner.forward([Sequence(pool).span(0, 2), Sequence(pool).span(0, 3, is_draft=True)], [])
    with pytest.raises(IndexError, match="last step's drafts"):
        pool.runner.accept(rows)
    pool.runner.accept([(2, 3)])
    with pytest.raises(IndexError, match="last step's drafts"):
        pool.runner.accept([(2, 3)])


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_sequence_goes_on_in_other_pages(whole, is_copied):
    sequence = Sequence(Pool(mixed_graph()))
    sequence.run(0, 50)
    runner, other = sequence.pool.runner, Sequence(sequence.pool if is_copied else Pool(mixed_graph(), 2))
    other.span(0, 50)
    for group, field in [("full", "pages"), ("window", "window"), ("state", "state")]:
        sources, targets = getattr(sequence, field), getattr(other, field)
        if is_copied:
            for source, target in zip(sources, targets, strict=True):
                runner.copy_page(source, target)
        else:
            other.pool.runner.write_pages(targets, runner.read_pages(sources, group), group)
    assert other.run(50, 90).tobytes() == whole[50:90].tobytes()


def test_the_layers_cut_a_page_of_all_layers_into_its_groups():
    grouped, plain = (Sequence(Pool(replace(mixed_graph(), frees_windows=frees))) for frees in (True, False))
    for sequence in (grouped, plain):
        sequence.run(0, 32)
    groups, read = grouped.pool.groups, grouped.pool.runner.read_pages
    assert groups.window == 100
    of_each_byte = np.repeat(*zip(*groups.layers, strict=True))
    (page,) = plain.pool.runner.read_pages(plain.pages)
    assert read(grouped.pages).tobytes() == page[of_each_byte == "full"].tobytes()
    assert read(grouped.window, "window").tobytes() == page[of_each_byte == "window"].tobytes()


@pytest.mark.parametrize(
    ("windows", "full_layers", "window_pages"),
    [([70] * 5 + [None], 1, 5), ([70] * 16, 2, 7), ([70, 9], 1, 1), ([70], 1, 0), ([None] * 2, 2, 0)],
)
def test_a_page_is_a_block_of_the_full_layers(windows, full_layers, window_pages):
    layers = tuple(attention(Supplied(WIDTH), replace(WINDOWED, window=window)) for window in windows)
    backend = CpuBackend(open_device(1), Graph(Concatenate(layers), frees_windows=True), None)
    assert backend.page_bytes() == full_layers * 2 * backend.head_bytes(18)[0]
    assert backend.cache_groups().window_pages == window_pages
    assert groups_of(Graph(Concatenate(layers))) == CacheGroups()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda groups: None, "needs its pages"),
        (lambda groups: groups._replace(window=groups.window[:-1]), "outruns"),
        (lambda groups: groups._replace(window=[NO_PAGE, *groups.window[1:]]), "outside"),
        (lambda groups: groups._replace(state=groups.state[1:]), "number of pages"),
        (lambda groups: groups._replace(state=[PAGES, *groups.state[1:]]), "outside"),
        (lambda groups: groups._replace(snapshots=((41, groups.state),)), "within their span"),
        (lambda groups: groups._replace(snapshots=((9, groups.state), (8, groups.state))), "ascend"),
        (lambda groups: groups._replace(snapshots=((9, []),)), "number of pages"),
    ],
)
def test_pages_that_do_not_fit_a_span_are_refused(change, cause):
    pool = Pool(mixed_graph())
    span = Sequence(pool).span(0, 40)
    with pytest.raises((IndexError, ValueError), match=cause):
        pool.runner.forward([span._replace(groups=change(span.groups))], [])


def test_rows_that_do_not_fit_a_group_are_refused():
    runner = Pool(mixed_graph()).runner
    with pytest.raises(ValueError, match="whole blocks or states"):
        runner.read_pages([0], "state")
    with pytest.raises(ValueError, match="size of the pages"):
        runner.write_pages([*range(groups_of(mixed_graph()).state_pages)], runner.read_pages([0]), "state")
    with pytest.raises(ValueError, match="no such cache group"):
        load(Graph(attention(Supplied(WIDTH), WINDOWED))).read_pages([0], "window")
