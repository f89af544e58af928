"""A GGUF model's tensors under transformers' names, with the converter's changes to them undone."""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.gguf.architectures import architecture_of, head_counts, tensor_names
from tokenloom._checkpoints.gguf.header import TensorType
from tokenloom._checkpoints.gguf.model import GgufModel
from tokenloom._checkpoints.gguf.projector import open_projector, projector_names
from tokenloom._checkpoints.gguf.widening import widen, wider_dtype
from tokenloom._checkpoints.tensor import Tensor
from tokenloom._graph.weights import Dtype, is_float, rows_to_float32
from tokenloom._protocol.errors import StartupError

_MAX_EXPERT_MATRICES = 1 << 18
_MAY_HAVE_ONE_ROW = (
    "token_types.weight",
    "cls.output.weight",
    "ffn_gate_inp_shexp.weight",
)  # stored as vectors
_CONVOLUTIONS = ("_conv1d.weight", "shortconv.conv.weight")  # which have lost their middle axis
_NORMS = ("norm.weight", "ple_norm_key.weight", "ple_norm_query.weight", "ple_norm_conv.weight")


@dataclass(frozen=True)
class _GgufTensor(Tensor):
    name: str  # for errors
    stored: TensorType
    paired_heads: int = 0  # if the rows of so many heads are in the order of the rope's pairs
    is_shifted: bool = False
    factor: float = 1.0

    def read(self) -> NDArray[np.uint8]:
        rows = super().read()
        if self.paired_heads:
            pairs = rows.reshape(self.paired_heads, -1, 2, rows.shape[1])
            rows = np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(rows.shape)
        if wider_dtype(self.stored):
            return widen(rows, self.stored, self.factor)
        if len(self.shape) == 1 and not np.isfinite(rows_to_float32(rows, self.dtype, 1)).all():
            raise StartupError(f"Tensor {self.name} holds a value that is NaN or infinite.")
        # Exact, since the converter added the 1 in float32.
        return (rows.view("<f4") - np.float32(1)).view(np.uint8) if self.is_shifted else rows

    def experts(self, name: str, factors: list[float]) -> dict[str, Tensor]:
        """By name. `factors` has one for each, or none."""
        found: dict[str, Tensor] = {}
        for index in range(self.shape[0]):
            own = replace(self[index], factor=factors[index]) if factors else self[index]
            if "{half}" not in name:
                found[name.format(expert=index)] = own
                continue
            halves = replace(own, shape=(2, own.shape[0] // 2, *own.shape[1:]))
            found |= {
                name.format(expert=index, half=half): halves[at] for at, half in enumerate(("gate", "up"))
            }
        return found


def present_tensors(model: GgufModel) -> dict[str, Tensor]:
    architecture, names = architecture_of(model), tensor_names(model)
    heads = head_counts(model) if architecture.pairs_rope else {}
    if not (projector := open_projector(model)):
        return _present(model, names, heads, architecture.shifts_norms)
    names = {theirs: ours.replace("model.", "model.text_model.", 1) for theirs, ours in names.items()}
    return _present(model, names, heads, False) | _present(projector, projector_names(projector), {}, False)


def _present(
    model: GgufModel, names: dict[str, str], paired_heads: dict[str, int], shifts_norms: bool
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for theirs, ours in names.items():
        entry, part = model.tensors[theirs], model.part_of[theirs]
        shape = (
            (1, *entry.shape) if theirs.endswith(_MAY_HAVE_ONE_ROW) and len(entry.shape) == 1 else entry.shape
        )
        tensor = _GgufTensor(
            part.path,
            entry.offset,
            entry.size,
            shape,
            wider_dtype(entry.type) or cast(Dtype, entry.type.name.lower()),
            f"{part.stamp} {theirs}",
            f"{theirs} in {part.path}",
            entry.type,
            paired_heads.get(theirs.split(".")[-2], 0),
            shifts_norms and theirs.endswith(_NORMS) and not theirs.endswith("ssm_norm.weight"),
        )
        is_stacked, is_bias = "{expert}" in ours, ours.endswith(".bias")
        if (
            (len(shape) != 3 - is_bias if is_stacked else len(shape) == 3)
            or ((is_bias or len(shape) in (1, 4)) and not is_float(tensor.dtype))
            or ("{half}" in ours and shape[1] % 2)
            or (tensor.is_shifted and tensor.dtype != "f32")
            or shape[0] % (2 * tensor.paired_heads or 1)
        ):
            model.damaged(f"tensor {theirs} cannot be {entry.type.name} of the shape {shape}")
        scale = f"{theirs.removesuffix('.weight')}.scale"
        factors = [] if scale in names else _factors(model, scale, shape[0] if is_stacked else 1)
        if theirs.endswith(_CONVOLUTIONS):
            tensor = replace(tensor, shape=(shape[0], 1, *shape[1:]))
        if "{qkv}" in ours:
            tensors |= _unfused(model, theirs, replace(tensor, factor=math.prod(factors)), ours, paired_heads)
        elif not is_stacked:
            tensors[ours] = replace(tensor, factor=math.prod(factors))
        elif len(tensors) + shape[0] > _MAX_EXPERT_MATRICES:
            model.damaged(f"its experts have more than {_MAX_EXPERT_MATRICES:,} matrices")
        else:
            tensors |= tensor.experts(ours, factors)
    return tensors


def _unfused(
    model: GgufModel, theirs: str, fused: _GgufTensor, ours: str, paired_heads: dict[str, int]
) -> dict[str, Tensor]:
    """The queries, keys and values that the converter's --fuse-qkv has joined."""
    total = fused.shape[0]
    queries = model.shape(f"{theirs.partition('.attn_qkv')[0]}.attn_output.weight")[-1]
    keys, row_bytes = (total - queries) // 2, fused.size // total
    parts: dict[str, Tensor] = {}
    for name, first, count in ("q", 0, queries), ("k", queries, keys), ("v", queries + keys, keys):
        heads = paired_heads.get(f"attn_{name}", 0)
        if keys < 1 or queries + 2 * keys != total or count % (2 * heads or 1):
            model.damaged(f"the {total} rows of tensor {theirs} are not queries, keys and values")
        parts[ours.format(qkv=name)] = replace(
            fused,
            offset=fused.offset + first * row_bytes,
            size=count * row_bytes,
            shape=(count, *fused.shape[1:]),
            identity=f"{fused.identity} {name}",
            paired_heads=heads,
        )
    return parts


def _factors(model: GgufModel, scale: str, count: int) -> list[float]:
    """NVFP4 may have a scale for each matrix, beside those of its blocks."""
    factors = model.factors(scale) if scale in model.tensors else []
    if len(factors) not in (0, count):
        model.damaged(f"tensor {scale} does not have {count} values")
    return factors
