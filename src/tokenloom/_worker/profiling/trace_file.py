"""One trace, in Chrome's JSON format."""

import contextlib
import gzip
import os
from pathlib import Path

import msgspec

from tokenloom._backends.profiling import Event


class TraceFile:
    """The file is written step by step, so it takes no memory, and it gets its name once it is whole."""

    def __init__(self, path: Path, process_name: str) -> None:
        self.path = path
        self.steps = 0
        self._partial = path.with_name(f"{path.name}.partial")
        self._pid = os.getpid()
        self._file = gzip.GzipFile(self._partial, "xb", compresslevel=1)
        name = {"ph": "M", "name": "process_name", "pid": self._pid, "args": {"name": process_name}}
        self._file.write(b'{"traceEvents":[' + msgspec.json.encode(name))

    def write(self, events: list[Event]) -> None:
        for event in events:
            event["pid"] = self._pid
        self._file.write(b",\n" + msgspec.json.encode(events)[1:-1])

    def finish(self) -> None:
        self._file.write(b"]}\n")
        self._file.close()
        self._partial.rename(self.path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            self._partial.unlink()
