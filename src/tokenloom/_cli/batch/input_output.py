"""A batch's input and output.

The output is the only record of progress. Each of its lines begins with an id that holds the format's
version and digests of the input and the model, so a later run can tell its own file from any other.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from tokenloom._api.error_replies import error_reply
from tokenloom._cli.batch.lines import MAX_LINE_CHARACTERS
from tokenloom._files import read_lines
from tokenloom._protocol.errors import RequestError, StartupError

_VERSION = 1
_ID = re.compile(rb'\{"id":"batch_req_v(\d{1,9})_([0-9a-f]{16})_([0-9a-f]{16})_(\d{1,18})",')
_ADVICE = "choose another output, or delete it to start again"


class Input:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise StartupError(f"The input {path} must be a regular file, because it is read more than once.")
        self.path = path
        self.count, self.digest = self._measure()
        if not self.count:
            raise StartupError(f"The input {path} holds no request.")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers in the file."""
        for number, line in enumerate(read_lines(self.path, MAX_LINE_CHARACTERS, "input"), 1):
            if line.strip():
                yield number, line

    def check_unchanged(self) -> None:
        if self._measure() != (self.count, self.digest):
            raise StartupError(f"The input {self.path} changed during the run, so the output may mix both.")

    def _measure(self) -> tuple[int, str]:
        count, digest = 0, xxhash.xxh3_64()
        for number, line in self.lines():
            count += 1
            digest.update(f"{number} {line}\n".encode(errors="surrogatepass"))
        return count, digest.hexdigest()


class _Written(msgspec.Struct):
    error: dict[str, Any] | None


class Output:
    """Construction checks what is there and changes none of it. Call `begin` before `write`."""

    def __init__(self, path: Path, source: Input) -> None:
        self.path = path
        self.done = self.failed = 0
        self._prefix = f"batch_req_v{_VERSION}_{source.digest}_"
        self._model: str | None = None
        self._whole_bytes = 0
        if path.exists() and path.samefile(source.path):
            raise StartupError(f"The output {path} is the input; choose another.")
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise StartupError(f"The output {path} must be a regular file, so that a run can be continued.")
        try:
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise StartupError(f"Cannot open the output {path}: {error.strerror}.") from None
        try:
            self._lock()
            self._scan(source)
        except BaseException:
            self._file.close()
            raise

    def begin(self, model_digest: str, *also_continued: str) -> None:
        if self._model not in (None, model_digest, *also_continued):
            raise StartupError(f"{self.path} was begun with another model or other settings: {_ADVICE}.")
        self._model = self._model or model_digest
        self._file.truncate(self._whole_bytes)  # drops a line that a kill cut short

    def write(self, number: int, custom_id: str | int | None, answer: object) -> None:
        """`answer` is a handler's, or a `RequestError`."""
        id, error, status = f"{self._prefix}{self._model}_{number}", None, 200
        if isinstance(answer, RequestError):
            status, answer = answer.status, error_reply(answer)
            detail = answer.error
            error = {"code": detail.type, "message": detail.message, "param": detail.param, "line": number}
        response = {"status_code": status, "request_id": id, "body": answer}
        record = {"id": id, "custom_id": custom_id, "line": number, "response": response, "error": error}
        rest = memoryview(msgspec.json.encode(record) + b"\n")
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as cause:
            raise StartupError(f"Cannot write {self.path}: {cause.strerror}; run again to go on.") from None
        self.done += 1
        self.failed += error is not None

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another run is writing {self.path}.") from None
        except OSError:
            pass  # some network file systems have no locks

    def _scan(self, source: Input) -> None:
        opening = b'{"id":"%b' % self._prefix.encode()
        numbers = (number for number, _ in source.lines())
        with self.path.open("rb") as file:
            while start := file.readline(256):  # another file's line may be of any length
                if not start.startswith(opening):
                    # A power cut may leave zeros at the end.
                    torn = start.rstrip(b"\0") if self.done else start
                    if opening.startswith(torn) and not any(rest.strip(b"\0") for rest in file):
                        return
                    raise self._not_ours(start)
                line = start if start.endswith(b"\n") else start + file.readline()
                if not line.endswith(b"\n"):
                    return
                self._accept(line, next(numbers, None))

    def _accept(self, line: bytes, number: int | None) -> None:
        id = _ID.match(line)
        if not id or int(id[4]) != number or self._model not in (None, id[3].decode()):
            raise self._damaged()
        try:
            self.failed += msgspec.json.decode(line, type=_Written).error is not None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._damaged() from None
        self._model = id[3].decode()
        self.done += 1
        self._whole_bytes += len(line)

    def _not_ours(self, start: bytes) -> StartupError:
        if self.done:
            return self._damaged()
        id = _ID.match(start)
        if id is None:
            return StartupError(f"{self.path} exists and is not a batch's output; choose another.")
        origin = "another input" if int(id[1]) == _VERSION else f"version {int(id[1])} of the format"
        return StartupError(f"{self.path} was begun with {origin}: {_ADVICE}.")

    def _damaged(self) -> StartupError:
        number = self.done + 1
        return StartupError(f"Line {number} of {self.path} is not as it was written: delete from there on.")
