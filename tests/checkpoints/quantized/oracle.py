"""Compares a quantized checkpoint with the float one that it stands for."""

import torch
from safetensors.torch import load_file

from tests.models.checker import assert_logits_explained
from tests.models.tiny import TOKENS, load, logits_of, reference_of
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.weights import is_float, to_float32


def check_values(folder, plain):
    """Returns the dtypes of the quantized matrices, by name. A tool rounds values to its model's type."""
    checkpoint, dtypes = Checkpoint(folder), {}
    for name, wanted in load_file(plain / "model.safetensors").items():
        tensor = checkpoint.tensor(name, *wanted.shape)
        if not is_float(tensor.dtype):
            dtypes[name] = tensor.dtype
            parts = [tensor] if wanted.dim() == 2 else [tensor[index] for index in range(len(wanted))]
            found = torch.stack([torch.tensor(to_float32(part)) for part in parts]).view(wanted.shape)
            assert torch.equal(found.to(wanted.dtype), wanted), name
    return dtypes


def check_served(folder, plain, precision="blocks", tokens=TOKENS[:200]):
    """FP8 takes the arithmetic of float32, so there the two checkpoints also have the same bits."""
    found = logits_of(load(folder, threads=1), tokens)
    assert_logits_explained(found, reference_of(plain), tokens, precision)
    if precision == "f32":
        assert found.tobytes() == logits_of(load(plain, threads=1), tokens).tobytes()
