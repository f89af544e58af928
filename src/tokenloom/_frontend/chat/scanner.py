"""Reads text that arrives in pieces as if all of it were there. Each step is a generator that awaits it."""

from bisect import bisect_left
from collections.abc import Collection, Generator
from functools import lru_cache
from typing import TypeVar

from tokenloom._frontend.chat.markup import KEY, NAME, SLOTS, pieces

_Result = TypeVar("_Result")
Reading = Generator[None, str, _Result]  # is sent one character at a time

END = ""  # the character after the last
_LONGEST_SLOT = 256  # which bounds what a failed match reads twice


@lru_cache(256)
def visible_pieces(markup: str) -> tuple[str, ...]:
    return tuple(piece for piece in pieces(markup) if not piece.isspace())


class Scanner:
    def __init__(self, names: Collection[str]) -> None:
        self.char = END  # the next character, not yet consumed
        self.held: list[str] = []  # consumed, and not yet known to be content or a call
        self.slots: dict[str, str] = {}  # what each slot held when it last matched
        self._names = sorted(names)
        self._unread: list[str] = []  # last first

    def take(self, into: list[str]) -> Reading[None]:
        into.append(self.char)
        self.char = self._unread.pop() if self._unread else (yield)

    def mark(self) -> int:
        return len(self.held)

    def rewind(self, mark: int) -> None:
        if mark < len(self.held):
            self._unread += [self.char, *self.held[:mark:-1]]
            self.char = self.held[mark]
            del self.held[mark:]

    def skip_blanks(self) -> Reading[None]:
        while self.char.isspace():
            yield from self.take(self.held)

    def literal(self, text: str, *, or_end: bool = False) -> Reading[bool]:
        """Holds `text` if it comes next or, with `or_end`, if the reply ends inside it."""
        mark = self.mark()
        for expected in text:
            if self.char != expected:
                if or_end and self.char == END:
                    return True
                self.rewind(mark)
                return False
            yield from self.take(self.held)
        return True

    def match(self, markup: str, *, or_end: bool = False) -> Reading[bool]:
        """Like `literal`, but fills slots, and takes any white space before each piece."""
        mark = self.mark()
        for at, piece in enumerate(visible_pieces(markup)):
            yield from self.skip_blanks()
            if piece == NAME:
                found = yield from self._name()
            elif piece in SLOTS:
                found = yield from self._slot(piece, markup.partition(piece)[2][:1], is_first=at == 0)
            else:
                found = yield from self.literal(piece, or_end=or_end)
            if not found and not (or_end and self.char == END):
                self.rewind(mark)
                return False
        return True

    def peek(self, markup: str, *, or_end: bool = False) -> Reading[bool]:
        mark, slots = self.mark(), dict(self.slots)
        found = yield from self.match(markup, or_end=or_end)
        self.rewind(mark)
        self.slots = slots
        return found

    def json_value(self, into: list[str], quotes: str = '"') -> Reading[None]:
        """Consumes one JSON value, looking only at its strings and brackets."""
        depth, quote, escaped = 0, "", False
        while (char := self.char) != END:
            if quote:
                quote = quote if escaped or char != quote else ""
                escaped = not escaped and char == "\\"
            elif char in quotes:
                quote = char
            elif char in "{[":
                depth += 1
            elif depth == 0 and (char in ",}]" or char.isspace()):
                return
            elif char in "}]":
                depth -= 1
            yield from self.take(into)
            if depth == 0 and not quote and char in '"}]':
                return

    def _name(self) -> Reading[bool]:
        """The longest of the names that comes next."""
        start, read, name = self.mark(), "", None
        while self.char != END:
            at = bisect_left(self._names, read + self.char)
            if at == len(self._names) or not self._names[at].startswith(read + self.char):
                break
            read += self.char
            yield from self.take(self.held)
            if self._names[at] == read and not (self.char.isalnum() or self.char in ("_", "-")):
                name = read
        self.rewind(start + len(name or ""))
        if name is not None:
            self.slots[NAME] = name
        return name is not None

    def _slot(self, slot: str, stop: str, *, is_first: bool) -> Reading[bool]:
        """A key may be nearly any text, but one that no markup announces has no brackets."""
        start, not_in_key = self.mark(), "\n<>(){}," if is_first else "\n<>"
        while (char := self.char) != END and self.mark() - start < _LONGEST_SLOT:
            fits = char not in not_in_key if slot == KEY else char in "_-.:"
            if not char.isalnum() and (char == stop or not fits):
                break
            yield from self.take(self.held)
        self.slots[slot] = text = "".join(self.held[start:]).rstrip()
        return slot != KEY or (bool(text) and not text.startswith("/"))
