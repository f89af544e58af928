"""Small random graphs that between them use every op, for any back end."""

from dataclasses import dataclass, replace

import numpy as np

from tests.graph.parts import attention, delta_net, mixture_of
from tokenloom._backends.runner import LowRank
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Add,
    Attend,
    Concatenate,
    Embed,
    Expert,
    Linear,
    Lookup,
    Multiply,
    MultiplyRuns,
    Norm,
    Normalize,
    Projection,
    Retain,
    Rope,
    StoreKv,
    Supplied,
    gated,
    split,
)

VOCAB, WIDTH, INNER = 301, 72, 100  # none is a multiple of a tile


@dataclass(frozen=True)
class RandomWeight:
    shape: tuple[int, int]
    seed: int
    dtype = "bf16"

    @property
    def identity(self):
        return f"random {self.shape} {self.seed}"

    def read(self):
        values = (
            np.random.default_rng(self.seed).standard_normal(self.shape, np.float32) / self.shape[1] ** 0.5
        )
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2").view(np.uint8)


class Parts:
    def __init__(self):
        self._random = np.random.default_rng(0)

    def weight(self, *shape):
        return RandomWeight(shape, int(self._random.integers(1 << 30)))

    def vector(self, size, mean=0.0):
        return self._random.normal(mean, 0.2, size).astype(np.float32)

    def floats(self, *shape):
        return self._random.standard_normal(shape, np.float32)

    def projection(self, outputs, inputs, name="", biased=False):
        return Projection(self.weight(outputs, inputs), self.vector(outputs) if biased else None, name)

    def norm(self, size=WIDTH, centered=False):
        return Norm(self.vector(size, 1), 1e-5, centered, self.vector(size) if centered else None)

    def attend(self, x, heads, norm, named=False):
        sizes = {"q": heads.queries, "k": heads.keys, "v": heads.keys}
        parts = [
            self.projection(count * heads.dim, WIDTH, name * named, name != "k")
            for name, count in sizes.items()
        ]
        return attention(Linear("qkv", Normalize(x, norm) if norm else x, parts), heads)


def decoder():
    """A plain layer, then one with a window, head norms and a partial rope."""
    parts = Parts()
    table = parts.weight(VOCAB, WIDTH)
    x = Embed(table, 8.0)
    heads = Heads(6, 2, 24, Rope(tuple(0.5**i for i in range(12))))
    x = Add(x, Linear("out", parts.attend(x, heads, parts.norm(), True), [parts.projection(WIDTH, 144, "o")]))
    gate, up = parts.projection(INNER, WIDTH, "gate", True), parts.projection(INNER, WIDTH, "up", True)
    inner = gated("gate/up", Normalize(x, parts.norm()), gate, up, "silu")
    x = Add(x, Linear("down", inner, [parts.projection(WIDTH, INNER, "down", True)]))

    narrow = replace(heads, rope=Rope((1.0, 0.1, 0.01), 1.2), scale=0.3, window=70)
    narrow = replace(narrow, query_norm=parts.norm(24), key_norm=parts.norm(24))
    projections = [parts.projection(size, WIDTH) for size in (144, 48, 48)]
    qkv = Linear("qkv", Normalize(x, parts.norm()), projections)
    out = Linear("out", attention(qkv, narrow), [parts.projection(WIDTH, 144)])
    return Graph(Add(x, Normalize(out, parts.norm())), parts.norm(), table, Retain(x))


def llama_heads():
    """Heads of 128 and long sums, for which a GPU's compiler lays out and pipelines other code."""
    parts, width = Parts(), 1024
    x, projection = Embed(parts.weight(VOCAB, width), 32.0), parts.projection(768, width)
    qkv = Linear("qkv", Normalize(x, parts.norm(width)), [projection])
    attended = attention(qkv, Heads(4, 1, 128, Rope(tuple(0.8**i for i in range(64)))))
    return Graph(Linear("out", attended, [parts.projection(width, 512)]))


def separate_norms():
    """Norms that attention cannot take in: one over all the queries, and one of each head's values."""
    parts = Parts()
    x = Embed(parts.weight(VOCAB, WIDTH), 8.0)
    queries, keys, values = split(Linear("qkv", x, [parts.projection(128, WIDTH)]), [64, 32, 32])
    kv = StoreKv(keys, Normalize(values, parts.norm(16)), 16)
    attended = Attend(Normalize(queries, parts.norm(64)), kv)
    return Graph(Add(x, Linear("out", attended, [parts.projection(WIDTH, 64)])))


def decoder_adapter(seed, names):
    random = np.random.default_rng(seed)
    shapes = {
        "q": (144, WIDTH),
        "v": (48, WIDTH),
        "o": (WIDTH, 144),
        "up": (INNER, WIDTH),
        "down": (WIDTH, INNER),
    }
    return {
        name: LowRank(
            random.normal(0, 0.2, (3 + seed, shapes[name][1])).astype(np.float32),
            random.normal(0, 0.2, (shapes[name][0], 3 + seed)).astype(np.float32),
        )
        for name in names
    }


def mixture():
    parts = Parts()
    x = Embed(parts.weight(VOCAB, WIDTH), 8.0)
    x = Add(x, Linear("out", parts.attend(x, Heads(2, 2, 16), parts.norm()), [parts.projection(WIDTH, 32)]))
    for renormalize in (True, False):
        experts = [
            Expert(parts.projection(40, WIDTH), parts.projection(40, WIDTH), parts.projection(WIDTH, 40))
            for _ in range(5)
        ]
        router = parts.projection(5, WIDTH)
        x = Add(x, mixture_of(Normalize(x, parts.norm()), router, experts, 2, renormalize))
    output = parts.weight(VOCAB, WIDTH)
    return Graph(x, parts.norm(), output)


def qwen_layers(parts, x, delta, heads, inner):
    """As in Qwen3.5: a delta rule, gated attention, and experts beside a gated shared one."""
    width, queries = x.width, heads.queries * heads.dim

    def added(x, result):
        return Add(x, Linear("out", result, [parts.projection(width, result.width)]))

    x = added(x, delta_net(Normalize(x, parts.norm(width)), parts, *delta))
    sizes = [queries, heads.keys * heads.dim, heads.keys * heads.dim, queries]
    qkv = Linear("qkv", Normalize(x, parts.norm(width)), [parts.projection(size, width) for size in sizes])
    gates = Activate(split(qkv, sizes)[-1], "sigmoid")
    x = added(x, Multiply(attention(qkv, heads), gates))
    shapes = (inner, width), (inner, width), (width, inner)
    shared, *experts = (Expert(*(parts.projection(*shape) for shape in shapes)) for _ in range(3))
    normalized = Normalize(x, parts.norm(width))
    mixed = mixture_of(normalized, parts.projection(2, width), experts, 2, True)
    result = Linear("down", gated("gate/up", normalized, shared.gate, shared.up, "silu"), [shared.down])
    share = Activate(Linear("share", normalized, [parts.projection(1, width)]), "sigmoid")
    return Add(x, Add(mixed, MultiplyRuns(result, share)))


def encoder():
    parts = Parts()
    x = Add(Embed(parts.weight(VOCAB, WIDTH)), Lookup(parts.weight(320, WIDTH), "position"))
    x = Normalize(Add(x, Lookup(parts.weight(2, WIDTH), "segment")), parts.norm(centered=True))
    for activation in ("gelu", "gelu_tanh"):
        attended = parts.attend(x, Heads(2, 2, 16, causal=False), None)
        x = Add(x, Linear("out", attended, [parts.projection(WIDTH, 32)]))
        up = [parts.projection(INNER, WIDTH, biased=True)]
        inner = Activate(Linear("up", Normalize(x, parts.norm(centered=True)), up), activation)
        x = Add(x, Linear("down", inner, [parts.projection(WIDTH, INNER)]))
    return Graph(x, parts.norm(centered=True))


def supplied():
    """No tokens are read, and there is no attention."""
    parts, rows = Parts(), Supplied(40)
    first = Activate(Linear("first", rows, [parts.projection(32, 40)]), "relu")
    joined = Concatenate((first, Normalize(rows, parts.norm(40))))
    return Graph(Activate(Linear("last", joined, [parts.projection(9, WIDTH)]), "tanh"))
