"""Reads text files as people save them: with a byte-order mark, as UTF-16, with CRLF."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenloom._protocol.errors import StartupError


def read_text(path: Path, kind: str = "file") -> str:
    """`kind` is what an error calls the file."""
    with _opened(path, kind, strict=True) as file:
        return file.read()


def read_lines(path: Path, longest: int, kind: str = "file") -> Iterator[str]:
    """Holds one line at a time, cut just past `longest`. What is not text comes as lone surrogates."""
    with _opened(path, kind, strict=False) as file:
        while line := file.readline(longest + 2):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(longest)
            yield bare_line(line)[: longest + 1]


def bare_line(line: str) -> str:
    """Joined files keep their byte-order marks, so any line may begin with one."""
    return line.removeprefix("\ufeff").removesuffix("\n")


def as_text(file: io.BufferedReader, errors: str) -> io.TextIOWrapper:
    utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if utf16 and errors == "surrogateescape":  # which cannot stand for half of a pair
        errors = "surrogatepass"
    return io.TextIOWrapper(file, "utf-16" if utf16 else "utf-8-sig", errors)


@contextmanager
def _opened(path: Path, kind: str, strict: bool) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open("rb") as file, as_text(file, "strict" if strict else "surrogateescape") as text:
            yield text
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
