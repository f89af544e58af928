"""Records a model's ops as kernel launches, then moves its weights to the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch

from tokenloom._backends.collective import TorchGroup
from tokenloom._backends.cuda import ops
from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.gathering import Split
from tokenloom._backends.cuda.program import Op, Program, Value
from tokenloom._backends.cuda.runner import CudaRunner
from tokenloom._backends.cuda.weights import AttentionLayer, Constant, Gains, Matrix
from tokenloom._backends.graph import Activation, Heads, Mixture, Norm, Projection, Weight
from tokenloom._backends.shard import Shard, unsharded
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig, Quantization
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.settings import DEFAULT_CUDA_GRAPH_ROWS, DEFAULT_MEM_FRACTION

_MOST_HEAD_DIM = 256  # a larger head's tiles do not fit in shared memory

_Constant = TypeVar("_Constant", bound=Constant)


class CudaBackend:
    saves_packed_weights = False  # nothing is worth saving: loading only copies
    has_own_memory = True
    kv_blocks_per_layer = 2  # keys, then values

    def __init__(
        self,
        device: Device,
        config: EngineConfig,
        lender: "CudaBackend | None" = None,
        group: TorchGroup | None = None,
    ) -> None:
        self.threads, self.isa, self.numerics = torch.get_num_threads(), device.isa, device.numerics
        self._device, self._config, self._group = device, config, group
        self._program = Program()
        self._constants: list[Constant] = []  # those that this graph loads
        self._tables: list[tuple[Weight, Matrix]] = list(lender._tables) if lender else []

    def companion(self, quantization: Quantization | None) -> "CudaBackend":
        assert quantization is None  # `settle_device` refuses it
        return CudaBackend(self._device, self._config, self)

    def embed(self, table: Weight, scale: float = 1.0) -> Value:
        self._program.token_count = unsharded(table).shape[0]
        out, split = Value(table.shape[1]), self._split_of(table)
        return self._record("embed", ops.embed, out, table=self._table(table), scale=scale, split=split)

    def supplied(self, width: int) -> Value:
        self._program.supplied_width = width
        return self._record("copy", ops.supply, Value(width))

    def add_lookup(self, total: Value, table: Weight, by: Literal["position", "segment"]) -> None:
        self._record("embed", ops.add_lookup, _wide(total), table=self._table(table), by=by)

    def copy(self, x: Value, norm: Norm | None = None) -> Value:
        return self._record("copy", ops.copy, x, Value(x.width), norm=self._gains(norm))

    def add(self, total: Value, x: Value, norm: Norm) -> None:
        self._record("copy", ops.copy, x, _wide(total), norm=self._gains(norm), adds=True)

    def concatenate(self, parts: Sequence[Value]) -> Value:
        joined, column = Value(sum(part.width for part in parts)), 0
        for part in parts:
            self._record("copy", ops.copy, part, joined, norm=None, column=column)
            column += part.width
        return joined

    def retain(self, x: Value) -> None:
        self._program.retained_width = x.width
        self._record("copy", ops.retain, x)

    def linear(
        self,
        name: str,
        x: Value,
        parts: Sequence[Projection],
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> Value:
        matrix = Matrix([parts])
        out = Value(matrix.width, is_narrow=activation is not None)
        return self._multiply(name, self._normalized(name, x, norm), matrix, out, activation)

    def gated(
        self, name: str, x: Value, gate: Projection, up: Projection, norm: Norm, activation: Activation
    ) -> Value:
        matrix = Matrix([[gate, up]], gated=True)
        out = Value(matrix.width, is_narrow=True)
        return self._multiply(name, self._normalized(name, x, norm), matrix, out, activation)

    def add_linear(self, name: str, total: Value, x: Value, projection: Projection) -> None:
        self._multiply(name, x, Matrix([[projection]]), _wide(total), None, adds=True)

    def add_mixture(self, name: str, total: Value, mixture: Mixture, norm: Norm) -> None:
        x = self._normalized(name, total, norm)
        self._record(
            name,
            ops.add_experts,
            x,
            self.linear(name, x, [replace(mixture.router, name="")]),  # so that no adapter finds it
            _wide(total),
            gated=self._keep(Matrix([[expert.gate, expert.up] for expert in mixture.experts], gated=True)),
            down=self._keep(Matrix([[expert.down] for expert in mixture.experts])),
            gated_split=self._split_of(mixture.experts[0].up.weight),
            down_split=self._split_of(mixture.experts[0].down.weight),
            chosen=mixture.chosen,
            renormalize=mixture.renormalize,
        )

    def attention(self, qkv: Value, heads: Heads) -> Value:
        if heads.dim > _MOST_HEAD_DIM:
            raise StartupError(f"--device cuda runs heads of size up to {_MOST_HEAD_DIM}, not {heads.dim}.")
        program, layer = self._program, self._keep(AttentionLayer(heads))
        program.heads = program.heads or heads
        program.layer_count += 1
        out = Value(heads.queries * heads.dim, is_narrow=True)
        return self._record("attention", ops.attention, qkv, out, layer=layer, index=program.layer_count - 1)

    def gather(self, x: Value, widths: Sequence[int], onto: Value | None = None) -> Value:
        out = _wide(onto) if onto else Value(sum(widths), x.is_narrow)
        return self._record("gather", ops.gather, x, out, split=self._split(widths), adds=onto is not None)

    def head(self, x: Value, weight: Weight | None, norm: Norm | None) -> None:
        program = self._program
        program.final, program.final_norm = _wide(x), self._gains(norm)
        program.output = None if weight is None else self._table(weight)
        program.output_split = self._split_of(weight)

    def available_bytes(self) -> int:
        free, total = self._device.memory()
        fraction = self._config.mem_fraction_static or DEFAULT_MEM_FRACTION
        return max(free - int(total * (1 - fraction)), 0)

    def weight_bytes(self) -> int:
        return sum(constant.bytes for constant in self._constants)

    def page_bytes(self) -> int:
        program, heads = self._program, self._program.heads
        kv_width = 2 * heads.keys * heads.dim * program.layer_count if heads and heads.causal else 0
        return (kv_width + program.retained_width) * PAGE_TOKENS * 2

    def load(self, page_count: int, on_progress: Callable[[int, int], None]) -> CudaRunner:
        config, done, total = self._config, 0, self.weight_bytes()
        is_eager = config.disable_cuda_graph or self._group is not None
        graph_rows = 0 if is_eager else config.cuda_graph_max_bs_decode or DEFAULT_CUDA_GRAPH_ROWS
        try:
            for constant in self._constants:
                constant.load(self._device)
                if constant.bytes:
                    done += constant.bytes
                    on_progress(done, total)
            runner = CudaRunner(self._device, self._program, page_count, graph_rows)
            runner.compile()
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error
        return runner

    def _record(self, name: str, launch: Callable[..., None], *values: Value, **constants: Any) -> Value:
        """Returns the last value, which is the one written."""
        self._program.ops.append(Op(name, lambda step: launch(step, *values, **constants), values))
        return values[-1]

    def _multiply(
        self,
        name: str,
        x: Value,
        matrix: Matrix,
        out: Value,
        activation: Activation | None,
        adds: bool = False,
    ) -> Value:
        self._program.adaptable.append(self._keep(matrix))
        return self._record(name, ops.linear, x, out, matrix=matrix, activation=activation, adds=adds)

    def _normalized(self, name: str, x: Value, norm: Norm | None) -> Value:
        if norm is None:
            return x
        return self._record(name, ops.copy, x, Value(x.width, is_narrow=True), norm=self._gains(norm))

    def _gains(self, norm: Norm | None) -> Gains | None:
        return self._keep(Gains(norm)) if norm else None

    def _table(self, weight: Weight) -> Matrix:
        """Embeddings and output weights, which may be given twice or be the lender's."""
        for known, matrix in self._tables:
            if known is weight:
                return matrix
        self._tables.append((weight, self._keep(Matrix([[Projection(weight)]]))))
        return self._tables[-1][1]

    def _split(self, widths: Sequence[int]) -> Split:
        assert self._group is not None
        return Split(self._device, self._group, widths)

    def _split_of(self, weight: Weight | None) -> Split | None:
        return self._split(weight.widths) if isinstance(weight, Shard) else None

    def _keep(self, constant: _Constant) -> _Constant:
        self._constants.append(constant)
        return constant


def _wide(total: Value) -> Value:
    total.is_narrow = False
    return total
