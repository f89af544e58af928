"""Picks tool calls out of a reply while it is being written."""

from collections.abc import Collection, Generator
from typing import TypeVar

import msgspec

from tokenloom._frontend.chat.formats import CALL_ID_MARKER, ToolFormat

_Result = TypeVar("_Result")
_Reading = Generator[None, str, _Result]  # is sent one character at a time

_END = ""  # the character after the last
_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up


class ToolCallPiece(msgspec.Struct):
    """Part of call number `index`. Its first piece has the id and the name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class ToolCallParser:
    """Reads each character once, so the cost is linear and the result does not depend on the cuts.

    Text that may be a call is held until it names a known function. From then on it is a call, and its
    arguments stream out as written. If it turns out to be anything else, it is released as content.
    """

    def __init__(self, tool_format: ToolFormat, names: Collection[str], *, parallel: bool) -> None:
        self._format = tool_format
        self._names = names
        self._parallel = parallel
        self._calls = 0
        self._char = _END  # the next character, not yet consumed
        self._held: list[str] = []  # consumed, and not yet known to be content or a call
        self._blanks: list[str] = []  # white space before `_held`; dropped next to a call
        self._has_content = False
        self._content: list[str] = []
        self._pieces: list[ToolCallPiece] = []
        self._arguments: list[str] = []  # of the latest call, not yet in a piece
        self._reader = self._read_reply()
        next(self._reader)

    def feed(self, text: str, final: bool) -> tuple[str, list[ToolCallPiece]]:
        """Returns the new content and the new pieces of calls."""
        for char in text:
            self._reader.send(char)
        if final:
            self._reader.send(_END)
        self._flush_arguments()
        content, pieces = "".join(self._content), self._pieces
        self._content, self._pieces = [], []
        return content, pieces if self._parallel else [piece for piece in pieces if piece.index == 0]

    def _read_reply(self) -> _Reading[None]:
        self._char = yield
        opener = self._format.opener
        while self._char != _END:
            if self._char.isspace():
                yield from self._take(self._blanks)
            elif self._char == opener[0]:
                if (yield from self._match(opener)):
                    yield from self._read_run()
            elif self._char == "{" and self._format.opener_is_optional and not self._has_content:
                yield from self._read_run()
            else:
                self._held.append(self._char)
                self._release()
                self._char = yield
            self._release()
        if not self._calls:
            self._content += self._blanks
        yield

    def _read_run(self) -> _Reading[None]:
        """Reads the calls after an opener. What is held afterwards is not part of any."""
        yield from self._skip_blanks()
        if self._char == "[":
            yield from self._take(self._held)
            yield from self._skip_blanks()
        is_call = yield from (self._read_object() if self._char == "{" else self._read_name_first())
        while is_call and (yield from self._read_separator()):
            yield from self._skip_blanks()
            is_call = yield from self._read_object()

    def _read_separator(self) -> _Reading[bool]:
        """Reads what follows a call. Returns whether it announces another."""
        self._held.clear()
        while self._char.isspace():
            yield from self._take(self._blanks)
        if self._char in (",", ";"):
            yield from self._take(self._held)
            return True
        if (yield from self._match(self._format.closer or "]")) or self._char == _END:
            self._held.clear()
            self._blanks.clear()
            return False
        # A model may leave the closer out, and the next opener can begin as the closer does.
        begun, opener = "".join(self._held), self._format.opener
        return bool(begun) and opener.startswith(begun) and (yield from self._match(opener[len(begun) :]))

    def _read_object(self) -> _Reading[bool]:
        """Reads `{"name": ..., "arguments": ...}`, in either order. Returns whether it was a call."""
        is_call = has_arguments = False
        held_arguments = ""
        has_member = yield from self._match("{")
        while has_member:
            key = _string((yield from self._hold_value()))
            yield from self._skip_blanks()
            if key is None or not (yield from self._match(":")):
                break
            yield from self._skip_blanks()
            wants_arguments = key in _ARGUMENT_KEYS and not has_arguments
            has_arguments |= wants_arguments
            if wants_arguments and is_call and self._char == "{":
                yield from self._read_value(self._arguments)
            elif wants_arguments:
                held_arguments = _as_arguments((yield from self._hold_value()))
            elif key == "name" and not is_call:
                name = _string((yield from self._hold_value()))
                if name is None or name not in self._names:
                    return False
                self._begin_call(name)
                is_call = True
            else:
                yield from self._hold_value()
            yield from self._skip_blanks()
            has_member = yield from self._match(",")
        is_whole = yield from self._match("}")
        if is_call:
            self._arguments.append(held_arguments or ("{}" if is_whole and not has_arguments else ""))
        return is_call

    def _read_name_first(self) -> _Reading[bool]:
        """Reads `name[ARGS]{...}`. Returns whether it was a call."""
        marker = self._format.arguments_marker
        if not marker:
            return False
        start = len(self._held)
        while self._char not in ("{", _END) and not self._char.isspace():
            yield from self._take(self._held)
        head = "".join(self._held[start:])
        name = head.removesuffix(marker).partition(CALL_ID_MARKER)[0]
        if not head.endswith(marker) or name not in self._names:
            return False
        self._begin_call(name)
        yield from self._skip_blanks()
        yield from self._read_value(self._arguments)
        return True

    def _hold_value(self) -> _Reading[str]:
        yield from self._skip_blanks()
        start = len(self._held)
        yield from self._read_value(self._held)
        return "".join(self._held[start:])

    def _read_value(self, into: list[str]) -> _Reading[None]:
        """Consumes one JSON value, looking only at its strings and brackets."""
        depth, in_string, escaped = 0, False, False
        while (char := self._char) != _END:
            if in_string:
                in_string = escaped or char != '"'
                escaped = not escaped and char == "\\"
            elif char == '"':
                in_string = True
            elif char in "{[":
                depth += 1
            elif depth == 0 and (char in ",}]" or char.isspace()):
                return
            elif char in "}]":
                depth -= 1
            into.append(char)
            self._char = yield
            if depth == 0 and not in_string and char in '"}]':
                return

    def _match(self, literal: str) -> _Reading[bool]:
        """Holds as much of `literal` as comes next. Returns whether all of it did."""
        for expected in literal:
            if self._char != expected:
                return False
            yield from self._take(self._held)
        return True

    def _skip_blanks(self) -> _Reading[None]:
        while self._char.isspace():
            yield from self._take(self._held)

    def _take(self, into: list[str]) -> _Reading[None]:
        into.append(self._char)
        self._char = yield

    def _begin_call(self, name: str) -> None:
        self._flush_arguments()
        self._pieces.append(ToolCallPiece(self._calls, self._format.new_call_id(), name))
        self._calls += 1
        self._blanks.clear()

    def _flush_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            if not self._pieces:
                self._pieces.append(ToolCallPiece(self._calls - 1))
            self._pieces[-1].arguments += arguments
        self._arguments.clear()

    def _release(self) -> None:
        if self._held:
            if self._has_content or not self._calls:
                self._content += self._blanks
            self._content += self._held
            self._has_content = True
            self._blanks.clear()
            self._held.clear()


def _string(json_text: str) -> str | None:
    try:
        return msgspec.json.decode(json_text, type=str)
    except msgspec.DecodeError:
        return None


def _as_arguments(json_text: str) -> str:
    """Some models write null for no arguments, or wrap the arguments in a string."""
    return "{}" if json_text in ("null", '""') else _string(json_text) or json_text
