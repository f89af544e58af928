"""Small random graphs that between them use every op, for any back end."""

from dataclasses import dataclass, replace

import numpy as np

from tokenloom._backends.graph import Expert, Heads, Mixture, Norm, Projection, Rope
from tokenloom._backends.runner import LowRank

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

    def projection(self, outputs, inputs, name="", biased=False):
        return Projection(self.weight(outputs, inputs), self.vector(outputs) if biased else None, name)

    def norm(self, size=WIDTH, centered=False):
        return Norm(self.vector(size, 1), 1e-5, centered, self.vector(size) if centered else None)

    def attend(self, graph, x, heads, norm, named=False):
        sizes = {"q": heads.queries, "k": heads.keys, "v": heads.keys}
        parts = [
            self.projection(count * heads.dim, WIDTH, name * named, name != "k")
            for name, count in sizes.items()
        ]
        return graph.attention(graph.linear("qkv", x, parts, norm), heads)


def decoder(graph):
    """A plain layer, then one with a window, head norms and a partial rope."""
    parts = Parts()
    table = parts.weight(VOCAB, WIDTH)
    x = graph.embed(table, 8.0)
    heads = Heads(6, 2, 24, Rope(tuple(0.5**i for i in range(12))))
    graph.add_linear(
        "out", x, parts.attend(graph, x, heads, parts.norm(), True), parts.projection(WIDTH, 144, "o")
    )
    gate, up = parts.projection(INNER, WIDTH, "gate", True), parts.projection(INNER, WIDTH, "up", True)
    inner = graph.gated("gate/up", x, gate, up, parts.norm(), "silu")
    graph.add_linear("down", x, inner, parts.projection(WIDTH, INNER, "down", True))
    graph.retain(x)

    narrow = replace(heads, rope=Rope((1.0, 0.1, 0.01), 1.2), scale=0.3, window=70)
    narrow = replace(narrow, query_norm=parts.norm(24), key_norm=parts.norm(24))
    sizes = (144, 48, 48)
    qkv = graph.linear("qkv", x, [parts.projection(size, WIDTH) for size in sizes], parts.norm())
    out = graph.linear("out", graph.attention(qkv, narrow), [parts.projection(WIDTH, 144)])
    graph.add(x, out, parts.norm())
    graph.head(x, table, parts.norm())


def llama_heads(graph):
    """Heads of 128 and long sums, for which a GPU's compiler lays out and pipelines other code."""
    parts, width = Parts(), 1024
    x = graph.embed(parts.weight(VOCAB, width), 32.0)
    qkv = graph.linear("qkv", x, [parts.projection(768, width)], parts.norm(width))
    attended = graph.attention(qkv, Heads(4, 1, 128, Rope(tuple(0.8**i for i in range(64)))))
    graph.head(graph.linear("out", attended, [parts.projection(width, 512)]), None, None)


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


def mixture(graph):
    parts = Parts()
    x = graph.embed(parts.weight(VOCAB, WIDTH), 8.0)
    attended = parts.attend(graph, x, Heads(2, 2, 16), parts.norm())
    graph.add_linear("out", x, attended, parts.projection(WIDTH, 32))
    for renormalize in (True, False):
        experts = [
            Expert(parts.projection(40, WIDTH), parts.projection(40, WIDTH), parts.projection(WIDTH, 40))
            for _ in range(5)
        ]
        graph.add_mixture(
            "experts", x, Mixture(parts.projection(5, WIDTH), experts, 2, renormalize), parts.norm()
        )
    graph.head(x, parts.weight(VOCAB, WIDTH), parts.norm())


def encoder(graph):
    parts = Parts()
    x = graph.embed(parts.weight(VOCAB, WIDTH))
    graph.add_lookup(x, parts.weight(320, WIDTH), "position")
    graph.add_lookup(x, parts.weight(2, WIDTH), "segment")
    x = graph.copy(x, parts.norm(centered=True))
    for activation in ("gelu", "gelu_tanh"):
        attended = parts.attend(graph, x, Heads(2, 2, 16, causal=False), None)
        graph.add_linear("out", x, attended, parts.projection(WIDTH, 32))
        up = [parts.projection(INNER, WIDTH, biased=True)]
        inner = graph.linear("up", x, up, parts.norm(centered=True), activation)
        graph.add_linear("down", x, inner, parts.projection(WIDTH, INNER))
    graph.head(x, None, parts.norm(centered=True))


def supplied(graph):
    """No tokens are read, and there is no attention."""
    parts = Parts()
    rows = graph.supplied(40)
    first = graph.linear("first", rows, [parts.projection(32, 40)], activation="relu")
    joined = graph.concatenate([first, graph.copy(rows, parts.norm(40))])
    graph.head(graph.linear("last", joined, [parts.projection(9, WIDTH)], activation="tanh"), None, None)
