"""The core's forms of a graph's norms, activations and projections."""

from collections.abc import Sequence

import numpy as np

from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.packing import Packed
from tokenloom._graph.fusion import Routing
from tokenloom._graph.ops import Activation, ClampedGate, Norm, Projection
from tokenloom._graph.weights import Floats

SharedNorms = dict[bytes, _core.RowNorm]
"""One norm, by the quantizing gains that follow it. Experts that share one prepare a row only once."""


def native_activation(activation: Activation | None) -> _core.Activation:
    return _core.Activation[activation or "none"]


def native_norm(norm: Norm | None, width: int, then_gains: Floats | None = None) -> _core.RowNorm:
    gains = np.ones(width, np.float32) if then_gains is None else then_gains
    if norm is None:
        return _core.RowNorm(gains)
    shifts = None if norm.bias is None else gains * norm.bias
    return _core.RowNorm(gains * norm.weight, norm.epsilon, norm.centered, shifts)


def native_linear(
    packed: Packed,
    norm: Norm | None,
    parts: Sequence[Projection] = (),
    activation: Activation | ClampedGate | None = None,
    adds: bool = False,
    shared: SharedNorms | None = None,
) -> _core.Linear:
    bias = np.zeros(0, np.float32)
    if any(part.bias is not None for part in parts):
        biases = [np.zeros(part.weight.shape[0]) if part.bias is None else part.bias for part in parts]
        bias = np.concatenate(biases, dtype=np.float32)
    norms, gains = {} if shared is None else shared, packed.input_gains.tobytes()
    if gains not in norms:
        norms[gains] = native_norm(norm, packed.matrix.width, packed.input_gains)
    if isinstance(activation, ClampedGate):
        clamped = _core.ClampedGate(activation.limit, activation.sharpness)
        return _core.Linear(packed.matrix, norms[gains], bias, adds, clamped)
    return _core.Linear(packed.matrix, norms[gains], bias, adds, native_activation(activation))


def native_scoring(routing: Routing) -> _core.Scoring:
    bias: list[float] = [] if routing.choice_bias is None else routing.choice_bias.tolist()
    gains: list[float] = [] if routing.gains is None else routing.gains.tolist()
    return _core.Scoring(routing.scoring == "sigmoid", bias, routing.epsilon, gains)
