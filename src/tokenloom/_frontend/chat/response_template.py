"""Reads the formats that a checkpoint declares in the `response_template` of its tokenizer_config.json."""

import re
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import msgspec

from tokenloom._frontend.chat.formats import PYTHONIC, Parameters, ReasoningFormat, ToolFormat
from tokenloom._frontend.chat.markup import KEY, NAME, SLOTS, WORD

_VALUE = "\0"


class _Field(msgspec.Struct):
    open: str | list[str] = ""
    open_pattern: str = ""
    close: str | list[str] = ""
    close_pattern: str = ""
    content: str = "text"
    content_args: dict[str, Any] = {}
    repeats: bool = False
    transform: Any = None
    transform_each: bool = False

    def markers(self, slots: Mapping[str, str]) -> tuple[str, str]:
        def one(literal: str | list[str], pattern: str) -> str:
            return (
                _example(pattern, slots)
                if pattern
                else "".join(literal[:1] if isinstance(literal, list) else literal)
            )

        return one(self.open, self.open_pattern), one(self.close, self.close_pattern)


def declared_formats(declared: Any) -> tuple[ReasoningFormat | None, ToolFormat | None]:
    """What cannot be read counts as not declared."""
    formats: list[Any] = []
    for read, names in (
        (_reasoning, ("reasoning_content", "thinking", "reasoning")),
        (_tools, ("tool_calls",)),
    ):
        try:
            fields = declared["fields"]
            formats.append(read(msgspec.convert(fields[next(filter(fields.get, names), "")], _Field)))
        except (LookupError, TypeError, ValueError, AttributeError, ImportError, re.error):
            formats.append(None)
    return formats[0], formats[1]


def _reasoning(field: _Field) -> ReasoningFormat | None:
    opener, closer = (marker.strip() for marker in field.markers({}))
    return ReasoningFormat(opener, closer) if opener and closer and WORD not in opener + closer else None


def _tools(field: _Field) -> ToolFormat | None:
    function = field.transform.get("function") if isinstance(field.transform, dict) else None
    paths = function if isinstance(function, dict) else {}
    name, arguments = (str(paths.get(key, f"content.{key}")).strip("{}") for key in ("name", "arguments"))
    opener, closer = field.markers({name: NAME})
    options = field.content_args
    if field.content == "python-call-list":
        return replace(PYTHONIC, head=f"{opener}[{NAME}(", closer=f"]{closer}")
    if field.content == "json" and NAME not in opener:
        call = f'{{"{name.rpartition(".")[2]}": "{NAME}", "{arguments.rpartition(".")[2]}": '
        if field.transform_each or not field.repeats:
            return ToolFormat(head=f"{opener}[{call}", tail="}", next_head=f", {call}", closer=f"]{closer}")
        opener, closer = opener + call, "}" + closer
    parameters = None
    if field.content == "xml-inline":
        head, _, tail = _example(options["tag_pattern"], {"key": KEY, "value": _VALUE}).partition(_VALUE)
        if KEY not in head or not tail:
            return None
        parameters = Parameters(head=head, tail=tail, strips_values=True)
    elif field.content == "kv-lines":
        head = KEY + options.get("kv_sep", ":")
        parameters = Parameters(head=head, tail=options.get("line_sep") or "\n", strips_values=True)
    elif field.content != "json":
        return None
    elif options.get("unquoted_keys"):
        quote = options["string_delims"][0][0] if options.get("string_delims") else '"'
        parameters = Parameters(head=f"{KEY}:", separator=",", quote=quote)
        opener, closer = opener + "{", "}" + closer
    if NAME not in opener:
        return None
    return ToolFormat(
        head=opener, tail=closer, next_head=opener if field.repeats else None, parameters=parameters
    )


def _example(pattern: str, slots: Mapping[str, str]) -> str:
    """The shortest markup that a regular expression matches, with a slot for each named group in `slots`."""
    parsed = import_module("re._parser").parse(pattern)  # the module `re` has no public way to its trees
    groups = {number: slots[name] for name, number in parsed.state.groupdict.items() if name in slots}

    def spell(items: Any) -> str:
        text = ""
        for kind, value in items:
            match kind.name:
                case "LITERAL":
                    text += chr(value)
                case "SUBPATTERN":
                    text += groups.get(value[0]) or spell(value[3])
                case "BRANCH":
                    text += spell(value[1][0])
                case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                    once = spell(value[2])
                    text += once if once in SLOTS else once * value[0]
                case "IN" | "ANY" | "NOT_LITERAL":
                    text += " " if "CATEGORY_SPACE" in str(value) and "NEGATE" not in str(value) else WORD
        return text

    return spell(parsed)
