"""Reads single and sharded safetensors checkpoints, a tensor at a time.

The safetensors package hands bfloat16 only to torch and copies each tensor, so the header is read here.
"""

import contextlib
import copy
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.folder import file_stamp, is_gguf
from tokenloom._checkpoints.quantized.config_files import older_weights_name, scheme_in
from tokenloom._checkpoints.quantized.matrices import Field, Matrices
from tokenloom._checkpoints.tensor import Tensor
from tokenloom._checkpoints.weights import as_floats, transposed
from tokenloom._files import read_json
from tokenloom._graph.ops import Projection
from tokenloom._graph.weights import Dtype, Floats, to_float32
from tokenloom._protocol.errors import StartupError

_DTYPES: dict[str, Dtype] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_MAX_HEADER_BYTES = 100_000_000
_MAX_AXES = 8
_COMPILED = "_orig_mod."  # what torch.compile adds to the names under each module that it wraps

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


class Stretch(NamedTuple):
    """The bytes of one stored tensor, or of a whole file."""

    path: Path
    offset: int
    size: int
    stamp: str  # differs whenever the bytes may
    form: str = ""  # a tensor's type and shape


class Checkpoint:
    """`source` is a model's folder, or a safetensors or GGUF file. Later `overlays` replace tensors by name.

    The tensors of sentence-transformers' Dense layers are under their folders' names.
    """

    def __init__(self, source: Path, overlays: Sequence[Path] = ()) -> None:
        self._source = source
        self._prefix = ""
        self._entries: dict[str, tuple[_Entry, Path, int, str]] = {}
        self._gguf: dict[str, Tensor] = {}
        self._added: dict[str, Tensor] = {}
        self._quantized: Matrices | None = None
        if is_gguf(source):
            self._gguf = _gguf_tensors(source, overlays)
            return
        files = [("", path) for path in ([source] if source.is_file() else _weight_files(source))]
        for layer in filter(Path.is_dir, source.glob("*_Dense")):
            files += [(f"{layer.name}.", path) for path in _weight_files(layer)]
        for prefix, path in [*files, *(("", path) for path in overlays)]:
            start, entries = _read_header(path)
            stamp = file_stamp(path)
            for name, entry in entries.items():
                self._entries[prefix + name.replace(_COMPILED, "")] = entry, path, start, stamp
        if source.is_dir() and (scheme := scheme_in(source)):
            self._quantized = Matrices(scheme, self._entries, self._field)
            if overlays and self._quantized.has_any():
                _refuse_overlays(overlays, "a quantized model; update it from disk, with another checkpoint")

    def add_tensors(self, tensors: dict[str, Tensor]) -> None:
        """To a GGUF model, those of its `mmproj` file."""
        self._gguf.update(tensors)
        self._added.update(tensors)

    @contextlib.contextmanager
    def optional_part(self) -> Iterator[None]:
        """If the block raises, what it has read is no part of the model."""
        yield

    def drop_optional_part(self) -> None:
        """What was read in that block is no part of the model after all."""

    def under(self, prefix: str) -> Self:
        """A view in which `prefix.name` is called `name`. An empty prefix changes nothing."""
        view = copy.copy(self)
        view._prefix += f"{prefix}." if prefix else ""
        return view

    def holding(self, name: str, *prefixes: str) -> Self:
        """The view under whichever prefix has `name`, or else under the first."""
        views = [self.under(prefix) for prefix in prefixes]
        return next((view for view in views if name in view), views[0])

    def as_saved(self) -> "Checkpoint":
        """This view of the files alone: no overlay shows in it, and what is read from it is not noted."""
        return self

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in (self._gguf or self._entries) or self.is_packed(name)

    def is_packed(self, name: str) -> bool:
        """Whether several safetensors make up this matrix. They do not tell its `shape`."""
        return self._prefix + name in (self._quantized or ())

    def __iter__(self) -> Iterator[str]:
        names = self._gguf or self._entries
        return (name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix))

    def _entry(self, name: str) -> tuple[_Entry, Path, int, str]:
        if self._prefix + name not in self._entries:
            raise StartupError(f"The checkpoint in {self._source} has no tensor {self._prefix}{name}.")
        return self._entries[self._prefix + name]

    def _field(self, name: str) -> Field:
        entry, path, start, stamp = self._entry(name)
        first, end = entry.data_offsets
        return Field(name, entry.dtype, entry.shape, path, start + first, end - first, f"{stamp} {name}")

    def _stretch(self, name: str) -> Stretch:
        field = self._field(name)
        form = f"{field.type} {'x'.join(map(str, field.shape))}"
        return Stretch(field.path, field.offset, field.size, field.identity, form)

    def shape(self, name: str) -> tuple[int, ...]:
        return (self._gguf.get(self._prefix + name) or self._entry(name)[0]).shape

    def tensor(self, name: str, *shape: int) -> Tensor:
        if found := self._gguf.get(self._prefix + name):
            if found.shape != shape:
                raise StartupError(
                    f"Tensor {self._prefix}{name} in {found.path} has shape {found.shape}, but the file's "
                    f"metadata implies {shape}."
                )
            return found
        if self._quantized and self.is_packed(name):
            return self._quantized.matrix(self._prefix + name, shape)
        entry, path, start, stamp = self._entry(name)
        name = self._prefix + name
        dtype, (first, end) = _float_type(name, entry, path), entry.data_offsets
        if entry.shape != shape:
            raise StartupError(f"Tensor {name} has shape {entry.shape}, but config.json implies {shape}.")
        return Tensor(path, start + first, end - first, shape, dtype, f"{stamp} {name}")

    def floats(self, name: str, *shape: int) -> Floats:
        tensor = self.tensor(name, *shape)
        return to_float32(tensor if shape else replace(tensor, shape=(1,))).reshape(shape)

    def vector(self, name: str, length: int) -> Floats:
        return self.floats(name, length)

    def integers(self, name: str, length: int) -> NDArray[np.int64]:
        entry, path, start, _ = self._entry(name)
        first, end = entry.data_offsets
        size = {"I32": 4, "I64": 8}.get(entry.dtype)
        if size is None or entry.shape != (length,) or end - first != length * size:
            raise StartupError(f"Tensor {name} is not the {length} integers that config.json implies.")
        return np.fromfile(path, f"<i{size}", length, offset=start + first).astype(np.int64)

    def projection(
        self, name: str, outputs: int, inputs: int, biased: bool, inputs_first: bool = False
    ) -> Projection:
        """`inputs_first` is for a matrix stored with a row for each input, as none is in a GGUF file."""
        bias = self.vector(f"{name}.bias", outputs) if biased else None
        if inputs_first and self._quantized:
            inputs_first = self._quantized.is_transposed(f"{self._prefix}{name}.weight")
        if inputs_first and not self._gguf:
            weight = transposed(self.tensor(f"{name}.weight", inputs, outputs))
        else:
            weight = self.tensor(f"{name}.weight", outputs, inputs)
        return Projection(weight, bias, self._prefix + name)


def _gguf_tensors(path: Path, overlays: Sequence[Path]) -> dict[str, Tensor]:
    from tokenloom._checkpoints.gguf.model import open_gguf
    from tokenloom._checkpoints.gguf.tensors import present_tensors

    _refuse_overlays(overlays, "a GGUF model; update it from disk, with another file")
    return present_tensors(open_gguf(path))


def _refuse_overlays(overlays: Sequence[Path], model: str) -> None:
    if overlays:
        name = next(iter(_read_header(overlays[-1])[1]), "")
        raise StartupError(f"Tensor {name} cannot be sent to {model}.")


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if (older := older_weights_name(folder)) and (folder / older).exists():
        return [folder / older]
    if not index.exists() and (folder / "pytorch_model.bin").exists():
        raise StartupError(
            f"{folder} has only pytorch_model.bin, a pickle, which is never loaded. Convert it there with: "
            'python -c "import torch, safetensors.torch as s; s.save_file({k: v.clone() for k, v in '
            "torch.load('pytorch_model.bin', 'cpu', weights_only=True).items()}, 'model.safetensors')\""
        )
    if not index.exists():
        raise StartupError(f"{folder} has neither {single.name} nor {index.name}.")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise StartupError(f"{index} is damaged: it has no weight_map of file names.")
    return [folder / name for name in sorted(set(weight_map.values()))]


def floats_in(data: bytes, title: str) -> dict[str, Floats]:
    """Every tensor of a safetensors file that is in memory. `title` is what errors call the file."""
    start, entries = _parse_header(io.BytesIO(data), len(data), title)
    tensors = {}
    for name, entry in entries.items():
        dtype, (first, end) = _float_type(name, entry, title), entry.data_offsets
        if not 0 < len(entry.shape) <= _MAX_AXES or first == end:
            raise StartupError(f"Tensor {name} in {title} has the unusable shape {entry.shape}.")
        tensors[name] = as_floats(np.frombuffer(data, np.uint8, end - first, start + first), dtype).reshape(
            entry.shape
        )
    return tensors


def _float_type(name: str, entry: _Entry, file: Path | str) -> Dtype:
    if entry.dtype not in _DTYPES:
        raise StartupError(f"Tensor {name} is {entry.dtype!r}, but only BF16, F16 and F32 can be loaded.")
    first, end = entry.data_offsets
    if end - first != math.prod(entry.shape) * (4 if entry.dtype == "F32" else 2):
        raise StartupError(f"{file} is damaged: the size of tensor {name} does not fit its shape.")
    return _DTYPES[entry.dtype]


def _read_header(path: Path) -> tuple[int, dict[str, _Entry]]:
    try:
        with path.open("rb") as file:
            return _parse_header(file, path.stat().st_size, str(path))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error


def _parse_header(file: BinaryIO, size: int, title: str) -> tuple[int, dict[str, _Entry]]:
    """Where the tensors start, and their entries."""
    length = int.from_bytes(file.read(8), "little")
    if length > _MAX_HEADER_BYTES:
        raise StartupError(f"{title} is not a safetensors file (a Git LFS pointer, perhaps).")
    if 8 + length > size:
        raise StartupError(f"{title} is truncated: it ends inside its header.")
    try:
        header = msgspec.json.decode(file.read(length), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise StartupError(f"{title} has a damaged header: {error}.") from error
    needed = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size < needed:
        raise StartupError(f"{title} is truncated: it has {size:,} of {needed:,} bytes.")
    return 8 + length, entries
