"""Writes the Lark grammars, in llguidance's dialect, that hold a reply to its tools or its schema."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenloom._frontend.chat.conversation import Function
from tokenloom._frontend.chat.formats import ReasoningFormat, ToolFormat
from tokenloom._frontend.requests.schemas import with_real_dates
from tokenloom._protocol.json_spacing import JSON_SPACING
from tokenloom._protocol.worker import Grammar

_ANY_TEXT = "/(?s:.*)/"
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class GrammarWriter:
    """Each method adds the rules that it needs, and returns an expression to build others from."""

    def __init__(self, added_token_ids: Mapping[str, int]) -> None:
        self._added_token_ids = added_token_ids
        self._rules: list[str] = []

    def finish(self, start: str) -> Grammar:
        return Grammar("lark", "\n".join([f"start: {start}", *self._rules]))

    def json(self, schema: Any) -> str:
        if isinstance(schema, dict):
            schema = {**schema, "x-guidance": JSON_SPACING}
        return self._rule(f"%json {with_real_dates(json.dumps(schema))}")

    def reasoning(self, closer: str) -> str:
        return f"{self._text_through(closer)} /\\n\\n?/?"

    def optional_reasoning(self, form: ReasoningFormat) -> str:
        """To go before free text, which can spell an opener but does not match one that is a token."""
        if form.opener not in self._added_token_ids:
            return ""
        return f"({self._marker(form.opener)} {self.reasoning(form.closer)})?"

    def calls(self, form: ToolFormat, functions: Sequence[Function], *, parallel: bool) -> str:
        opener = "" if form.opener_is_optional else self._marker(form.opener)
        return f"{opener} {self._after_opener(form, functions, parallel)}"

    def text_or_calls(self, form: ToolFormat, functions: Sequence[Function], *, parallel: bool) -> str:
        """Free text in which any call is well formed."""
        calls = self._after_opener(form, functions, parallel)
        if not form.opener_is_optional:
            return f"({_ANY_TEXT} | {self._text_through(form.opener)} {calls})"
        return f"(/\\s*[^{{\\s](?s:.*)/ | {self._marker(form.opener)}? {calls})"

    def _after_opener(self, form: ToolFormat, functions: Sequence[Function], parallel: bool) -> str:
        call = self._rule(" | ".join(self._call(form, function) for function in functions))
        more = f"({_literal(form.separator)} {call})*" if parallel and form.separator else ""
        run = self._rule(
            f"{_literal(form.lead)} {call} {more} {_literal(form.trail)} {self._marker(form.closer)}"
        )
        if parallel and form.separator is None:
            return f"{run} ({_literal(form.between_runs)} {self._marker(form.opener)} {run})*"
        return run

    def _call(self, form: ToolFormat, function: Function) -> str:
        arguments = self.json(_arguments_schema(function))
        if form.arguments_marker:
            return f"{_literal(function.name)} {self._marker(form.arguments_marker)} {arguments}"
        return f'{_literal(form.call_head(function.name))} {arguments} "}}"'

    def _text_through(self, marker: str) -> str:
        if marker in self._added_token_ids:
            return f"{_ANY_TEXT} {self._marker(marker)}"
        escaped = re.escape(marker).replace("/", "\\/")
        return self._rule(f"/(?s:.*){escaped}/", "[lazy]")

    def _marker(self, marker: str) -> str:
        """A marker that has a token of its own is that token: no spelling of it would match the token."""
        token = self._added_token_ids.get(marker)
        return _literal(marker) if token is None else f"<[{token}]>"

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _arguments_schema(function: Function) -> dict[str, Any]:
    """A function takes the parameters that it lists and no others, unless its schema says more."""
    schema = {"type": "object", **(function.parameters or {})}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not (schema.keys() <= _PLAIN_OBJECT_KEYS and isinstance(listed, dict) and isinstance(required, list)):
        return schema
    lists_all = all(isinstance(name, str) and name in listed for name in required)
    return {**schema, "additionalProperties": False} if lists_all else schema
