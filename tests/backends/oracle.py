"""A dull `Graph` in float64 for one whole sequence, and seeded parts to build graphs from."""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from tests.backends.rounding import Rounding, assert_explained
from tokenloom._backends.cpu.backend import CpuBackend, open_device
from tokenloom._backends.graph import Norm, Projection

ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
}


@dataclass(frozen=True, eq=False)
class ArrayWeight:
    values: np.ndarray
    dtype: str = "f32"

    @property
    def shape(self):
        return self.values.shape

    @property
    def identity(self):
        return f"{self.dtype} {self.shape} {xxhash.xxh3_64_hexdigest(self.values.tobytes())}"

    def read(self):
        if self.dtype == "bf16":
            return (self.values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return self.values.astype({"f32": np.float32, "f16": np.float16}[self.dtype]).view(np.uint8)


class Parts:
    def __init__(self, seed=0, dtype="f32"):
        self._random, self._dtype = np.random.default_rng(seed), dtype

    def floats(self, *shape, scale=1.0):
        return (self._random.standard_normal(shape) * scale).astype(np.float32)

    def weight(self, outputs, width, scale=1.0):
        values = self.floats(outputs, width, scale=scale)
        if self._dtype == "bf16":
            values = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
        return ArrayWeight(values.astype("f2").astype("f4") if self._dtype == "f16" else values, self._dtype)

    def projection(self, outputs, width, name=""):
        return Projection(self.weight(outputs, width, width**-0.5), self.floats(outputs, scale=0.3), name)

    def norm(self, width, layer=False):
        bias = self.floats(width, scale=0.3) if layer else None
        return Norm(1 + self.floats(width, scale=0.2), 1e-5, layer, bias)


def normalized(x, norm):
    if norm is None:
        return x.copy()
    if norm.centered:
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + norm.epsilon) * norm.weight
    return x if norm.bias is None else x + norm.bias


def rotated(x, rope):
    if rope is None:
        return x
    half = len(rope.frequencies)
    angles = np.arange(x.shape[1])[:, None] * np.float32(rope.frequencies).astype(float)
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles) * rope.scale
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)


class Oracle:
    def __init__(self, span, adapter=None, rounding=None):
        """With a `Rounding`, it errs where and as much as the back end may."""
        self._span, self._adapter, self._rounding = span, adapter or {}, rounding

    def embed(self, table, scale=1.0):
        rows = self._held(table)[self._span.tokens].astype(float) * scale
        if self._span.embeds is not None:
            rows[: len(self._span.embeds)] = self._span.embeds
        return rows

    def supplied(self, width):
        return self._span.supplied.astype(float)

    def add_lookup(self, total, table, by):
        positions, second = np.arange(len(total)), self._span.second_segment
        segments = positions >= (len(total) if second is None else second)
        total += table.values[positions if by == "position" else segments.astype(int)]

    def copy(self, x, norm=None):
        return normalized(x, norm)

    def add(self, total, x, norm):
        total += normalized(x, norm)

    def retain(self, x):
        pass

    def linear(self, name, x, parts, norm=None, activation=None):
        x = normalized(x, norm)
        return ACTIVATIONS[activation](np.concatenate([self._project(x, part) for part in parts], -1))

    def gated(self, name, x, gate, up, norm, activation):
        return self.linear(name, x, [gate], norm, activation) * self.linear(name, x, [up], norm)

    def add_linear(self, name, total, x, projection):
        total += self._project(x, projection)

    def attention(self, qkv, heads):
        split = qkv.reshape(len(qkv), -1, heads.dim).swapaxes(0, 1)
        queries, keys, values = np.split(split, [heads.queries, heads.queries + heads.keys])
        queries = rotated(normalized(queries, heads.query_norm), heads.rope)
        keys = rotated(normalized(keys, heads.key_norm), heads.rope)
        queries, keys, values = map(self._bfloat16, (queries, keys, values))
        keys, values = (np.repeat(x, heads.queries // heads.keys, 0) for x in (keys, values))
        scores = queries @ keys.swapaxes(1, 2) * (heads.scale or heads.dim**-0.5)
        age = np.subtract.outer(*[np.arange(len(qkv))] * 2)
        if heads.causal:
            scores[:, (age < 0) | (age >= (heads.window or len(qkv)))] = -np.inf
        weights = self._bfloat16(np.exp(scores - scores.max(-1, keepdims=True)))
        return (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(len(qkv), -1)

    def head(self, x, weight, norm):
        self.states = normalized(x, norm)

    def _project(self, x, projection):
        inputs = self._rounding.inputs(x) if self._rounding else x
        result = inputs @ self._held(projection.weight).T + (
            0 if projection.bias is None else projection.bias
        )
        if delta := self._adapter.get(projection.name):
            for factor in (delta.down, delta.up):
                x = self._bfloat16(x) @ self._bfloat16(factor).T
            result += x
        return result

    def _held(self, weight):
        return self._rounding.weights(weight.values) if self._rounding else weight.values

    def _bfloat16(self, values):
        return self._rounding.bfloat16(values) if self._rounding else values


def expected(describe, span, adapter=None, rounding=None):
    oracle = Oracle(span, adapter, rounding)
    describe(oracle)
    return oracle.states


def assert_matches(found, describe, span, precision, adapter=None):
    noisy = expected(describe, span, adapter, Rounding(precision))
    assert_explained(found, expected(describe, span, adapter), noisy)


def load(describe, quantization=None, threads=1, pages=64, **options):
    backend = CpuBackend(open_device(threads), quantization, **options)
    backend.saves_packed_weights = False
    describe(backend)
    return backend.load(pages, lambda done, total: None)


def states(runner, *spans):
    rows = sum(len(span.tokens) for span in spans)
    runner.forward(spans, list(range(rows)))
    return runner.hidden_states(0, rows)


def in_chunks(runner, span, size):
    pieces = []
    for start in range(0, len(span.tokens), size):
        supplied = None if span.supplied is None else span.supplied[start : start + size]
        piece = span._replace(tokens=span.tokens[start : start + size], start=start, supplied=supplied)
        pieces.append(states(runner, piece))
    return np.concatenate(pieces)


def error(found, wanted):
    """The worst row's error, against the size of a usual row."""
    return np.linalg.norm(found - wanted, axis=-1).max() / np.linalg.norm(wanted, axis=-1).mean()
