"""Picks tool calls out of a reply while it is being written."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from tokenloom._frontend.chat.formats import OBJECT_HEAD, ToolFormat
from tokenloom._frontend.chat.markup import NAME, SLOTS
from tokenloom._frontend.chat.parameter_parser import ParameterParser
from tokenloom._frontend.chat.scanner import END, Reading, Scanner, visible_pieces
from tokenloom._frontend.chat.values import python_as_json

_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up


class ToolCallPiece(msgspec.Struct):
    """Part of call number `index`. Its first piece has the id and the name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class _Head(NamedTuple):
    """A way for a call to begin."""

    form: ToolFormat
    markup: str
    keys: tuple[str, str] | None  # of the name and the arguments, if a JSON object follows the markup

    @classmethod
    def of(cls, form: ToolFormat, head: str) -> "_Head":
        if form.parameters is None and (found := OBJECT_HEAD.search(head)):
            markup = head[: found.start()].strip()
            return cls(form, markup.removesuffix("[") or markup, (found[1], found[2]))
        return cls(form, head.strip(), None)

    @property
    def only_at_start(self) -> bool:
        return not self.markup or self.markup[0] in SLOTS


class ToolCallParser:
    """The cost is linear in the text, and the result does not depend on how it is cut.

    Text that may be a call is held until it names a known function. From then on it is a call, and its
    arguments stream out. If it turns out to be anything else, it is released as content.
    """

    def __init__(
        self,
        tool_format: ToolFormat,
        names: Collection[str],
        *,
        parallel: bool,
        schemas: Mapping[str, Any] | None = None,
        other_formats: Sequence[ToolFormat] = (),
    ) -> None:
        self._format = tool_format
        self._heads = [_Head.of(form, head) for form in (tool_format, *other_formats) for head in form.heads]
        self._first_chars = {head.markup[0] for head in self._heads if not head.only_at_start}
        self._names = names
        self._schemas = schemas or {}
        self._parallel = parallel
        self.calls = 0
        self.plain_length = 0  # of the content before the first call
        self._text = Scanner(names)
        self._blanks: list[str] = []  # white space before what is held; dropped next to a call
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
            self._reader.send(END)
        self._flush_arguments()
        content, pieces = "".join(self._content), self._pieces
        self._content, self._pieces = [], []
        return content, pieces if self._parallel else [piece for piece in pieces if piece.index == 0]

    def _read_reply(self) -> Reading[None]:
        text = self._text
        text.char = yield
        while text.char != END:
            if text.char.isspace():
                yield from text.take(self._blanks)
            elif (self._has_content and text.char not in self._first_chars) or not (
                yield from self._read_calls()
            ):
                self._release(text.char)
                yield from text.take([])
        if not self.calls:
            self._content += self._blanks
        yield

    def _read_calls(self) -> Reading[bool]:
        """Reads a run of calls, or an object that turns out to be none. Returns whether it read anything."""
        calls = self.calls
        for head in self._heads:
            if not (head.only_at_start and self._has_content) and (yield from self._read_call(head)):
                break
        else:
            return False
        while self.calls > calls:
            calls = self.calls
            self._text.held.clear()
            yield from self._read_after_call(head)
        self._release("".join(self._text.held))
        self._text.held.clear()
        return True

    def _read_after_call(self, first: _Head) -> Reading[None]:
        """Reads markup up to and through the next call. A model may leave any of the markup out."""
        form, text = first.form, self._text
        heads = [_Head.of(form, form.next_head)] if form.next_head else []
        tail = re.sub(r"^[^{}]*\}", "", form.tail) if first.keys else form.tail
        if first.keys:
            heads += [_Head(form, separator, first.keys) for separator in (",", ";", "")]
            tail = "]" + tail
        left = visible_pieces(tail + form.closer + form.turn_end)
        while True:
            for head in heads:
                if (yield from self._read_call(head)):
                    return
            for at, piece in enumerate(left):
                if (yield from text.match(piece, or_end=True)) and text.held:
                    text.held.clear()
                    left, heads = left[at + 1 :], heads[: bool(form.next_head)]
                    break
            else:
                return

    def _read_call(self, head: _Head) -> Reading[bool]:
        """Returns whether it read anything: a call, or an object that is then held."""
        text, mark = self._text, self._text.mark()
        if not (yield from text.match(head.markup)):
            return False
        if head.keys:
            if head.markup:
                yield from text.match("[")
            if (yield from text.match("{")):
                yield from self._read_object(head.keys)
                return True
        elif head.form.parameters:
            if (yield from self._has_parameters(head.form)):
                name = self._begin_call(text.slots[NAME])
                parser = ParameterParser(text, head.form.parameters, head.form.tail, self._arguments)
                yield from parser.read(self._schemas.get(name))
                return True
        else:
            yield from text.skip_blanks()
            if text.char == "{" or (text.char == END and not head.only_at_start):
                self._begin_call(text.slots[NAME])
                yield from text.json_value(self._arguments)
                return True
        text.rewind(mark)
        return False

    def _has_parameters(self, form: ToolFormat) -> Reading[bool]:
        """Whether a parameter or the call's end comes next."""
        assert form.parameters
        for markup in "".join(visible_pieces(form.tail)[:1]), form.parameters.head:
            if (yield from self._text.peek(markup, or_end=True)):
                return True
        return False

    def _read_object(self, keys: tuple[str, str]) -> Reading[None]:
        """Reads the members of `{"name": ..., "arguments": ...}`, in any order."""
        text = self._text
        is_call = has_arguments = False
        held_arguments = ""
        has_member = True
        while has_member:
            key = _string((yield from self._hold_value()))
            if key is None or not (yield from text.match(":")):
                break
            yield from text.skip_blanks()
            wants_arguments = key in (keys[1], *_ARGUMENT_KEYS) and not has_arguments
            has_arguments |= wants_arguments
            if wants_arguments and self._format.takes_python and (yield from text.peek("{'")):
                held_arguments = python_as_json((yield from self._hold_value("'")))
            elif wants_arguments and is_call and text.char == "{":
                yield from text.json_value(self._arguments)
            elif wants_arguments:
                held_arguments = _as_arguments((yield from self._hold_value()))
            elif key == keys[0] and not is_call:
                name = _string((yield from self._hold_value()))
                if name is None or name not in self._names:
                    return
                self._begin_call(name)
                is_call = True
            else:
                yield from self._hold_value()
            has_member = yield from text.match(",")
        is_whole = yield from text.match("}")
        if is_call:
            self._arguments.append(held_arguments or ("{}" if is_whole and not has_arguments else ""))

    def _hold_value(self, other_quote: str = "") -> Reading[str]:
        text = self._text
        yield from text.skip_blanks()
        start = text.mark()
        yield from text.json_value(text.held, '"' + other_quote)
        return "".join(text.held[start:])

    def _begin_call(self, name: str) -> str:
        self._flush_arguments()
        self._pieces.append(ToolCallPiece(self.calls, self._format.new_call_id(), name))
        self.calls += 1
        self._blanks.clear()
        return name

    def _flush_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            if not self._pieces:
                self._pieces.append(ToolCallPiece(self.calls - 1))
            self._pieces[-1].arguments += arguments
        self._arguments.clear()

    def _release(self, content: str) -> None:
        if content:
            if not self.calls:
                self.plain_length += len(self._blanks) + len(content)
            if self._has_content or not self.calls:
                self._content += self._blanks
            self._content.append(content)
            self._has_content = True
            self._blanks.clear()


def _string(json_text: str) -> str | None:
    try:
        return msgspec.json.decode(json_text, type=str)
    except msgspec.DecodeError:
        return None


def _as_arguments(json_text: str) -> str:
    """Some models write null for no arguments, or wrap the arguments in a string."""
    return "{}" if json_text in ("null", '""') else _string(json_text) or json_text
