"""Reads a model's markup off what its template renders for made-up replies."""

import json
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenloom._frontend.chat.formats import CDATA, Parameters, ReasoningFormat, TextFormat, ToolFormat
from tokenloom._frontend.chat.markup import (
    ID,
    INDEX,
    KEY,
    NAME,
    TAG,
    TYPE,
    pieces,
    shared_end,
    shared_start,
)
from tokenloom._frontend.chat.template import CallSpelling, RunawayTemplate, Template
from tokenloom._frontend.chat.tool_parser import ToolCallParser
from tokenloom._protocol.errors import RequestError

_QUESTION, _ANSWER, _THOUGHT, _VALUE = "probequestion", "probeanswer", "probethought", "probevalue"
_NUMBER = 4242
_NAMES, _IDS, _KEYS = ("probenamea", "probenameb"), ("probeida0", "probeidb0"), ("probekeya", "probekeyb")
_SAMPLES = {
    "integer": _NUMBER,
    "number": 0.5,
    "boolean": True,
    "null": None,
    "array": [1],
    "object": {"a": 1},
}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Probes.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": "Text."} for key in _KEYS},
                "required": list(_KEYS),
            },
        },
    }
    for name in _NAMES
]
_JSON_ARGUMENTS = r"\{\s*" + r"\s*,\s*".join([rf'"{KEY}"\s*:\s*"{_VALUE}"'] * 2) + r"\s*\}"
_NAME_LAST = re.compile(rf'("\w+"\s*:\s*{_JSON_ARGUMENTS})(\s*,[^{{}}]*?)("\w+"\s*:\s*"{NAME}")')


class Probe:
    """Every method raises `RunawayTemplate` if the template does."""

    def __init__(self, template: Template, reasoning: ReasoningFormat | None) -> None:
        """`reasoning` is the format of thoughts, if that is known already."""
        self._template = template
        self._opening = self._render(None)
        self.reasoning = reasoning or self._reasoning_format()

    @cached_property
    def spelling(self) -> CallSpelling:
        spellings = [CallSpelling(null, text) for text in (False, True) for null in (False, True)]
        return next((one for one in spellings if _VALUE in self._render(_message(1, one))), spellings[0])

    def lists_tools(self) -> bool:
        return _NAMES[0] in self._render(None, whole=True)

    def renders_calls(self) -> bool:
        return _VALUE in self._calls(1)

    def is_read_by(self, form: ToolFormat, value: Any = _VALUE) -> bool:
        """Whether what the template renders for a call is read back as that call."""
        parser = ToolCallParser(form, _NAMES, parallel=True)
        _, calls = parser.feed(self._calls(1, value), True)
        try:
            read = [(call.name, json.loads(call.arguments)) for call in calls]
        except ValueError:
            return False
        return read == [(_NAMES[0], dict.fromkeys(_KEYS, value))]

    def text_format(self) -> TextFormat:
        opener, found, ending = self._reply({"content": _ANSWER}).partition(_ANSWER)
        if not found or not TAG.search(opener):
            return TextFormat()
        endings = [ending[: tag.end()] for tag in TAG.finditer(_leading_tags(ending))]
        closer = ending.removesuffix(shared_end(ending, self._calls(1)))
        if closer in ("", ending):  # the last tag ends the turn
            closer = "".join(endings[-2:-1])
        return TextFormat(opener, closer, tuple(endings))

    def tool_format(self) -> ToolFormat | None:
        """None unless the format reads back what the template renders."""
        if len(parts := self._around_json(self._calls(2) or self._calls(1))) > 1:
            form = self._format(parts, None, self._around_json(self._calls(1, content=_ANSWER))[0])
            return form if self.is_read_by(form) else None
        if found := self._parameters():
            parameters, head, tail = found

            def around(text: str) -> list[str]:
                inner = re.escape(head + _VALUE + tail)
                return re.split(f"{inner}{re.escape(parameters.separator)}{inner}", _with_slots(text))

            parts = around(self._calls(2) or self._calls(1))
            if len(parts) > 1:
                if not parameters.tail:  # Python's keywords, whose template may forget quotes or commas
                    quote, separator = parameters.quote or '"', parameters.separator or ", "
                    parameters = replace(parameters, quote=quote, separator=separator)
                form = self._format(parts, parameters, around(self._calls(1, content=_ANSWER))[0])
                return form if self.is_read_by(form) else None
        return None

    def _format(self, parts: list[str], parameters: Parameters | None, with_text: str) -> ToolFormat:
        """`parts` stand before, between and after the arguments of one call or two."""
        head, *between, ending = parts
        head = head.lstrip() if head.lstrip()[:1] in "<[{" else head
        tail = shared_start(between[0], ending) if between else self._before_turn_end(ending)
        closer = self._before_turn_end(ending[len(tail) :]) if between else ""
        next_head = between[0][len(tail) :] if between else None
        after_text = with_text.partition(_ANSWER)[2]
        first = next(
            (n for n in (0, 1) if str(n) in pieces(head) and str(n + 1) in pieces(next_head or "")), 0
        )
        if str(first + 1) in pieces(next_head or ""):
            head, after_text = _with_index(head, first), _with_index(after_text, first)
            next_head = _with_index(next_head or "", first + 1)
        others = [self.reasoning.bridge + head] if self.reasoning and self.reasoning.bridge else []
        if (last_tag := head.rfind("<", 0, head.rfind(NAME))) > 0:  # models leave outer tags out
            others.append(head[last_tag:])
        return ToolFormat(
            head=head,
            tail=tail,
            next_head=next_head if next_head and NAME in next_head else None,
            closer=closer,
            parameters=parameters,
            head_after_text=after_text if NAME in after_text and after_text.strip() != head.strip() else None,
            other_heads=tuple(others),
            turn_end=_leading_tags(ending[len(tail + closer) :]),
            takes_python=self._model_spelling != self.spelling,
            first_index=first,
        )

    def _before_turn_end(self, ending: str) -> str:
        after_text = self._reply({"content": _ANSWER}).partition(_ANSWER)[2].rstrip()
        ending = ending.rstrip()
        turn_end = shared_end(ending, after_text)
        if not turn_end and TAG.search(after_text):  # calls end the turn with a tag of their own
            turn_end = "".join(TAG.findall(ending)[-1:])
        ending = ending.removesuffix(turn_end)
        for stop in filter(None, [self._template.end_token, *TAG.findall(turn_end)[-1:]]):
            ending = ending.partition(stop)[0]
        return ending.rstrip()

    @staticmethod
    def _around_json(text: str) -> list[str]:
        return re.split(_JSON_ARGUMENTS, _NAME_LAST.sub(r"\3\2\1", _with_slots(text)))

    def _parameters(self) -> tuple[Parameters, str, str] | None:
        """The format, and what stands before and after a string."""
        string, number = self._around_value(_VALUE), self._around_value(_NUMBER)
        if not string or not number:
            return None
        head, tail, separator = string
        form = Parameters(head=head, tail=tail, separator=separator)
        quote = head.removeprefix(number[0])
        if head.startswith(number[0]) and quote and tail == quote + number[1]:
            form = replace(form, head=number[0], tail=number[1], quote=quote)
        elif head != number[0]:
            before, after = shared_start(head, number[0]), shared_end(head, number[0])
            word = re.compile(re.escape(before) + r"(\w*)" + re.escape(after))
            found = {
                kind: word.search(_with_slots(self._calls(1, sample)))
                for kind, sample in {"string": _VALUE, **_SAMPLES}.items()
            }
            words = {kind: match[1] for kind, match in found.items() if match}
            form = replace(form, head=before + TYPE + after, type_words=words)
        has_end = form.quote or form.tail or form.separator.strip() == ","
        if not has_end or (TYPE in form.head and "string" not in form.type_words):
            return None
        if form.quote == '"':
            quoting = f'{_VALUE}"{_VALUE}'
            form = replace(form, escapes_quote=quoting not in self._calls(1, quoting))
        backwards = self._reply(_message(1, self.spelling, keys=_KEYS[::-1]))
        is_sorted = backwards.find(_KEYS[0]) < backwards.find(_KEYS[1])
        return replace(form, takes_cdata=CDATA[0] in self._calls(1, "<\n"), are_sorted=is_sorted), head, tail

    def _around_value(self, value: object) -> tuple[str, str, str] | None:
        """What stands before a parameter's value, after it, and between two parameters."""
        parts = _with_slots(self._calls(1, value)).split(str(value))
        if len(parts) != 3 or KEY not in (head := shared_end(parts[0].rpartition(NAME)[2], parts[1])):
            return None
        rest = parts[1].removesuffix(head)
        tail = shared_start(rest, parts[2])
        return head, tail, rest[len(tail) :]

    def _reasoning_format(self) -> ReasoningFormat | None:
        thought = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _THOUGHT)
        plain = self._render({"content": _ANSWER})
        for message, without, answer in (
            ({"content": _ANSWER}, plain, _ANSWER),
            (_message(1, self.spelling), self._render(_message(1, self.spelling)), _NAMES[0]),
        ):
            before, found, after = self._render(message | thought, enable_thinking=True).partition(_THOUGHT)
            if not found or answer not in after or not (tag := TAG.search(after.partition(answer)[0])):
                continue
            no_thought = self._render(None, enable_thinking=False, thinking=False)
            start = min(map(self._turn_start, (before, no_thought, without)), key=len)
            opener = before[len(start) :].strip() or self._opening[len(start) :].strip()
            if not opener:  # every turn opens a thought
                opener = "".join(TAG.findall(before)[-1:])
                if not before.rstrip().endswith(opener):
                    continue
            closer, rest = after[: tag.end()].strip(), after[tag.end() :].partition(answer)[0]
            body = without.removeprefix(self._turn_start(without)).partition(answer)[0]
            bridge = rest.removesuffix(body.rpartition(closer)[2] if opener in body else body)
            if opener and opener != closer:
                return ReasoningFormat(opener, closer, bridge=bridge if TAG.search(bridge) else "")
        return None

    @cached_property
    def _model_spelling(self) -> CallSpelling:
        """A template that prints the object as Python does was written for JSON text."""
        prints_python = f"{{'{_KEYS[0]}': " in self._render(_message(1, self.spelling))
        return self.spelling._replace(text_arguments=True) if prints_python else self.spelling

    def _calls(self, count: int, value: object = _VALUE, content: str = "") -> str:
        message = _message(count, self._model_spelling, value)
        return self._reply(message | ({"content": content} if content else {}))

    def _reply(self, message: dict[str, Any]) -> str:
        """What the model would write for this message, after any thought."""
        text = self._render(message)
        text = text.removeprefix(self._turn_start(text))
        if form := self.reasoning:
            before, closer, after = text.partition(form.closer)
            if closer and "probe" not in before:
                return after.removeprefix(form.bridge)
            return text.lstrip().removeprefix(form.opener) if text.lstrip().startswith(form.opener) else text
        return text

    def _turn_start(self, text: str) -> str:
        """As much of the generation prompt as the text begins with."""
        return self._opening if text.startswith(self._opening) else shared_start(text, self._opening)

    def _render(self, reply: dict[str, Any] | None, *, whole: bool = False, **variables: Any) -> str:
        """What follows the question, or nothing if the template refuses."""
        messages = [
            {"role": "user", "content": _QUESTION},
            *([{"role": "assistant", **reply}] if reply else []),
        ]
        for tools in _TOOLS, None:
            try:
                text = self._template.render(
                    messages, {"tools": tools, "add_generation_prompt": reply is None, **variables}
                )
            except RunawayTemplate:
                raise
            except RequestError:
                continue
            return text if whole else text.rpartition(_QUESTION)[2]
        return ""


def _message(
    count: int, spelling: CallSpelling, value: object = _VALUE, keys: tuple[str, ...] = _KEYS
) -> dict[str, Any]:
    arguments = dict.fromkeys(keys, value)
    given = json.dumps(arguments) if spelling.text_arguments else arguments
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": given}}
        for id, name in zip(_IDS[:count], _NAMES, strict=False)
    ]
    return {"tool_calls": calls} | ({"content": None} if spelling.null_content else {})


def _with_slots(text: str) -> str:
    for words, slot in (_NAMES, NAME), (_IDS, ID), (_KEYS, KEY):
        text = re.sub("|".join(words), slot, text)
    return text


def _with_index(head: str, index: int) -> str:
    return "".join(INDEX if piece == str(index) else piece for piece in pieces(head))


def _leading_tags(text: str) -> str:
    """Some templates go on with prose after a turn's end."""
    found = re.match(rf"(?:\s*\w*(?:{TAG.pattern}))*", text)
    return found[0] if found else ""
