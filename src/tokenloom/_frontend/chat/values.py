"""Arguments that are not written as JSON: their literals, and the types that a tool's schema gives them."""

import json
import re
from typing import Any
from urllib.parse import unquote

from tokenloom._frontend.requests.limits import MAX_JSON_DEPTH, load_shallow

ALL_TYPES = frozenset(("string", "number", "integer", "boolean", "null", "array", "object"))
QUOTES = ('"', "'")

_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", "'": "'", '"': '"'}
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_QUOTED = r'"(?:[^"\\]|\\.)*+"' + r"|'(?:[^'\\]|\\.)*+'"
_NUMBER = re.compile(r"-?[0-9][0-9.eE+-]*")
_MOST_SCHEMAS = 256  # that one value's type is looked for in


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def to_json(value: Any) -> str:
    """Half of a surrogate pair, which an escape can spell, is no text that a reply could hold."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def write_literal(value: Any, quote: str) -> str:
    """With a quote of its own, a format leaves keys bare and escapes nothing."""
    if not quote or quote in QUOTES:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_literal(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_literal(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def unescape(text: str) -> str:
    def plain(escape: re.Match[str]) -> str:
        code = escape[0]
        return chr(int(code[2:], 16)) if len(code) > 2 else _ESCAPES.get(code[1], code)

    return _ESCAPE.sub(plain, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _read_literal(text: str, quote: str = "") -> tuple[Any, str]:
    """Reads JSON, Python's spelling of it, or that of `write_literal`. Raises ValueError.

    Returns the value, and JSON for it in which numbers are as they were written.
    """
    own = re.escape(quote) if quote and quote not in QUOTES else "(?!)"
    token = re.compile(
        rf"{own}(?P<own>.*?){own}|(?P<quoted>{_QUOTED})|(?P<mark>[\[\](){{}},:])"
        rf"|(?P<word>[^\s\[\](){{}},:][^\[\](){{}},:]*+)(?P<colon>:)?",
        re.DOTALL,
    )

    def as_json(match: re.Match[str]) -> str:
        if match["own"] is not None:
            return to_json(match["own"])
        if match["quoted"]:
            return to_json(unescape(match["quoted"][1:-1]))
        if match["mark"]:
            return {"(": "[", ")": "]"}.get(match["mark"], match["mark"])
        word = match["word"].rstrip()
        if match["colon"]:
            return to_json(word) + ":"
        if word in _CONSTANTS:
            return json.dumps(_CONSTANTS[word])
        if not _NUMBER.fullmatch(word):
            raise ValueError(f"{word} is not a JSON number")
        return word

    written = token.sub(as_json, text).strip()
    return load_shallow(written), written


def python_as_json(text: str) -> str:
    """What is cut short or malformed stays as it is."""
    try:
        return _read_literal(text)[1]
    except ValueError:
        return text


def referenced(path: str, root: Any) -> Any:
    """What a local `$ref` points to, or None."""
    for step in unquote(path).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def resolved(schema: Any, root: Any) -> dict[str, Any]:
    """The schema, with what a local `$ref` or a lone `allOf` at its top points to."""
    for _ in range(MAX_JSON_DEPTH):
        if not isinstance(schema, dict):
            break
        path, parts = schema.get("$ref"), schema.get("allOf")
        if isinstance(path, str) and path.startswith("#"):
            keyword, target = "$ref", referenced(path, root)
        elif isinstance(parts, list) and len(parts) == 1:
            keyword, target = "allOf", parts[0]
        else:
            return schema
        if not isinstance(target, dict):
            return schema
        schema = target | {key: value for key, value in schema.items() if key != keyword}
    return {}


def alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schemas, each without `anyOf` and `oneOf`, of which a value must fit one."""
    found: list[dict[str, Any]] = []
    left = [schema]
    for _ in range(_MOST_SCHEMAS):
        if not left:
            return found
        one = resolved(left.pop(), root)
        keyword = "anyOf" if "anyOf" in one else "oneOf"
        if isinstance(branches := one.get(keyword), list) and branches:
            shared = {key: value for key, value in one.items() if key != keyword}
            left += [_merged(shared, resolved(branch, root)) for branch in branches[::-1]]
        else:
            found.append(one)
    return [resolved(schema, root)]


def _merged(outer: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    merged = outer | inner
    if isinstance(outer.get("required"), list) and isinstance(inner.get("required"), list):
        merged["required"] = outer["required"] + inner["required"]
    if isinstance(outer.get("properties"), dict) and isinstance(inner.get("properties"), dict):
        merged["properties"] = outer["properties"] | inner["properties"]
    return merged


def own_types(schema: dict[str, Any]) -> frozenset[str]:
    """Of one of the `alternatives`."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return frozenset(map(type_of, values))
    named = schema.get("type")
    listed = ALL_TYPES.intersection(map(str, named if isinstance(named, list) else [named]))
    return listed or ALL_TYPES


def is_quoted(schema: dict[str, Any]) -> bool:
    """Whether a grammar can hold a string to this schema only as JSON, even where strings are bare."""
    return any(keyword in schema for keyword in ("pattern", "format", "allOf", "anyOf", "oneOf", "$ref"))


class ParameterType:
    """What a function's schema says of one parameter."""

    def __init__(self, parameters: Any, key: str) -> None:
        schemas = []
        for whole in alternatives(parameters, parameters):
            listed = whole.get("properties")
            if isinstance(listed, dict) and key in listed:
                schemas += alternatives(listed[key], parameters)
        schemas = schemas or alternatives(
            resolved(parameters, parameters).get("additionalProperties"), parameters
        )
        self.types = frozenset[str]().union(*map(own_types, schemas))
        self._may_be_quoted = any(map(is_quoted, schemas))
        self.is_plain_string = self.types == {"string"} and not self._may_be_quoted
        self.is_untyped = self.types == ALL_TYPES

    def bare_as_json(self, text: str, says_string: bool = False) -> str:
        """JSON for the value that `text` stands for. What fits no allowed type is kept as a string."""
        try:
            value, written = _read_literal(text)
        except ValueError:
            return to_json(text)
        kind = type_of(value)
        if kind == "string":
            return written if self._may_be_quoted else to_json(text)
        fits = kind in self.types or (kind == "integer" and "number" in self.types)
        return written if (fits and not says_string) or "string" not in self.types else to_json(text)

    def literal_as_json(self, text: str, quote: str) -> str:
        """For a value that was written with a type of its own, which models get wrong."""
        try:
            value, written = _read_literal(text, quote)
        except ValueError:
            return to_json(text.strip())
        if isinstance(value, str):
            return written if "string" in self.types else self.bare_as_json(value)
        return to_json(written) if self.types == {"string"} and value is not None else written
