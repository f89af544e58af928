"""A caller's arrays as plain bytes, without importing the libraries that made them."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenloom._frontend.control.tensor_staging import RawTensor
from tokenloom._protocol.errors import RequestError

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
"""Torch tensors or numpy arrays, under the names that a checkpoint gives them."""

_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64"}


def raw_tensors(tensors: NamedTensors) -> Iterator[RawTensor]:
    """One at a time, so that at most one is copied."""
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        match pair:
            case str(name), tensor:
                yield _raw(name, tensor)
            case _:
                raise RequestError("named_tensors must hold pairs of a name and a tensor.")


def _raw(name: str, tensor: Any) -> RawTensor:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    is_torch = torch is not None and isinstance(tensor, torch.Tensor)
    if not (is_torch or (numpy is not None and isinstance(tensor, numpy.ndarray))):
        raise RequestError(f"Tensor {name} is a {type(tensor).__name__}, not a torch tensor or numpy array.")
    dtype = _DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise RequestError(f"Tensor {name} is {tensor.dtype}, not float32, float16 or bfloat16.")
    if torch is not None and is_torch:
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    else:
        data = tensor.ravel().view("uint8")
    return RawTensor(name, dtype, tuple(tensor.shape), data.data)
