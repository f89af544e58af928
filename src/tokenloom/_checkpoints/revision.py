"""One revision of a model's weights: what it is read from, and whether it may replace another."""

import contextlib
import copy
import json
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom._checkpoints.checkpoint import Checkpoint, Stretch
from tokenloom._checkpoints.folder import file_stamp, model_folder
from tokenloom._checkpoints.quantized.config_files import OLDER_FILES
from tokenloom._checkpoints.tensor import Tensor
from tokenloom._checkpoints.weights import as_floats
from tokenloom._files import read_json, read_optional_json
from tokenloom._graph.weights import Dtype, is_float
from tokenloom._protocol.errors import StartupError
from tokenloom._remembered import remembered

_OUTPUT_WEIGHTS = "lm_head.weight"
_LIMITS = ("put_min", "put_max")  # of the inputs and outputs in Gemma 4's tower; infinity is no limit
# The type of a value's bits, and the mask of its exponent, which is all ones only in NaN and infinity.
_EXPONENTS = {"f32": ("<u4", 0x7F800000), "f16": ("<u2", 0x7C00), "bf16": ("<u2", 0x7F80)}
_BLOCK_VALUES = 1 << 18  # so that temporaries stay in cache
_DIGESTS_VERSION = "1"  # of the entries that are remembered
_MAX_REMEMBERED = 256


class _Content(msgspec.Struct):
    identity: str
    digests: dict[str, str]  # of each stored tensor, or of each GGUF file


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
        """`by_content` gives `stored_names` that machines agree on."""
        self.by_content = by_content
        self._settings = json.dumps(read_json(model_folder(folder) / "config.json"), sort_keys=True)
        super().__init__(folder, overlays)
        self.folder = folder
        self.overlays = overlays
        self._base = Checkpoint(folder) if overlays else None
        self._used: dict[str, Tensor] = {}  # by full name, and shared with every view
        self._optional: set[str] = set()  # those of them that the model can do without
        self._known: dict[str, str] = {}  # digests, by `Stretch.stamp`
        self._hashing: threading.Thread | None = None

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
        """A SHA-256 of the config and of every stored tensor, whatever their files. Describe the model first.

        Tensors that this server leaves unused count too, so that speculation does not change it.
        """
        return self._content.identity

    def begin_hashing(self) -> None:
        """Has a thread do the work of `identity` while the model loads. Later calls do nothing."""
        if self._hashing is not None:
            return
        still = copy.copy(self)  # loading may yet note more tensors
        still._used, still._gguf, still._added = dict(self._used), dict(self._gguf), dict(self._added)

        def work() -> None:
            with contextlib.suppress(StartupError, OSError):  # `identity` meets it again, and raises it
                still.identity()
                self._known = still._known

        self._hashing = threading.Thread(target=work, name="hash", daemon=True)
        self._hashing.start()

    def tensor_digests(self) -> dict[str, str]:
        """Of the tensors in use that a trainer can send."""
        return {name: digest for name, digest in self._content.digests.items() if name in self._used}

    @cached_property
    def _content(self) -> _Content:
        if self._hashing is not None:
            self._hashing.join()
        stretches = self._stretches()

        def derive() -> bytes:
            return msgspec.json.encode(self._hash(stretches))

        key = "\n".join([_DIGESTS_VERSION, self._config, *(each.stamp for each in stretches.values())])
        entry = derive() if self.overlays else remembered("digest", key, derive, _MAX_REMEMBERED)
        content = msgspec.json.decode(entry, type=_Content)
        self._known = {each.stamp: content.digests[name] for name, each in stretches.items()}
        return content

    @cached_property
    def _config(self) -> str:
        if self._gguf:
            return ""  # its own bytes hold it
        older = [read_optional_json(self.folder / name) for name in OLDER_FILES]
        return "\n".join([self._settings, json.dumps(older, sort_keys=True)])

    def _stretches(self) -> dict[str, Stretch]:
        if self._gguf:
            return self._gguf_files()
        base = self._base or self  # a state dict may add a copy of tied weights, which is left out
        stretches = {
            name: self._stretch(name) for name in self._entries if name in base or name in self._used
        }
        for name, tensor in self._used.items():
            if isinstance(tensor, _Converted):
                form = base._stretch(name).form
                stretches[name] = stretches[name]._replace(stamp=tensor.identity, form=form)
        return stretches

    def _gguf_files(self) -> dict[str, Stretch]:
        from tokenloom._checkpoints.gguf.model import part_names

        used = {self._used[name].path for name in self._added if name in self._used}
        others = {tensor.path for name, tensor in self._gguf.items() if name not in self._added}
        parts = list(map(Path, part_names(str(self.folder))))
        paths = [*parts, *sorted((used | others) - set(parts))]  # the rest are `mmproj` files
        return {
            f"file {number}": Stretch(path, 0, path.stat().st_size, file_stamp(path))
            for number, path in enumerate(paths)
        }

    def _hash(self, stretches: dict[str, Stretch]) -> _Content:
        from tokenloom._checkpoints import content  # imports hashlib, which a later start can do without

        digests = {
            name: self._known[each.stamp] for name, each in stretches.items() if each.stamp in self._known
        }
        for name, tensor in self._used.items():
            if isinstance(tensor, _Converted) and name not in digests:
                digests[name] = content.digest_of_bytes(tensor.read().ravel().data)
        digests |= content.digests_of({name: stretches[name] for name in stretches.keys() - digests.keys()})
        self._check_stamps(stretches.values())
        listing = [[name, stretches[name].form, digests[name]] for name in sorted(digests)]
        return _Content(content.digest_of(json.dumps([self._config, listing]).encode()), digests)

    @cached_property
    def stored_names(self) -> list[str]:
        """What KV on a disk or a peer, and older batches, call the tensors in use.

        If there is an optional part, a second name is the one that these files have without it.
        """
        parts = [(), self._optional] if self._optional else [()]
        stamps = [self._stamp(without) for without in parts]
        if not self.by_content:
            return stamps
        key = " ".join(
            [
                _DIGESTS_VERSION,
                self._settings,
                self.identity(),
                *sorted(self._used),
                "|",
                *sorted(self._optional),
            ]
        )
        return remembered("digest", key, self._hash_in_use, _MAX_REMEMBERED).decode().split()[: len(parts)]

    def _hash_in_use(self) -> bytes:
        whole, text = (xxhash.xxh3_128(self._settings.encode()) for _ in range(2))
        for name, tensor in sorted(self._used.items()):
            for piece in f"\n{name} {tensor.dtype} {tensor.shape}\n".encode(), tensor.read().data:
                whole.update(piece)
                if self._optional and name not in self._optional:
                    text.update(piece)
        self._check_stamps()
        return f"{whole.hexdigest()} {text.hexdigest()}".encode()

    def _check_stamps(self, stretches: Iterable[Stretch] = ()) -> None:
        """What has been hashed must be what was loaded."""
        noted = [(each.path, each.stamp) for each in stretches]
        noted += [(tensor.path, tensor.identity) for tensor in self._used.values()]
        with contextlib.suppress(OSError):
            now = {path: file_stamp(path) for path in {path for path, _ in noted}}
            if all(now[path] in stamp for path, stamp in noted):
                return
        raise StartupError(f"The files in {self.folder} changed while they were read.")

    def _stamp(self, without: Collection[str] = ()) -> str:
        tensors = (tensor for name, tensor in self._used.items() if name not in without)
        stamps = [self._settings, *sorted(tensor.identity for tensor in tensors)]
        return xxhash.xxh3_128_hexdigest("\n".join(stamps).encode(errors="surrogateescape"))

    def successor(self, folder: Path, overlays: Sequence[Path]) -> "Revision":
        """It does not hash again what it shares with this one."""
        revision = Revision(folder, overlays, self.by_content)
        revision._known = self._known
        return revision

    def check_tensors(self, files: Mapping[str, Path], earlier: Sequence[Path]) -> None:
        """Raises `StartupError` for most of what would keep these tensors from replacing ours.

        The `earlier` files wait to be loaded too, and may hold the embeddings to which one of these is tied.
        """
        may_be_tied = any(name.endswith(_OUTPUT_WEIGHTS) for name in files)
        sent = Revision(self.folder, [*([*self.overlays, *earlier] if may_be_tied else ()), *files.values()])
        for name, tensor in self._used.items():
            sent.tensor(name, *tensor.shape)
        sent._check_names(files)
        sent._check_finite(sent._used.keys() & files)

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
            now, then = self._content.digests, old._content.digests
            others = fresh - set(changed)
            if any(now.get(name) != then.get(name) for name in others) or self._config != old._config:
                raise StartupError(
                    f"The files in {self.folder} have changed since they were loaded: update from disk first."
                )
        self._check_finite(fresh)
        self._check_files_at_rest()

    def _check_finite(self, names: Collection[str]) -> None:
        for name in sorted(names):
            if not (name.endswith(_LIMITS) or _is_finite(self._used[name])):
                raise StartupError(f"Tensor {name} holds a value that is NaN or infinite.")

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
