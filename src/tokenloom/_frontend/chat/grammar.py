"""Writes the Lark grammars, in llguidance's dialect, that hold a reply to its tools or its schema.

llguidance's lexer never backtracks, so markup that follows other markup is joined to it in one literal.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenloom._frontend.chat.conversation import Function
from tokenloom._frontend.chat.formats import Parameters, ReasoningFormat, TextFormat, ToolFormat
from tokenloom._frontend.chat.markup import ID, INDEX, KEY, SLOTS, TYPE, WORD
from tokenloom._frontend.chat.values import QUOTES, alternatives, is_quoted, own_types, referenced
from tokenloom._frontend.requests.schemas import enforceable, with_real_dates
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.json_spacing import JSON_SPACING
from tokenloom._protocol.worker import Grammar

_ANY_TEXT = "/(?s:.*)/"
_PUNCTUATION = re.compile(r"[^\w\s▁]")
_REFERENCE = re.compile(r'(?<!\\)"\$ref": ("#(?:[^"\\]|\\.)*")')
_SLOT_PATTERNS = {ID: "/[A-Za-z0-9_]{1,32}/", INDEX: "/[0-9]{1,4}/", KEY: "/[A-Za-z0-9_]{1,64}/"}
_SLOT_PATTERNS |= {WORD: "/[A-Za-z0-9_]{1,32}/?"}
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
# These relate an object's properties to each other, which rules for single parameters cannot.
_WHOLE_OBJECT_KEYWORDS = {
    "$ref", "allOf", "const", "enum", "maxProperties", "minProperties", "oneOf", "patternProperties",
}  # fmt: skip
_ROOT_KEYWORDS = {"$defs", "$id", "$schema", "definitions"}
_ITEM_KEYWORDS = {"const", "enum", "maxItems", "minItems", "prefixItems", "allOf", "$ref"}
_DEEPEST_LITERAL = 4  # below this, a value is written as JSON
_MOST_CHARACTERS = 16 << 20  # of all the rules that are written, repeated ones too


class GrammarWriter:
    """Each method adds the rules that it needs, and returns an expression to build others from."""

    def __init__(self, added_token_ids: Mapping[str, int]) -> None:
        # White space and words are spelled like any text, even where a checkpoint has added tokens for them.
        self._added_token_ids = {
            token: id
            for token, id in added_token_ids.items()
            if len(token) > 2 and _PUNCTUATION.search(token)
        }
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._split: dict[str, list[str]] = {}
        self._tokens = sorted(self._added_token_ids, key=len, reverse=True)
        self._function: Function | None = None  # whose arguments are being written
        self._values: dict[tuple[str, int], str] = {}  # its schemas that have a rule, at each depth
        self._characters = 0
        self.relaxed: set[str] = set()

    def finish(self, start: str) -> Grammar:
        return Grammar("lark", "\n".join([f"start: {start}", *self._rules]))

    def json(self, schema: Any) -> str:
        if isinstance(schema, dict):
            schema = {**schema, "x-guidance": JSON_SPACING}
        return self._rule(f"%json {with_real_dates(json.dumps(schema))}")

    def reasoning(self, form: ReasoningFormat) -> str:
        after = self.markup(form.bridge) if form.bridge else "/\\n\\n?/?"
        return f"{self._text_through(form.closer)} {after}"

    def optional_reasoning(self, form: ReasoningFormat, *, before_text: bool) -> str:
        """Free text can spell an opener, but does not match one that holds a token."""
        if before_text and not any(part in self._added_token_ids for part in self._parts(form.opener)):
            return ""
        opener = self.markup(form.opener)
        if form.opener[0].isalnum():  # a word follows the prompt's last one after a space
            opener = f"({opener} | {self.markup(' ' + form.opener)})"
        return f"({opener} {self.reasoning(form)})?"

    def framed(self, answer: str, text: TextFormat) -> str:
        return f"{self.markup(text.opener)} {answer} " + (
            f"({self.markup(text.closer)})?" if text.closer else ""
        )

    def calls(self, form: ToolFormat, functions: Sequence[Function], *, parallel: bool) -> str:
        return self._calls(form, form.head, functions, parallel)

    def text_or_calls(
        self, form: ToolFormat, text: TextFormat, functions: Sequence[Function], *, parallel: bool
    ) -> str:
        """Free text in which any call is well formed."""
        if form.opener_is_optional:
            opener = f"{self.markup(form.opener)}?" if form.opener else ""
            return f"(/\\s*[^{{\\s](?s:.*)/ | {opener} {self._calls(form, form.head, functions, parallel)})"
        if form.opener == "[":  # which announces a call only at the start, since prose is full of it
            return f"(/\\s*[^\\[\\s](?s:.*)/ | {self._calls(form, form.head, functions, parallel)})"
        if text.opener:
            ends = [self.markup(text.closer)] if text.closer else []
            if form.head_after_text:
                ends.append(self._calls(form, form.head_after_text, functions, parallel))
            end = f"({' | '.join(ends)})?" if ends else ""
            calls = self._calls(form, form.head, functions, parallel)
            return f"({self.markup(text.opener)} {_ANY_TEXT} {end} | {calls})"
        head = next((head for head in form.heads if form.opener and form.opener in head), None)
        if head is None:
            return f"({_ANY_TEXT} | {self._calls(form, form.head, functions, parallel)})"
        calls = self._calls(form, head.partition(form.opener)[2], functions, parallel)
        return f"({_ANY_TEXT} | {self._text_through(form.opener)} {calls})"

    def markup(self, text: str) -> str:
        """A marker that has a token of its own is that token: no spelling of it would match the token."""
        return " ".join(
            f"<[{self._added_token_ids[part]}]>"
            if part in self._added_token_ids
            else _SLOT_PATTERNS.get(part) or _literal(part)
            for part in self._parts(text)
        )

    def _calls(self, form: ToolFormat, head: str, functions: Sequence[Function], parallel: bool) -> str:
        arguments = {function.name: self._arguments(form, function) for function in functions}

        def call(head: str) -> str:
            options = [f"{self.markup(form.name_in(head, name))} {rule}" for name, rule in arguments.items()]
            return f"{self._rule(' | '.join(options))} {self.markup(form.tail)}"

        more = f"({call(form.next_head)})*" if parallel and form.next_head else ""
        return f"{call(head)} {more} {self.markup(form.closer)}"

    def _arguments(self, form: ToolFormat, function: Function) -> str:
        self._function, self._values = function, {}
        try:
            schema, relaxed = enforceable(_arguments_schema(function), strict=bool(function.strict))
        except RequestError as error:
            raise RequestError(
                f"The tool {function.name!r} is refused. {error}", error.status, "tools"
            ) from None
        self.relaxed.update(relaxed)
        if form.parameters is None:
            return self.json(schema)
        options = []
        for whole in alternatives(schema, schema):
            self._relax(whole.keys() & _WHOLE_OBJECT_KEYWORDS)
            options.append(self._members(form.parameters, whole, schema, 0))
        return self._rule(" | ".join(options))

    def _members(self, form: Parameters, schema: dict[str, Any], root: dict[str, Any], depth: int) -> str:
        """The listed parameters, in order. Others are allowed only where none is listed."""
        others = schema.get("additionalProperties", True)
        required = [key for key in schema.get("required", []) if isinstance(key, str)]
        listed = {key: one for key, one in schema.get("properties", {}).items() if one is not False}
        listed |= {key: others for key in required if key not in listed}
        if not listed and others is not False and KEY not in form.tail:
            member = self._member(form, KEY, others, root, depth)
            return f"({member('')} ({member(form.separator)})*)?"
        first = later = '""'  # what may come from here on, if no member has come yet, and if one has
        for key in reversed(sorted(listed) if form.are_sorted else listed):
            member = self._member(form, key, listed[key], root, depth)
            optional = key not in required
            first = self._rule(f"{member('')} {later}" + (f" | {first}" if optional else ""))
            later = self._rule(f"{member(form.separator)} {later}" + (f" | {later}" if optional else ""))
        return first

    def _member(
        self, form: Parameters, key: str, schema: Any, root: dict[str, Any], depth: int
    ) -> Callable[[str], str]:
        """A function from what stands before the member to its expression."""
        tail = form.tail.replace(KEY, key)
        values = []  # each is a JSON type, what opens the value, and the rest
        for one in alternatives(schema, root):
            types = own_types(one)
            if "string" in types and form.quote not in QUOTES and not is_quoted(one):
                values.append(("string", form.quote, self._string(one, form.quote + tail)))
                if not (types := types - {"string"}):
                    continue
                one = _narrowed(one, types)
            kind = min(types) if len(types) == 1 else "object"
            if (known := (json.dumps(one), depth)) not in self._values:
                self._values[known] = self._rule(self._value(form, one, root, depth))
            values.append((kind, "", f"{self._values[known]} {self.markup(tail)}"))

        def member(before: str) -> str:
            heads = [form.head.replace(TYPE, form.type_words.get(kind, "")) for kind, _, _ in values]
            options = [
                f"{self.markup(before + head.replace(KEY, key))} {self.markup(opener)} {rest}"
                for head, (_, opener, rest) in zip(heads, values, strict=True)
            ]
            return self._rule(" | ".join(options))

        return member

    def _string(self, schema: dict[str, Any], end: str) -> str:
        """A string that is not escaped, and the markup that ends it."""
        options = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(options, list):
            return self._rule(" | ".join(self.markup(one + end) for one in options if isinstance(one, str)))
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        count = f"{{{least},{'' if most is None else int(most)}}}" if least or most is not None else "*"
        return self._text_through(end, f"(?s:.{count})")

    def _value(self, form: Parameters, schema: dict[str, Any], root: dict[str, Any], depth: int) -> str:
        """JSON, except that a format with a quote of its own keeps it inside plain arrays and objects."""
        types = own_types(schema)
        if form.quote and form.quote not in QUOTES and depth < _DEEPEST_LITERAL:
            inner = Parameters(head=f"{KEY}:", separator=",", quote=form.quote, are_sorted=form.are_sorted)
            if (
                types == {"object"}
                and schema.get("properties")
                and not schema.keys() & _WHOLE_OBJECT_KEYWORDS
            ):
                return f'"{{" {self._members(inner, schema, root, depth + 1)} "}}"'
            if types == {"array"} and not schema.keys() & _ITEM_KEYWORDS:
                item_form = Parameters(head="", quote=form.quote, are_sorted=form.are_sorted)
                item = self._member(item_form, "", schema.get("items", True), root, depth + 1)("")
                return f'"[" ({item} ("," {item})*)? "]"'
        return self.json(_standing_alone(schema, root))

    def _relax(self, keywords: set[str]) -> None:
        assert self._function
        if keywords and self._function.strict:
            message = (
                f"The strict tool {self._function.name!r} has {min(keywords)} at the top of its parameters"
            )
            raise RequestError(f"{message}, which this model's tool format cannot enforce.", param="tools")
        self.relaxed |= keywords

    def _text_through(self, marker: str, text: str = "(?s:.*)") -> str:
        first, *rest = self._parts(marker)
        if first in self._added_token_ids:
            return f"/{text}/ {self.markup(marker)}"
        escaped = re.escape(first).replace("/", "\\/").replace("\\\n", "\\n").replace("\\ ", " ")
        if rest:
            return f"/{text}{escaped}/ {self.markup(''.join(rest))}"
        return self._rule(f"/{text}{escaped}/", "[lazy]")

    def _parts(self, text: str) -> list[str]:
        if text not in self._split:
            tokens = [re.escape(token) for token in self._tokens if token in text]
            self._split[text] = list(filter(None, re.split(f"({'|'.join([*tokens, *SLOTS])})", text)))
        return self._split[text]

    def _rule(self, body: str, options: str = "") -> str:
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise RequestError("The tools' schemas are too large to enforce.", param="tools")
        if (options, body) not in self._names:
            name = self._names[options, body] = f"rule{len(self._rules)}"
            self._rules.append(f"{name}{options}: {body}")
        return self._names[options, body]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _narrowed(schema: dict[str, Any], types: frozenset[str]) -> dict[str, Any]:
    return schema | {"type": sorted(types - {"integer"} if "number" in types else types)}


def _standing_alone(schema: dict[str, Any], root: dict[str, Any]) -> Any:
    """A part of a schema, with `$defs` of its own for all that it refers to."""
    names: dict[str, str] = {}
    left: list[str] = []

    def rename(reference: re.Match[str]) -> str:
        if (path := json.loads(reference[1])) not in names:
            names[path] = f"d{len(names)}"
            left.append(path)
        return f'"$ref": "#/$defs/{names[path]}"'

    def copy(part: Any) -> Any:
        if isinstance(part, dict):
            part = {key: value for key, value in part.items() if key not in _ROOT_KEYWORDS}
        return json.loads(_REFERENCE.sub(rename, json.dumps(part)))

    alone = copy(schema)
    for path in left:
        alone.setdefault("$defs", {})[names[path]] = copy(referenced(path, root))
    return alone


def _arguments_schema(function: Function) -> dict[str, Any]:
    """A function takes the parameters that it lists and no others, unless its schema says more."""
    schema = {"type": "object", **(function.parameters or {})}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not (schema.keys() <= _PLAIN_OBJECT_KEYS and isinstance(listed, dict) and isinstance(required, list)):
        return schema
    lists_all = all(isinstance(name, str) and name in listed for name in required)
    return {**schema, "additionalProperties": False} if lists_all else schema
