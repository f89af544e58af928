"""Fits JSON schemas to grammars: relaxes what none can hold, and tightens what would be too loose."""

import json
from functools import lru_cache
from typing import Any

import msgspec

from tokenloom._frontend.requests.limits import MAX_GRAMMAR_CHARACTERS, load_shallow
from tokenloom._grammars.checks import Rewritten, rewritten_schema
from tokenloom._grammars.process import Stopped
from tokenloom._protocol.errors import RequestError

MAX_REWRITE_SECONDS = 5.0

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_DAY = "((0[13-9]|1[0-2])-[0-9]{2}|02-([01][0-9]|2[0-8]))"
# llguidance checks the rest, but allows year 0, any 29 February and second 60. Python's dates do not.
_REAL_DATE = f"^({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)([Tt][0-9]{{2}}:[0-9]{{2}}:[0-5].*)?$"

_HOLD_VALUES = {"const", "enum", "default", "examples"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}


def parse_schema(text: str) -> Any:
    try:
        return load_shallow(text)
    except ValueError as error:
        raise RequestError(f"json_schema is not valid JSON: {error}.", param="json_schema") from None


def relaxed_text(text: str, *, strict: bool = False) -> tuple[str, list[str]]:
    """`enforceable`, for a schema's text."""
    given = parse_schema(text)
    schema, relaxed = enforceable(given, strict=strict)
    return text if schema is given else msgspec.json.encode(schema).decode(), relaxed


def enforceable(schema: Any, *, strict: bool) -> tuple[Any, list[str]]:
    """A schema that a grammar can hold, and the keywords that were relaxed for that.

    One that compiles comes back as it is. Raises `RequestError` for a faulty one, or if it is `strict` and a
    keyword would be relaxed. This waits for another process, so keep it off the event loop.
    """
    try:
        text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.") from None
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"A schema must be at most {MAX_GRAMMAR_CHARACTERS} characters long, not {len(text)}."
        )
    rewritten = _rewritten(text, strict)
    return (schema, []) if rewritten is None else (json.loads(rewritten.schema), list(rewritten.relaxed))


@lru_cache(128)  # an agent sends its tools again with every turn
def _rewritten(text: str, strict: bool) -> Rewritten | None:
    parse_schema(text)
    try:
        return rewritten_schema(text, strict, MAX_REWRITE_SECONDS)
    except Stopped:
        return None  # the worker gives it longer, and words any refusal


@lru_cache(4)  # a batch often repeats one schema
def with_real_dates(text: str) -> str:
    """Raises `RequestError` for a schema that is not JSON, or is too deep."""
    schema = parse_schema(text)
    return json.dumps(_tightened(schema)) if '"date' in text else text


def _tightened(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_tightened(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            result[keyword] = {name: _tightened(named) for name, named in value.items()}
        else:
            result[keyword] = value if keyword in _HOLD_VALUES else _tightened(value)
    others = result.get("allOf", [])
    if result.get("format") in ("date", "date-time") and isinstance(others, list):
        result["allOf"] = [*others, {"pattern": _REAL_DATE}]
    return result
