"""Tensors that were sent from memory, kept as files so that any worker can load them at any time."""

import contextlib
import itertools
import mmap
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from tokenloom._protocol.errors import RequestError

_MAX_HEADER_BYTES = 16 << 20  # enough for 100,000 tensors
_NOT_SAFETENSORS = "The body must be the bytes of a safetensors file; pickled tensors are never read."

_Size = Annotated[int, msgspec.Meta(ge=0)]


class RawTensor(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    data: memoryview


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def split_safetensors(content: bytes | mmap.mmap) -> Iterator[RawTensor]:
    length = int.from_bytes(content[:8], "little")
    if not 0 < length <= min(_MAX_HEADER_BYTES, len(content) - 8):
        raise RequestError(_NOT_SAFETENSORS)
    try:
        header = msgspec.json.decode(content[8 : 8 + length], type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        raise RequestError(_NOT_SAFETENSORS) from None
    data, taken = memoryview(content)[8 + length :], 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, end = entry.data_offsets
        if not taken <= first <= end <= len(data):
            raise RequestError(f"The safetensors body is cut short or damaged at tensor {name}.")
        taken = end
        yield RawTensor(name, entry.dtype, entry.shape, data[first:end])


class TensorStaging:
    """Each tensor has its own file, so that a replaced one can be deleted. Any thread may call it."""

    def __init__(self) -> None:
        self._folder: str | None = None
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._closed = False

    def write(self, tensors: Iterable[RawTensor]) -> dict[str, str]:
        """Writes all of the tensors or none, and returns each one's file by name."""
        files: dict[str, str] = {}
        try:
            folder = self._open()
            for name, dtype, shape, data in tensors:
                if name in files:
                    raise RequestError(f"Tensor {name} is given twice.")
                files[name] = os.path.join(folder, f"{next(self._numbers)}.safetensors")
                header = msgspec.json.encode({name: _Entry(dtype, shape, (0, data.nbytes))})
                header += b" " * (-len(header) % 8)  # aligns the data
                with open(files[name], "wb") as file:
                    file.writelines([len(header).to_bytes(8, "little"), header, data])
        except BaseException as error:
            self.remove(files.values())
            if isinstance(error, OSError):
                raise storage_error(error) from None
            raise
        return files

    def remove(self, files: Iterable[str]) -> None:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)
                self._cleanup_process.communicate(b"\n")
                self._folder = None

    def _open(self) -> str:
        with self._lock:
            if self._closed:
                raise RequestError("The engine has stopped.", 503)
            if self._folder is None:
                folder = tempfile.mkdtemp(prefix="tokenloom-tensors-")
                # Its input ends when this process does, however that ends.
                self._cleanup_process = subprocess.Popen(
                    ["/bin/sh", "-c", 'read line; rm -rf -- "$0"', folder],
                    stdin=subprocess.PIPE,
                    process_group=0,
                )
                self._folder = folder
            return self._folder


def storage_error(error: OSError) -> RequestError:
    return RequestError(f"The tensors cannot be stored in the temporary folder: {error.strerror}.", 507)
