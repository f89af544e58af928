"""Turns arguments that are written as tags or as keywords into JSON, while they are being written."""

from typing import Any

from tokenloom._frontend.chat.formats import CDATA, Parameters
from tokenloom._frontend.chat.markup import KEY, TYPE, fill
from tokenloom._frontend.chat.scanner import END, Reading, Scanner, visible_pieces
from tokenloom._frontend.chat.values import QUOTES, ParameterType, to_json, unescape

_ESCAPED = {char: to_json(char)[1:-1] for char in ('"', "\\", *map(chr, range(32)))}


class ParameterParser:
    """Appends to `output`. A string streams, and any other value is written when it is whole."""

    def __init__(self, text: Scanner, form: Parameters, call_tail: str, output: list[str]) -> None:
        self._text = text
        self._form = form
        self._call_end = "".join(visible_pieces(call_tail)[:1])
        self._output = output

    def read(self, schema: Any) -> Reading[None]:
        text, form, before = self._text, self._form, "{"
        while (yield from text.match(form.head)):
            key = text.slots[KEY].strip("\"'") if form.quote else text.slots[KEY]
            self._output.append(f"{before}{to_json(key)}: ")
            read_value = self._read_literal if form.quote else self._read_bare
            if not (yield from read_value(ParameterType(schema, key), fill(form.tail, {KEY: key}))):
                return
            yield from text.match(form.separator)
            text.held.clear()
            before = ", "
        yield from text.match(form.head, or_end=True)  # the reply may have broken off inside one
        self._output.append("{}" if before == "{" else "}")

    def _read_bare(self, kind: ParameterType, tail: str) -> Reading[bool]:
        """Returns whether the value ended before the reply did."""
        text, form = self._text, self._form
        yield from text.literal(form.head[len(form.head.rstrip()) :])
        says_string = TYPE in form.head and text.slots[TYPE] == form.type_words["string"]
        is_string = kind.is_plain_string or (says_string and kind.is_untyped)
        streams = is_string and not form.strips_values
        in_cdata = form.takes_cdata and (yield from text.literal(CDATA[0]))
        tail = CDATA[1] + tail if in_cdata else tail
        # White space belongs to the value, except for what the format itself puts before the tail.
        ends = dict.fromkeys((tail, tail.strip() or tail))
        value: list[str] = []
        self._output.append('"' if streams else "")
        while text.char != END:
            for end in ends:
                if text.char == end[0] and (yield from self._ends_value(end, "")):
                    whole = "".join(value).strip() if form.strips_values else "".join(value)
                    self._output.append('"' if streams else kind.bare_as_json(whole, says_string))
                    return True
            if streams:
                self._output.append(_ESCAPED.get(text.char, text.char))
            yield from text.take(value)
        self._output += [] if streams else value
        return False

    def _ends_value(self, end: str, then: str) -> Reading[bool]:
        """A value may hold its own end, so that counts only before more markup."""
        text, form, mark = self._text, self._form, self._text.mark()
        if not (yield from text.literal(end)):
            return False
        for following in form.separator + form.head, self._call_end:
            if (yield from text.peek(then + following, or_end=True)):
                return True
        text.rewind(mark)
        return False

    def _read_literal(self, kind: ParameterType, tail: str) -> Reading[bool]:
        text = self._text
        yield from text.skip_blanks()
        if "string" in kind.types and (quote := (yield from self._open_string())):
            self._output.append('"')
            if not (yield from self._stream_string(quote, tail)):
                return False
            self._output.append('"')
        else:
            lacks_quotes = kind.is_plain_string and self._form.quote in QUOTES and text.char not in "[{("
            written = yield from self._hold_words() if lacks_quotes else self._hold_literal(tail)
            if text.char == END:
                self._output.append(written)
                return False
            self._output.append(kind.literal_as_json(written, self._form.quote))
        yield from text.match(tail)
        return True

    def _open_string(self) -> Reading[str]:
        for quote in self._form.quote, *QUOTES:
            if (yield from self._text.literal(quote)):
                return quote
        return ""

    def _stream_string(self, quote: str, tail: str) -> Reading[bool]:
        text = self._text
        while text.char != END:
            # Templates that quote with apostrophes do not escape them, and neither do their models.
            is_ambiguous = quote == "'" or not self._form.escapes_quote
            if (yield from self._ends_value(quote, tail) if is_ambiguous else text.literal(quote)):
                return True
            read: list[str] = []
            while quote in QUOTES and text.char == "\\":  # a run, since a character may take two escapes
                yield from text.take(read)
                for _ in range({"u": 5, "U": 9, "x": 3}.get(text.char, 1)):
                    if text.char == END or (read[-1] != "\\" and not text.char.isalnum()):
                        break
                    yield from text.take(read)
            if read:
                self._output.append(to_json(unescape("".join(read)))[1:-1])
            else:
                self._output.append(_ESCAPED.get(text.char, text.char))
                yield from text.take(read)
        return False

    def _hold_words(self) -> Reading[str]:
        """Reads a string without quotes, up to the next parameter or the call's end."""
        text, form, start, depth = self._text, self._form, self._text.mark(), 0
        while text.char != END and (depth or not (yield from text.peek(form.tail or self._call_end))):
            mark = text.mark()
            if not depth and text.char == form.separator[:1]:
                is_next = (yield from text.match(form.separator)) and (yield from text.peek(form.head))
                text.rewind(mark)
                if is_next:
                    break
            yield from text.skip_blanks()
            if text.mark() == mark:
                depth = max(0, depth + (text.char == "(") - (text.char == ")"))
                yield from text.take(text.held)
        return "".join(text.held[start:])

    def _hold_literal(self, tail: str) -> Reading[str]:
        """Reads up to the comma or bracket that ends the value."""
        text, start, depth = self._text, self._text.mark(), 0
        stops = ",)]}" + (tail.strip() or self._form.separator.strip() or self._form.separator)[:1]
        while text.char != END:
            if quote := (yield from self._open_string()):
                while text.char != END and not (yield from text.literal(quote)):
                    if quote in QUOTES and text.char == "\\":
                        yield from text.take(text.held)
                    if text.char != END:
                        yield from text.take(text.held)
            elif depth == 0 and text.char in stops:
                break
            elif depth == 0 and text.mark() > start and text.held[-1] in "]}" and text.char.isalpha():
                break  # the comma before the next keyword is missing
            else:
                depth += (text.char in "([{") - (text.char in ")]}")
                yield from text.take(text.held)
        return "".join(text.held[start:])
