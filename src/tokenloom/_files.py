"""Reads text files as people save them: with a byte-order mark, as UTF-16, with CRLF."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import webencodings

from tokenloom._protocol.errors import StartupError

# A batch's output holds a digest of its input's lines, so how bad bytes read must not change.
_AS_SURROGATES = {"utf-8": "surrogateescape", "utf-16le": "surrogatepass", "utf-16be": "surrogatepass"}


def read_text(path: Path, kind: str = "file") -> str:
    """`kind` is what an error calls the file."""
    with _opened(path, kind) as file:
        text, _ = webencodings.decode(file.read(), "utf-8", "strict")
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)


def read_lines(path: Path, longest: int, kind: str = "file") -> Iterator[str]:
    """Holds one line at a time, cut just past `longest`. What is not text comes as lone surrogates."""
    with _opened(path, kind) as binary, as_text(binary) as file:
        while line := file.readline(longest + 2):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(longest)
            if line != "\ufeff":  # an empty file may hold a mark alone
                yield bare_line(line)[: longest + 1]


def bare_line(line: str) -> str:
    """Without its end, or a byte-order mark: in joined files, any line may begin with one."""
    return line.lstrip("\ufeff").removesuffix("\n")


def as_text(file: io.BufferedReader, errors: str | None = None) -> io.TextIOWrapper:
    """Pass its lines through `bare_line`. Without `errors`, what is not text comes as lone surrogates."""
    _, encoding = webencodings.decode(file.peek(), "utf-8")
    return io.TextIOWrapper(file, encoding.name, errors or _AS_SURROGATES[encoding.name])


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise StartupError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"The {kind} {path} is neither UTF-8 nor UTF-16 text.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(text := read_text(path))
        if "\\ud" in text or "\\uD" in text:
            json.dumps(content, ensure_ascii=False).encode()  # half of a surrogate pair would fail later
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
