"""A model's constants on the device. Each is described first, and takes memory only in `load`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.states import LINE, depth_of, lines_of, state_floats
from tokenloom._graph.fusion import Convolution, Heads
from tokenloom._graph.ops import DeltaRule, Norm, Projection
from tokenloom._graph.weights import Weight, is_float
from tokenloom._protocol.errors import StartupError

PANEL = 64
"""A matrix is stored as squares of this side, in the order of use, so a program reads one run of memory."""

GATE_RUN = 8
"""Gate and up outputs alternate in runs of 8, which puts each pair in one thread's accumulators."""

_PADDING = 2 * PANEL  # the most that a tile takes at once, of outputs or of inputs
_DTYPES: dict[object, torch.dtype] = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_UPLOAD_BYTES = 64 << 20


class Matrix:
    """Projections side by side, in bfloat16. With several groups, a stack of such matrices of one shape."""

    panels: Tensor

    def __init__(self, groups: Sequence[Sequence[Projection]], gated: bool = False) -> None:
        for dtype in (part.weight.dtype for parts in groups for part in parts):
            if not is_float(dtype):
                raise StartupError(f"--device cuda cannot run quantized weights, and these are {dtype}.")
        self.groups, self.gated = groups, gated
        self.group_count = len(groups)
        self.names = [part.name for part in groups[0]]
        self.bias: Tensor | None = None
        self.sizes = [part.weight.shape[0] for part in groups[0]]
        self.inputs = groups[0][0].weight.shape[1]
        self.width = self.sizes[0] if gated else sum(self.sizes)
        self.padded_inputs = padded(self.inputs)
        self.padded_outputs = padded(2 * self.width if gated else self.width)
        self.bytes = self.group_count * self.padded_outputs * self.padded_inputs * 2

    def outputs_of(self, part: int) -> NDArray[np.int64]:
        """Where a projection's outputs lie among the padded ones."""
        outputs = np.arange(self.sizes[part], dtype=np.int64)
        if self.gated:
            return (outputs // GATE_RUN * 2 + part) * GATE_RUN + outputs % GATE_RUN
        return outputs + sum(self.sizes[:part])

    def load(self, device: Device) -> None:
        shape = (self.group_count, self.padded_outputs // PANEL, self.padded_inputs // PANEL, PANEL, PANEL)
        self.panels = device.bfloats(*shape).zero_()
        bias = np.zeros((self.group_count, self.padded_outputs), np.float32)
        for group, parts in enumerate(self.groups):
            for index, part in enumerate(parts):
                self._fill(device, self.panels[group], part.weight, self.outputs_of(index))
                if part.bias is not None:
                    bias[group, self.outputs_of(index)] = part.bias
        if any(part.bias is not None for parts in self.groups for part in parts):
            self.bias = device.upload(bias)
        self.groups = ()  # they keep the checkpoint open

    def _fill(self, device: Device, panels: Tensor, weight: Weight, outputs: NDArray[np.int64]) -> None:
        raw = weight.read().reshape(len(outputs), -1)
        by_output = panels.permute(0, 2, 1, 3)
        step = max(_UPLOAD_BYTES // raw.shape[1], 1)
        for first in range(0, len(outputs), step):
            rows = device.upload(raw[first : first + step]).view(_DTYPES[weight.dtype]).to(torch.bfloat16)
            rows = torch.nn.functional.pad(rows, (0, self.padded_inputs - self.inputs))
            places = device.upload(outputs[first : first + step])
            by_output[places // PANEL, places % PANEL] = rows.view(len(places), -1, PANEL)


class Gains:
    """A `Norm`."""

    weight: Tensor
    bytes = 0  # too few to count

    def __init__(self, norm: Norm) -> None:
        self._norm = norm
        self.width, self.epsilon, self.centered = len(norm.weight), float(norm.epsilon), norm.centered

    def load(self, device: Device) -> None:
        self.weight, self.bias = _vector(device, self._norm.weight), _vector(device, self._norm.bias)


class AttentionLayer:
    bytes = 0

    def __init__(self, heads: Heads) -> None:
        self.heads = heads

    def load(self, device: Device) -> None:
        heads = self.heads
        self.frequencies = _vector(device, heads.rope and heads.rope.frequencies)
        self.query_gains = _vector(device, heads.query_norm and heads.query_norm.weight)
        self.key_gains = _vector(device, heads.key_norm and heads.key_norm.weight)


class ConvolutionLayer:
    """Its state is its latest inputs, the oldest first."""

    bytes = 0

    def __init__(self, op: Convolution, first_line: int) -> None:
        self.first_line, self.state_floats = first_line, state_floats(op)
        self.width, self.depth, self.activation = op.width, depth_of(op), op.activation
        self.kept_width = op.width  # of a drafted row
        self._taps, self._bias = op.taps, op.bias

    def load(self, device: Device) -> None:
        self.taps = device.upload(np.asarray(self._taps.T, np.float32))
        self.bias = _vector(device, self._bias)


class DeltaLayer:
    bytes = 0

    def __init__(self, op: DeltaRule, first_line: int) -> None:
        self.first_line, self.state_floats = first_line, state_floats(op)
        self.width, self.heads, self.key_dim, self.value_dim = op.width, op.heads, op.key_dim, op.value_dim
        self.key_block = 1 << (op.key_dim - 1).bit_length()
        self.kept_width = op.heads * LINE * lines_of(2 * self.key_block + op.value_dim + 2)
        self._key_heads, self._rates, self._decay_bias = op.key_heads, op.rates, op.decay_bias

    def load(self, device: Device) -> None:
        self.key_heads = device.upload(np.array(self._key_heads, np.int32))
        self.rates, self.decay_bias = _vector(device, self._rates), _vector(device, self._decay_bias)


RecurrentLayer = ConvolutionLayer | DeltaLayer
Constant = Matrix | Gains | AttentionLayer | RecurrentLayer


def _vector(device: Device, values: Any) -> Tensor | None:
    return None if values is None else device.upload(np.asarray(values, np.float32))


def padded(size: int) -> int:
    return -(-size // _PADDING) * _PADDING
