"""A batch's input and output.

The output is the only record of progress. Each of its lines begins with an id that holds the format's
version and digests of the input and the model, so a later run can tell its own file from any other.
A line also has a digest of the one that it answers, so that the lines which failed may be corrected.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash

from tokenloom._api.error_replies import openai_error
from tokenloom._cli.batch.lines import MAX_LINE_CHARACTERS
from tokenloom._files import read_lines
from tokenloom._protocol.errors import RequestError, StartupError

_VERSION = 1
_ID = re.compile(rb'\{"id":"batch_req_v(\d{1,9})_([0-9a-f]{16})_([0-9a-f]{16})_(\d{1,18})",')
_OPENING = b'{"id":"batch_req_v%d_' % _VERSION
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


def line_digest(line: str) -> str:
    return xxhash.xxh3_64_hexdigest(line.encode(errors="surrogatepass"))


class _Written(msgspec.Struct):
    error: dict[str, Any] | None
    line_digest: str | None = None  # the first release wrote none


class Output:
    """Construction checks what is there and changes none of it. Call `begin`, then `write` in order."""

    def __init__(self, path: Path, source: Input) -> None:
        self.path = path
        self.done = self.failed = 0
        self.corrected: set[int] = set()  # the numbers of failed lines that have changed since
        self._source = source
        self._prefix = f"batch_req_v{_VERSION}_{source.digest}_"
        self._model: str | None = None
        self._whole_bytes = self._last_number = 0
        self._rewrite: _Rewrite | None = None
        if path.exists() and path.samefile(source.path):
            raise StartupError(f"The output {path} is the input; choose another.")
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise StartupError(f"The output {path} must be a regular file, so that a run can be continued.")
        try:
            self._file: BinaryIO = path.open("a+b", buffering=0)
        except OSError as error:
            raise StartupError(f"Cannot open the output {path}: {error.strerror}.") from None
        try:
            _lock(self._file, path)
            self._scan()
        except BaseException:
            self._file.close()
            raise

    def unanswered(self) -> Iterator[tuple[int, str]]:
        corrected, last = set(self.corrected), self._last_number
        return (
            (number, line) for number, line in self._source.lines() if number > last or number in corrected
        )

    def begin(self, model_digest: str, *also_continued: str) -> None:
        if self._model not in (None, model_digest, *also_continued):
            raise StartupError(f"{self.path} was begun with another model or other settings: {_ADVICE}.")
        self._model = self._model or model_digest
        self._file.truncate(self._whole_bytes)  # drops a line that a kill cut short

    def write(self, number: int, digest: str, custom_id: str | int | None, answer: object) -> None:
        """`digest` is the `line_digest`, and `answer` is a handler's or a `RequestError`."""
        id, error, status = f"{self._prefix}{self._model}_{number}", None, 200
        if isinstance(answer, RequestError):
            status, answer = answer.status, openai_error(answer)
            detail = answer.error
            error = {"code": detail.type, "message": detail.message, "param": detail.param, "line": number}
        response = {"status_code": status, "request_id": id, "body": answer}
        record = {"id": id, "custom_id": custom_id, "line": number, "response": response, "error": error}
        line = msgspec.json.encode(record | {"line_digest": digest}) + b"\n"
        try:
            if number in self.corrected:
                self._replace(number, line)
            else:
                _write_all(self._file, line)
        except OSError as cause:
            raise StartupError(f"Cannot write {self.path}: {cause.strerror}; run again to go on.") from None
        self.done += 1
        self.failed += error is not None

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())
        if self._rewrite is not None:
            self._rewrite.abandon()

    def _replace(self, number: int, line: bytes) -> None:
        self._rewrite = self._rewrite or _Rewrite(self.path)
        self._rewrite.replace(number, line)
        self.corrected.remove(number)
        if not self.corrected:
            old, self._file, self._rewrite = self._file, self._rewrite.finish(), None
            old.close()

    def _scan(self) -> None:
        lines = self._source.lines()
        with self.path.open("rb") as file:
            while start := file.readline(256):  # another file's line may be of any length
                if not start.startswith(_OPENING):
                    # A power cut may leave zeros at the end.
                    torn = start.rstrip(b"\0") if self._whole_bytes else start
                    if _OPENING.startswith(torn) and not any(rest.strip(b"\0") for rest in file):
                        return
                    raise self._not_ours(start)
                record = start if start.endswith(b"\n") else start + file.readline()
                if not record.endswith(b"\n"):
                    return
                self._accept(record, *next(lines, (None, "")))

    def _accept(self, record: bytes, number: int | None, line: str) -> None:
        id = _ID.match(record)
        if not id or self._model not in (None, id[3].decode()):
            raise self._damaged()
        try:
            written = msgspec.json.decode(record, type=_Written)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._damaged() from None
        is_same_input = id[2].decode() == self._source.digest
        if int(id[4]) != number:
            raise self._damaged() if is_same_input else self._another_input(int(id[4]))
        if is_same_input or written.line_digest == line_digest(line):
            self.done += 1
            self.failed += written.error is not None
        elif written.error is not None:
            self.corrected.add(number)
        else:
            raise self._another_input(number if written.line_digest else None)
        self._model, self._last_number = id[3].decode(), number
        self._whole_bytes += len(record)

    def _another_input(self, number: int | None) -> StartupError:
        detail = (
            f", whose line {number} differs. Only lines that failed may change, in place" if number else ""
        )
        return StartupError(f"{self.path} was begun with another input{detail}: {_ADVICE}.")

    def _not_ours(self, start: bytes) -> StartupError:
        if self._whole_bytes:
            return self._damaged()
        if (id := _ID.match(start)) is None:
            return StartupError(f"{self.path} exists and is not a batch's output; choose another.")
        return StartupError(f"{self.path} was begun with version {int(id[1])} of the format: {_ADVICE}.")

    def _damaged(self) -> StartupError:
        number = self.done + len(self.corrected) + 1
        return StartupError(f"Line {number} of {self.path} is not as it was written: delete from there on.")


class _Rewrite:
    """A copy of the output with some lines replaced. It takes the output's place only once it is whole."""

    def __init__(self, output: Path) -> None:
        self._output = output.resolve()
        self._path = self._output.with_name(f".{self._output.name}.corrected")
        self._path.unlink(missing_ok=True)  # a killed run's
        self._old, self._new = self._output.open("rb"), self._path.open("xb", buffering=0)
        shutil.copymode(self._output, self._path)

    def replace(self, number: int, line: bytes) -> None:
        for record in self._old:
            if (id := _ID.match(record)) and int(id[4]) == number:
                break
            _write_all(self._new, record)
        _write_all(self._new, line)

    def finish(self) -> BinaryIO:
        """Returns the new output, locked and ready for further lines."""
        with self._old:
            for record in self._old:
                _write_all(self._new, record)
        os.fsync(self._new.fileno())
        _lock(self._new, self._output)
        self._path.replace(self._output)
        return self._new

    def abandon(self) -> None:
        with self._old, self._new, contextlib.suppress(OSError):
            self._path.unlink()


def _write_all(file: BinaryIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(f"Another run is writing {path}.") from None
    except OSError:
        pass  # some network file systems have no locks
