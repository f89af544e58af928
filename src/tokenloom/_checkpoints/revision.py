"""One revision of a model's weights: what it is read from, and whether it may replace another."""

import contextlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.folder import model_folder
from tokenloom._checkpoints.tensor import Tensor
from tokenloom._checkpoints.weights import as_floats
from tokenloom._files import read_json
from tokenloom._graph.weights import Dtype, is_float
from tokenloom._protocol.errors import StartupError

_OUTPUT_WEIGHTS = "lm_head.weight"
_LIMITS = ("put_min", "put_max")  # of the inputs and outputs in Gemma 4's tower; infinity is no limit
# The type of a value's bits, and the mask of its exponent, which is all ones only in NaN and infinity.
_EXPONENTS = {"f32": ("<u4", 0x7F800000), "f16": ("<u2", 0x7C00), "bf16": ("<u2", 0x7F80)}
_BLOCK_VALUES = 1 << 18  # so that temporaries stay in cache


@dataclass(frozen=True)
class _Converted(Tensor):
    stored: Dtype

    def read(self) -> NDArray[np.uint8]:
        source = super().read().ravel()
        step = _BLOCK_VALUES * 4
        blocks = [
            _rounded(as_floats(source[first : first + step], self.stored), self.dtype)
            for first in range(0, len(source), step)
        ]
        return np.concatenate(blocks).reshape(self.row_count, -1)


class Revision(Checkpoint):
    """Notes the tensors that a model takes. Those of overlays are converted to the folder's types."""

    def __init__(self, folder: Path, overlays: Sequence[Path] = (), by_content: bool = False) -> None:
        """`by_content` gives an identity that machines agree on, for the price of reading every tensor."""
        self.by_content = by_content
        self._settings = json.dumps(read_json(model_folder(folder) / "config.json"), sort_keys=True)
        super().__init__(folder, overlays)
        self.folder = folder
        self.overlays = overlays
        self._base = Checkpoint(folder) if overlays else None
        self._used: dict[str, Tensor] = {}  # by full name, and shared with every view
        self._optional: set[str] = set()  # those of them that the model can do without

    def as_saved(self) -> Checkpoint:
        return (self._base or Checkpoint(self.folder)).under(self._prefix.removesuffix("."))

    @contextlib.contextmanager
    def optional_part(self) -> Iterator[None]:
        known = set(self._used)
        try:
            try:
                yield
            finally:
                self._optional |= self._used.keys() - known
        except Exception:
            self.drop_optional_part()
            raise

    def drop_optional_part(self) -> None:
        while self._optional:
            del self._used[self._optional.pop()]

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = super().tensor(name, *shape)
        name = self._prefix + name
        if self._base is not None and name in self._base:
            dtype = self._base.tensor(name, *shape).dtype
            if dtype != tensor.dtype:
                identity = f"{tensor.identity} as {dtype}"
                tensor = _Converted(
                    tensor.path, tensor.offset, tensor.size, shape, dtype, identity, tensor.dtype
                )
        self._used[name] = tensor
        return tensor

    def identity(self) -> str:
        """Names the files' contents, once the model has been described."""
        return self._content_digests[0] if self.by_content else self._stamp()

    def identities(self) -> list[str]:
        """The `identity` and, if there is an optional part, the one that these files have without it."""
        if not self._optional:
            return [self.identity()]
        return (
            list(self._content_digests) if self.by_content else [self._stamp(), self._stamp(self._optional)]
        )

    @cached_property
    def _content_digests(self) -> tuple[str, str]:
        whole, text = (xxhash.xxh3_128(self._settings.encode()) for _ in range(2))
        for name, tensor in sorted(self._used.items()):
            for piece in f"\n{name} {tensor.dtype} {tensor.shape}\n".encode(), tensor.read().data:
                whole.update(piece)
                if self._optional and name not in self._optional:
                    text.update(piece)
        return whole.hexdigest(), text.hexdigest()

    def _stamp(self, without: Collection[str] = ()) -> str:
        tensors = (tensor for name, tensor in self._used.items() if name not in without)
        stamps = [self._settings, *sorted(tensor.identity for tensor in tensors)]
        return xxhash.xxh3_128_hexdigest("\n".join(stamps).encode(errors="surrogateescape"))

    def check_replaces(self, old: "Revision", changed: Collection[str] | None = None) -> None:
        """Raises `StartupError` unless this is a sound successor, in which only `changed` differ if given."""
        may_differ = {_OUTPUT_WEIGHTS, *self._optional, *old._optional}
        for name in sorted((self._used.keys() | old._used.keys()) - may_differ):
            ours, theirs = self._used.get(name), old._used.get(name)
            if ours is None or theirs is None or ours.shape != theirs.shape:
                raise StartupError(f"The new weights are of another model: they differ in tensor {name}.")
        fresh = {
            name
            for name, tensor in self._used.items()
            if name not in old._used or tensor.identity != old._used[name].identity
        }
        if changed is not None:
            self._check_names(changed)
            if fresh - set(changed) or self._settings != old._settings:
                raise StartupError(
                    f"The files in {self.folder} have changed since they were loaded: update from disk first."
                )
        for name in sorted(fresh):
            if not (name.endswith(_LIMITS) or _is_finite(self._used[name])):
                raise StartupError(f"Tensor {name} holds a value that is NaN or infinite.")
        self._check_files_at_rest()

    def _check_names(self, names: Collection[str]) -> None:
        for name in names:
            if name in self._used:
                continue
            if name.endswith(_OUTPUT_WEIGHTS):
                self._check_tied(name)
            elif self._base is None or name not in self._base:
                raise StartupError(f"The model has no tensor named {name}.")

    def _check_tied(self, name: str) -> None:
        """A state dict lists tied output weights under both names."""
        output = Checkpoint.tensor(self, name, *self.shape(name))
        for other, tensor in self._used.items():
            if tensor.shape == output.shape:
                sent = Checkpoint.tensor(self, other, *tensor.shape)
                if sent.dtype == output.dtype and np.array_equal(sent.read(), output.read()):
                    return
        raise StartupError(f"{name} is tied to the embeddings in this model, and differs from them.")

    def _check_files_at_rest(self) -> None:
        again = Revision(self.folder, self.overlays)
        again.add_tensors(self._added)
        for name, tensor in self._used.items():
            again.tensor(name, *tensor.shape)
        if again._stamp() != self._stamp():
            raise StartupError(f"The files in {self.folder} changed while they were read.")


def _rounded(values: NDArray[np.float32], dtype: Dtype) -> NDArray[np.uint8]:
    """To the nearest, and ties to even, as torch converts."""
    if dtype != "bf16":
        with np.errstate(over="ignore"):
            return values.astype("<f2" if dtype == "f16" else "<f4").view(np.uint8)
    bits = values.view(np.uint32)
    nearest = np.where(np.isnan(values), np.uint32(0x7FC0), (bits + (0x7FFF + (bits >> 16 & 1))) >> 16)
    return nearest.astype("<u2").view(np.uint8)


def _is_finite(tensor: Tensor) -> bool:
    if not is_float(tensor.dtype):
        return True  # its scales were checked as it was packed
    kind, exponent = _EXPONENTS[tensor.dtype]
    bits = tensor.read().ravel().view(kind)
    return all(
        (bits[first : first + _BLOCK_VALUES] & exponent).max() < exponent
        for first in range(0, len(bits), _BLOCK_VALUES)
    )
