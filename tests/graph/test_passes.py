"""Fusing and sharding leave a graph's meaning alone, whatever its shape."""

import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.backends.oracle import Parts, error, expected, load, states
from tests.graph.parts import attention, delta_net, mixture_of
from tokenloom._backends.cpu.backend import CpuBackend, open_group
from tokenloom._backends.cpu.tuning import open_device
from tokenloom._backends.runner import Span
from tokenloom._backends.shards import ShardedBackend
from tokenloom._graph.fusion import Heads, fuse
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Add,
    Columns,
    Concatenate,
    Convolve,
    Embed,
    Expert,
    Linear,
    Lookup,
    Multiply,
    MultiplyRuns,
    Normalize,
    Op,
    Rope,
    Rotate,
    Scale,
    ScaleByPosition,
    Supplied,
    gated,
    split,
)
from tokenloom._graph.sharding import Shard
from tokenloom._protocol.cache_groups import GroupPages
from tokenloom._protocol.errors import StartupError

WIDTH = 48
PAGES = 256


def span_for(graph):
    groups = CpuBackend(open_device(1), graph, None).cache_groups()
    window, state = range(4, 4 + 2 * groups.window_pages), range(PAGES - groups.state_pages, PAGES)
    return Span([7 * index % 50 for index in range(40)], 0, [3, 1], groups=GroupPages([*window], [*state]))


def random_graph(seed, attends):
    """Any value may be read again at any later point, so sums often cannot be taken in place."""
    rng, parts = random.Random(seed), Parts(seed)

    def product(x, outputs=WIDTH):
        return Linear("product", x, [parts.projection(outputs, x.width)])

    def attend(x):
        keys, dim = rng.choice([(3, 8), (3, 16), (4, 12)])
        rope, sinks = rng.choice([None, Rope((1.0, 0.1))]), rng.choice([None, parts.floats(WIDTH // dim)])
        heads = Heads(WIDTH // dim, keys, dim, rope, window=rng.choice([None, 9]), sinks=sinks)
        qkv = product(x, WIDTH + 2 * keys * dim)
        return attention(rng.choice([qkv, Normalize(qkv, parts.norm(qkv.width))]), heads)

    def experts(x):
        shapes = [(20, WIDTH), (20, WIDTH), (WIDTH, 20)]
        both = [Expert(*(parts.projection(*shape) for shape in shapes)) for _ in range(2)]
        return mixture_of(x, parts.projection(2, WIDTH), both, 2, True)

    makers = [
        lambda x, y: Add(x, y),
        lambda x, y: Add(y, product(x)),
        lambda x, y: Add(y, experts(x)),
        lambda x, y: Normalize(x, parts.norm(rng.choice([8, WIDTH]))),
        lambda x, y: Activate(product(x), "gelu"),
        lambda x, y: gated(
            "gated", x, parts.projection(WIDTH, WIDTH), parts.projection(WIDTH, WIDTH), "silu"
        ),
        lambda x, y: Columns(Concatenate((x, y)), rng.randrange(WIDTH), WIDTH),
        lambda x, y: Add(*split(product(x, 2 * WIDTH), [WIDTH, WIDTH])),
        lambda x, y: experts(x),
        lambda x, y: Multiply(Activate(x, "sigmoid"), y),
        lambda x, y: Add(y, Multiply(Normalize(product(x), parts.norm(8)), Activate(y, "tanh"))),
        lambda x, y: Add(x, MultiplyRuns(y, Activate(product(x, rng.choice([1, 4])), "sigmoid"))),
        lambda x, y: MultiplyRuns(*split(product(x, WIDTH + 1), [WIDTH, 1])),
        lambda x, y: Linear("parts", x, [parts.projection(size, WIDTH) for size in (WIDTH - 2, 2)]),
        lambda x, y: Scale(Add(x, Lookup(parts.weight(50, WIDTH), "token")), 0.7),
        lambda x, y: Multiply(x, Lookup(parts.weight(50, WIDTH), "position")),
        lambda x, y: Rotate(ScaleByPosition(product(x), 7, 0.2), 8, Rope((1.0, 0.0, 0.3), 1.1)),
        lambda x, y: Convolve(x, parts.floats(WIDTH, rng.choice([1, 3]), scale=0.5), parts.floats(WIDTH)),
        lambda x, y: delta_net(x, parts, cycles_keys=rng.random() < 0.5),
        lambda x, y: delta_net(x, parts, 1, 2, 5, 24),
        *[lambda x, y: attend(x)] * 3 * attends,
    ]
    embedded = Embed(parts.weight(50, WIDTH))
    values = [attend(embedded) if attends else embedded]
    for _ in range(10):
        values.append(rng.choice(makers)(values[-1], rng.choice(values)))
    return Graph(
        Add(values[-1], rng.choice(values)),
        parts.norm(WIDTH),
        parts.weight(50, WIDTH),
        frees_windows=seed % 4 > 0,
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_matches_the_oracle(seed):
    """Without attention only float32 rounds, so even a deep graph stays far from any wrong result."""
    graph = random_graph(seed, attends=False)
    span = span_for(graph)
    assert error(states(load(graph, pages=PAGES), span), expected(graph, span)) < 1e-3


@pytest.mark.parametrize("seed", range(40))
def test_the_shards_of_a_random_graph_give_the_same_bits(seed):
    graph, count = random_graph(seed, attends=True), 2 + seed % 2
    quantization, span = "int8" if seed % 3 == 0 else None, span_for(graph)
    whole = load(graph, quantization, pages=PAGES)
    found = states(whole, span)
    memory = memoryview(mmap.mmap(-1, 1 << 16))

    def open_shard(index):
        group = open_group(index, count, memory, 60.0)
        backend = ShardedBackend(
            lambda own: CpuBackend(open_device(1), own, quantization, group=group), graph, index, count
        )
        backend.saves_packed_weights = False
        assert backend.cache_groups() == CpuBackend(open_device(1), graph, None).cache_groups()
        return backend

    backends = [open_shard(index) for index in range(count)]
    runners = [backend.load(PAGES, lambda done, total: None) for backend in backends]
    with ThreadPoolExecutor(count) as threads:
        assert {each.tobytes() for each in threads.map(states, runners, [span] * count)} == {found.tobytes()}
    for group, pages in [("full", [3]), ("window", span.groups.window), ("state", span.groups.state)]:
        if not pages:
            continue
        shares, layout = [runner.read_pages(pages, group) for runner in runners], backends[0].layouts[group]
        rows = whole.read_pages(pages, group)
        assert layout.join(shares).tobytes() == rows.tobytes()
        assert [each.tobytes() for each in layout.split(rows)] == [each.tobytes() for each in shares]


def test_a_usual_layer_is_five_kernels_and_four_gathers():
    parts = Parts()
    x = Embed(parts.weight(50, WIDTH))
    heads = Heads(4, 2, 12, Rope((1.0,)), query_norm=parts.norm(12), key_norm=parts.norm(12))
    qkv = Linear("qkv", Normalize(x, parts.norm(WIDTH)), [parts.projection(96, WIDTH)])
    x = Add(x, Linear("out", attention(qkv, heads), [parts.projection(WIDTH, WIDTH)]))
    gate, up, down = (parts.projection(WIDTH, WIDTH) for _ in range(3))
    x = Add(x, Linear("down", gated("gate/up", Normalize(x, parts.norm(WIDTH)), gate, up, "silu"), [down]))
    graph = Graph(x, None, parts.weight(50, WIDTH))

    def kernels(graph):
        return " ".join(type(op).__name__ for op in fuse(graph).ops if not isinstance(op, Columns | Embed))

    assert kernels(graph) == "Product Attention Product Product Product"
    split_up = "Product Attention Gather Product AddGather Product Gather Product AddGather"
    assert kernels(Shard(graph, 1, 2).graph) == split_up


def test_a_delta_net_is_four_kernels():
    graph = fuse(Graph(delta_net(Supplied(WIDTH), Parts())))
    kernels = [type(op).__name__ for op in graph.ops if not isinstance(op, Columns | Supplied)]
    assert kernels == ["Product", "Convolution", "DeltaRule", "Multiplication"]


def test_an_op_that_no_kernel_runs_is_refused_by_name():
    class Sort(Op):
        x: Op

    with pytest.raises(StartupError, match="cpu cannot run this model's Sort op"):
        load(Graph(Sort(Supplied(8))))


def test_causal_and_bidirectional_layers_are_not_mixed():
    first = attention(Supplied(24), Heads(1, 1, 8))
    second = attention(Concatenate((first,) * 3), Heads(1, 1, 8, causal=False))
    with pytest.raises(StartupError, match="both causal and bidirectional"):
        load(Graph(second))
