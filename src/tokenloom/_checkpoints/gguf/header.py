"""Parses the start of a GGUF file: its metadata and its table of tensors.

The gguf package's reader takes seconds over a vocabulary and trusts every count, so this one is ours. It
refuses whatever is past the limits below, which are several times what any published model needs.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from tokenloom._protocol.errors import StartupError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_ITEMS = 1 << 22  # of all arrays together
_MAX_NAME_BYTES = 256
_MAX_AXES = 4
_CHUNK_BYTES = 1 << 20

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class TensorType(NamedTuple):
    name: str
    weights: int  # in a block
    size: int  # of a block


TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
    41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),
}
WIDENED_BITS = (
    dict.fromkeys(("IQ3_S", "IQ3_XXS", "IQ2_XXS", "IQ1_S"), 9.25)
    | dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ1_M", "NVFP4"), 10.5)
    | {"TQ1_0": 4.15625, "TQ2_0": 4.15625, "Q1_0": 4.3125, "Q2_0": 4.625}
)
"""What a weight takes in memory, for the types that have no kernels of their own."""

_OTHER_TYPES = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"} | {
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
}


class Entry(NamedTuple):
    type: TensorType
    shape: tuple[int, ...]  # outermost first, as numpy has it
    offset: int  # in the file

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.type.weights * self.type.size


@dataclass(frozen=True)
class Array:
    """Stays as bytes until it is asked for, since a worker needs little of the vocabulary."""

    kind: int
    count: int
    data: bytes

    def items(self) -> list[Any]:
        """Raises `UnicodeDecodeError`."""
        if self.kind != _STRING:
            return list(struct.unpack(f"<{self.count}{_NUMBERS[self.kind]}", self.data))
        data, length_at, strings, end = self.data, _LENGTH.unpack_from, [], 0
        for _ in range(self.count):
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode())
        return strings


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Entry]


def parse_header(read: Callable[[int], bytes], size: int, title: str) -> Header:
    """`read` gives the next bytes of a file of `size` bytes, which errors call `title`."""
    return _Parser(read, size, title).parse()


class _Parser:
    def __init__(self, read: Callable[[int], bytes], size: int, title: str) -> None:
        self._read, self._size, self._title = read, size, title
        self._data = bytearray()
        self._at = 0
        self._items = 0

    def parse(self) -> Header:
        if self._size < len(MAGIC) or self._take(len(MAGIC)) != MAGIC:
            raise StartupError(f"{self._title} is not a GGUF file (a Git LFS pointer, perhaps).")
        if (version := self._number("I")) not in (2, 3):
            kind = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise StartupError(f"{self._title} is {kind}; only little-endian versions 2 and 3 can be read.")
        tensor_count, key_count = self._count("tensors"), self._count("keys")
        metadata = self._named(key_count, self._value)
        tensors = self._named(tensor_count, self._entry)

        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            self._damaged("its general.alignment is not a power of two")
        start = -(-self._at // alignment) * alignment
        tensors = {name: entry._replace(offset=start + entry.offset) for name, entry in tensors.items()}
        self._check_places(tensors, alignment)
        return Header(metadata, tensors)

    def _check_places(self, tensors: dict[str, Entry], alignment: int) -> None:
        places = sorted((entry.offset, entry.offset + entry.size, name) for name, entry in tensors.items())
        for start, _, name in places:
            if start % alignment:
                self._damaged(f"tensor {name!r} is not aligned")
        for (_, end, name), (start, _, later) in pairwise(places):
            if end > start:
                self._damaged(f"tensors {name!r} and {later!r} overlap")
        if places and (needed := places[-1][1]) > self._size:
            raise StartupError(f"{self._title} is truncated: it has {self._size:,} of {needed:,} bytes.")

    def _named(self, count: int, parse: Callable[[str], Any]) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            if (length := self._number("Q")) > _MAX_NAME_BYTES:
                self._damaged(f"it has a name of {length:,} bytes")
            name = self._text(length, "a name")
            if name in found:
                self._damaged(f"it has {name!r} twice")
            found[name] = parse(name)
        return found

    def _value(self, key: str) -> Any:
        kind = self._number("I")
        if kind == _STRING:
            return self._text(self._number("Q"), repr(key))
        if kind == _ARRAY:
            return self._array(key)
        if kind not in _NUMBERS:
            self._damaged(f"{key!r} has the unknown type {kind}")
        number = self._number(_NUMBERS[kind])
        return _as_written(number) if _NUMBERS[kind] == "f" else number

    def _array(self, key: str) -> Array:
        kind, count = self._number("I"), self._number("Q")
        if kind != _STRING and kind not in _NUMBERS:
            self._damaged(f"{key!r} is an array of neither numbers nor strings")
        self._items += count
        if self._items > _MAX_ITEMS:
            self._damaged(f"with the {count:,} of {key!r}, its arrays have more than {_MAX_ITEMS:,} items")
        if kind != _STRING:
            return Array(kind, count, self._take(count * struct.calcsize(f"<{_NUMBERS[kind]}")))
        data, length_at, end, held = self._data, _LENGTH.unpack_from, self._at, 0
        for _ in range(count):
            if end + 8 > held:
                held = self._hold(end + 8)
            end += 8 + length_at(data, end)[0]
        return Array(kind, count, self._take(end - self._at))

    def _entry(self, name: str) -> Entry:
        if not 1 <= (axes := self._number("I")) <= _MAX_AXES:
            self._damaged(f"tensor {name!r} has {axes:,} axes")
        *sizes, kind, offset = struct.unpack(f"<{axes}QIQ", self._take(8 * axes + 12))
        if kind not in TYPES:
            raise StartupError(
                f"Tensor {name!r} in {self._title} is of type {_OTHER_TYPES.get(kind, kind)}, which is not "
                f"supported; tokenloom reads {', '.join(each.name for each in TYPES.values())}."
            )
        entry = Entry(TYPES[kind], tuple(reversed(sizes)), offset)
        if not all(sizes) or sizes[0] % entry.type.weights:
            self._damaged(f"tensor {name!r} has the shape {entry.shape}, which {entry.type.name} cannot have")
        return entry

    def _count(self, what: str) -> int:
        count: int = self._number("Q")
        if count > MAX_ENTRIES:
            self._damaged(f"it claims {count:,} {what}, and the limit is {MAX_ENTRIES:,}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _text(self, length: int, what: str) -> str:
        try:
            return self._take(length).decode()
        except UnicodeDecodeError:
            self._damaged(f"{what} is not UTF-8")

    def _take(self, length: int) -> bytes:
        start, self._at = self._at, self._at + length
        self._hold(self._at)
        return bytes(memoryview(self._data)[start : self._at])

    def _hold(self, end: int) -> int:
        """Reads at least up to `end`, and returns how far it has read."""
        if end > MAX_HEADER_BYTES:
            self._damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        while len(self._data) < end:
            if not (chunk := self._read(_CHUNK_BYTES)):
                raise StartupError(f"{self._title} is truncated: it ends inside its header.")
            self._data += chunk
        return len(self._data)

    def _damaged(self, reason: str) -> NoReturn:
        raise StartupError(f"{self._title} is damaged: {reason}.") from None


def _as_written(number: float) -> float:
    """The short decimal that a float32 was rounded from: a temperature of 0.6, not of 0.60000002."""
    short = float(f"{number:.6g}")
    return short if struct.pack("<f", short) == struct.pack("<f", number) else number
