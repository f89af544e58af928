"""A dull way to run a graph, op by op in float64, for one whole sequence, and seeded parts for graphs."""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from tests.backends.rounding import Rounding, assert_explained
from tokenloom._backends.cpu.backend import CpuBackend
from tokenloom._backends.cpu.tuning import open_device
from tokenloom._graph.ops import (
    Activate,
    Add,
    Attend,
    Clamp,
    ClampedGate,
    Columns,
    Concatenate,
    Convolve,
    DeltaRule,
    Embed,
    Experts,
    Linear,
    Lookup,
    Multiply,
    MultiplyRuns,
    Norm,
    Normalize,
    Projection,
    Retain,
    Rotate,
    Route,
    Scale,
    ScaleByPosition,
    Select,
    Similarity,
    StoreKv,
    Supplied,
)

ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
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


def _as_heads(x, dim):
    return x.reshape(len(x), -1, dim).swapaxes(0, 1)


def _from_heads(x):
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def rope_positions(span, rope):
    """For each token and each frequency."""
    plain = np.arange(len(span.tokens))[:, None]
    if not rope.axes:
        return plain
    by_axis = np.repeat(plain + span.rope_shift, 3, 1)
    if span.rope_positions is not None:
        by_axis[: len(span.rope_positions)] = span.rope_positions
    return by_axis[:, rope.axes]


def rotated(x, rope, positions=None):
    half = len(rope.frequencies)
    positions = np.arange(x.shape[1])[:, None] if positions is None else positions
    angles = positions * np.float32(rope.frequencies).astype(float)
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles) * rope.scale
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)


def routed(scores, chosen, renormalize, scoring="softmax", choice_bias=None, epsilon=0, gains=None):
    """Each expert's share of each row."""
    shares = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    if scoring == "sigmoid":
        shares = ACTIVATIONS["sigmoid"](scores)
    ranked = scores if choice_bias is None else shares + choice_bias
    np.put_along_axis(shares, np.argsort(-ranked, kind="stable")[:, chosen:], 0, 1)
    shares = shares / (shares.sum(1, keepdims=True) + epsilon) if renormalize else shares
    return shares if gains is None else shares * gains


def convolved(op, x):
    taps = op.taps.shape[1]
    padded = np.concatenate([np.zeros((taps - 1, op.width)), x])
    total = sum(padded[tap : tap + len(x)] * op.taps[:, tap] for tap in range(taps))
    return total if op.bias is None else total + op.bias


def delta_rule(op, values, queries, keys, decay, write):
    heads = op.width // op.value_dim

    def by_value_head(x):
        x = x.reshape(len(x), -1, op.key_dim)
        x, times = x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6), heads // x.shape[1]
        return np.tile(x, (1, times, 1)) if op.cycles_keys else np.repeat(x, times, 1)

    queries, keys = by_value_head(queries) * op.key_dim**-0.5, by_value_head(keys)
    decay, write = np.exp(op.rates * np.logaddexp(0, decay + op.decay_bias)), ACTIVATIONS["sigmoid"](write)
    state, results = np.zeros((heads, op.key_dim, op.value_dim)), []
    for token, value in enumerate(values.reshape(len(values), heads, -1)):
        state *= decay[token, :, None, None]
        change = write[token, :, None] * (value - np.einsum("hkv,hk->hv", state, keys[token]))
        state += np.einsum("hk,hv->hkv", keys[token], change)
        results.append(np.einsum("hkv,hk->hv", state, queries[token]).ravel())
    return np.array(results)


def selected(op, queries, keys):
    """Whether each query sees each key, if that is not later. It takes no rounding: give it exact inputs."""
    tokens = np.arange(len(keys))
    firsts = tokens[: len(tokens) // op.block] * op.block
    keys = rotated(keys[None, firsts + op.block - 1], op.rope, firsts[:, None])[0]
    scores = np.maximum(rotated(_as_heads(queries, op.keys.width), op.rope) @ keys.T, 0).sum(0)
    seen = []
    for token, whole in zip(tokens, (tokens + 1) // op.block, strict=True):
        best = np.argsort(-scores[token, :whole], kind="stable")[: op.chosen]
        seen.append(np.isin(tokens // op.block, [*best, whole]))
    return np.array(seen)


class Oracle:
    def __init__(self, span, adapter=None, rounding=None, mutual=None):
        """With a `Rounding`, it errs where and as much as the back end may. `mutual` are positions."""
        self._mutual = range(span.mutual_rows) if mutual is None else mutual
        self._span, self._adapter, self._rounding = span, adapter or {}, rounding

    def run(self, graph):
        values = {}
        for op in graph.ops:
            values[op] = self._compute(op, *(values[x] for x in op.inputs()))
        return normalized(values[graph.final], graph.norm)

    def _compute(self, op, x=None, *others):
        span, count = self._span, len(self._span.tokens)
        match op:
            case Embed(table, scale):
                rows = self._held(table)[span.tokens].astype(float) * scale
                if span.embeds is not None:
                    rows[: len(span.embeds)] = span.embeds
                return rows
            case Supplied():
                given = np.zeros((0, op.width)) if span.supplied is None else span.supplied.astype(float)
                return np.pad(given, ((0, count - len(given)), (0, 0)))
            case Lookup(table, "token"):
                return table.values[span.tokens].astype(float)
            case Lookup(table, by):
                segments = np.arange(count) >= (count if span.second_segment is None else span.second_segment)
                return table.values[np.arange(count) if by == "position" else segments.astype(int)]
            case Columns():
                return x[:, op.first : op.first + op.width]
            case Concatenate():
                return np.concatenate([x, *others], 1)
            case Add():
                return x + others[0]
            case Multiply():
                return x * others[0]
            case MultiplyRuns():
                return x * np.repeat(others[0], op.width // op.factors.width, 1)
            case Similarity():
                product = self._summed((x * others[0]).sum(1, keepdims=True), x.shape[1]) / x.shape[1] ** 0.5
                return np.sign(product) * np.sqrt(np.maximum(abs(product), 1e-6))
            case Clamp():
                return np.clip(x, op.low, op.high)
            case Scale():
                return x * op.factor
            case ScaleByPosition():
                return x * (1 + op.gain * np.log1p(np.arange(count) // op.period))[:, None]
            case Convolve():
                return convolved(op, self._summed(x, op.taps.shape[1] + 1))
            case DeltaRule():
                return delta_rule(op, *(self._summed(each, op.key_dim) for each in (x, *others)))
            case Activate():
                return ACTIVATIONS[op.activation](x)
            case Normalize():
                return normalized(x.reshape(count, -1, op.run_width), op.norm).reshape(count, -1)
            case Linear():
                return np.concatenate([self._project(x, part) for part in op.parts], -1)
            case Rotate():
                return _from_heads(rotated(_as_heads(x, op.dim), op.rope, rope_positions(span, op.rope)))
            case StoreKv():
                return [self._kv(_as_heads(each, op.dim)) for each in (x, others[0])]
            case Select():
                return selected(op, x, others[0])
            case Attend():
                return self._attend(op, self._bfloat16(_as_heads(x, op.kv.dim)), *others[0], *others[1:])
            case Route():
                bias = 0 if op.router.bias is None else op.router.bias
                options = op.chosen, op.renormalize, op.scoring, op.choice_bias, op.epsilon, op.gains
                return routed(self._summed(x, x.shape[1]) @ op.router.weight.values.T + bias, *options)
            case Experts():
                results = [self._expert(x, expert, op.activation) for expert in op.experts]
                return np.einsum("re,erw->rw", others[0], results)
            case Retain():
                return x
        raise NotImplementedError(type(op))

    def _attend(self, op, queries, keys, values, is_selected=np.True_):
        keys, values = (np.repeat(x, len(queries) // len(keys), 0) for x in (keys, values))
        scores = queries @ keys.swapaxes(1, 2) * (op.scale or op.kv.dim**-0.5)
        age = np.subtract.outer(*[np.arange(queries.shape[1])] * 2)
        if op.distance_bias is not None:
            reach = op.distance_bias.shape[1] // 2
            scores += op.distance_bias[:, np.clip(-age, -reach, reach) + reach]
        is_mutual = np.isin(np.arange(len(age)), self._mutual) & op.mutual
        is_hidden = ((age < 0) & op.causal) | (abs(age) >= (op.window or len(age))) | ~is_selected
        scores[:, is_hidden & ~((age < 0) & np.outer(is_mutual, is_mutual))] = -np.inf
        peaks = scores.max(-1, keepdims=True)
        weights = self._bfloat16(np.exp(scores - peaks))
        sunk = 0 if op.sinks is None else np.exp(op.sinks[:, None, None] - peaks)
        return _from_heads(weights / (weights.sum(-1, keepdims=True) + sunk) @ values)

    def _expert(self, x, expert, activation):
        gate, up = self._project(x, expert.gate), self._project(x, expert.up)
        if isinstance(activation, ClampedGate):
            gate, up = np.minimum(gate, activation.limit), np.clip(up, -activation.limit, activation.limit)
            inner = gate * ACTIVATIONS["sigmoid"](activation.sharpness * gate) * (up + 1)
        else:
            inner = ACTIVATIONS[activation](gate) * up
        return self._project(inner, expert.down)

    def _summed(self, x, terms):
        """As if a float32 sum of so many terms had been rounded."""
        return self._rounding.float32(x, terms) if self._rounding else x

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

    def _kv(self, heads):
        return self._rounding.kv(heads) if self._rounding else heads

    def _bfloat16(self, values):
        return self._rounding.bfloat16(values) if self._rounding else values


def expected(graph, span, adapter=None, rounding=None):
    return Oracle(span, adapter, rounding).run(graph)


def assert_matches(found, graph, span, precision, adapter=None, mutual=None, kv_format="bfloat16"):
    rounding = Rounding(precision, kv_format=kv_format)
    exact, noisy = (Oracle(span, adapter, each, mutual).run(graph) for each in (None, rounding))
    assert_explained(found, exact, noisy)


def load(graph, quantization=None, threads=1, pages=64, **options):
    backend = CpuBackend(open_device(threads), graph, quantization, **options)
    backend.saves_packed_weights = False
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
