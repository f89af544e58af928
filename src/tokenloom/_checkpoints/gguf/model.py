"""One model's GGUF file, or its split set, as far as the headers tell."""

import os
import re
import stat
import struct
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from tokenloom._checkpoints.folder import file_stamp
from tokenloom._checkpoints.gguf.header import MAX_ENTRIES, Array, Entry, Header, parse_header
from tokenloom._protocol.errors import StartupError

SPLIT_ENDING = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf$)")
_MAX_FACTORS = 4096
_REQUIRED: Any = object()


class Part(NamedTuple):
    path: Path
    header: Header
    stamp: str = ""  # differs whenever the file may


class GgufModel:
    """The first part holds the metadata."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self.tensors: dict[str, Entry] = {}
        self.part_of: dict[str, Part] = {}
        for index, part in enumerate(parts):
            metadata, tensors = part.header
            if not index:
                self.path, self.stamp, self._metadata = part.path, part.stamp, metadata
                self._check_name()
            if metadata.get("split.no", 0) != index or not self.tensors.keys().isdisjoint(tensors):
                raise StartupError(
                    f"{part.path} is not part {index + 1} of the split set of {self.path.name}."
                )
            self.tensors |= tensors
            self.part_of |= dict.fromkeys(tensors, part._replace(header=Header({}, tensors)))
            if len(self.tensors) > MAX_ENTRIES:
                self.damaged(f"its split set has more than {MAX_ENTRIES:,} tensors")
        if (count := self.get("split.tensors.count", int, len(self.tensors))) != len(self.tensors):
            self.damaged(f"its split set has {len(self.tensors):,} of {count:,} tensors")

    def _check_name(self) -> None:
        if (count := self.get("split.count", int, 1) or 1) != len(part_names(self.path.name)):
            raise StartupError(
                f"{self.path} says that its model is in {count} file{'' if count == 1 else 's'}, and its "
                "name does not; a split set is named NAME-00001-of-0000N.gguf and so on."
            )

    def __contains__(self, key: str) -> bool:
        return key in self._metadata

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if key not in self._metadata:
            return self.damaged(f"it has no {key}") if default is _REQUIRED else default
        value = self._metadata[key]
        try:
            return msgspec.convert(value.items() if isinstance(value, Array) else value, kind)
        except UnicodeDecodeError:
            self.damaged(f"a string in {key} is not UTF-8")
        except msgspec.ValidationError as error:
            raise StartupError(f"The {key} of {self.path} is not supported: {error}.") from None

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            self.damaged(f"it has no tensor {name}")
        return self.tensors[name].shape

    def factors(self, name: str) -> list[float]:
        """A short float32 tensor that stands for a setting."""
        entry = self.tensors[name]
        if entry.type.name != "F32" or len(entry.shape) != 1 or entry.shape[0] > _MAX_FACTORS:
            self.damaged(f"tensor {name} is not a short list of F32")
        with self.part_of[name].path.open("rb") as file:
            file.seek(entry.offset)
            factors = list(struct.unpack(f"<{entry.shape[0]}f", file.read(entry.size)))
        if not all(0 < factor < float("inf") for factor in factors):
            self.damaged(f"tensor {name} holds a factor that is not a positive number")
        return factors

    def damaged(self, reason: str) -> NoReturn:
        raise StartupError(f"{self.path} is damaged: {reason}.") from None


def part_names(name: str) -> list[str]:
    """The files of the split set that this one belongs to, or else itself."""
    if not (split := SPLIT_ENDING.search(name)):
        return [name]
    return [f"{name[: split.start()]}-{n + 1:05}-of-{split[1]}.gguf" for n in range(int(split[1]))]


def open_gguf(path: Path) -> GgufModel:
    """The headers are parsed once in a process, for as long as the files stay as they are."""
    stamps = []
    try:
        for part in map(Path, part_names(str(path))):
            if not stat.S_ISREG(part.stat().st_mode):
                raise StartupError(f"{part} is not a regular file.")
            stamps.append((part, file_stamp(part)))
        return _open(tuple(stamps))
    except OSError as error:
        name = error.filename or path
        role = "" if Path(name) == path else f", which is in the split set of {path.name}"
        raise StartupError(f"Cannot read {name}{role}: {error.strerror}.") from None


@lru_cache(maxsize=3)  # a model, its projector and its draft model
def _open(stamps: tuple[tuple[Path, str], ...]) -> GgufModel:
    return GgufModel(_read_part(path, stamp) for path, stamp in stamps)


def _read_part(path: Path, stamp: str) -> Part:
    with path.open("rb") as file:
        return Part(path, parse_header(file.read, os.fstat(file.fileno()).st_size, str(path)), stamp)
