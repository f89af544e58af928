"""Reads one line of a batch file."""

from dataclasses import dataclass

import msgspec

from tokenloom._api.bodies import Body, decode
from tokenloom._api.openai.chat import ChatRequest
from tokenloom._api.openai.completions import CompletionRequest
from tokenloom._api.routes import ROUTES
from tokenloom._api.service import Route
from tokenloom._protocol.errors import RequestError

MAX_LINE_CHARACTERS = 32 << 20

_URL_BY_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/embeddings"}
_ROUTES = {path: route for route in ROUTES for path in route.paths if path in _URL_BY_FIELD.values()}
_ENVELOPE = {"method", "url", "body"}

_Fields = dict[str, msgspec.Raw]


@dataclass(frozen=True)
class Request:
    custom_id: str | int | None
    route: Route
    body: Body


@dataclass(frozen=True)
class Refusal:
    custom_id: str | int | None
    error: RequestError


def parse_line(text: str, max_tokens: int | None = None) -> Request | Refusal:
    """Never raises. `max_tokens` is for a line that gives none."""
    custom_id = None
    try:
        if len(text) > MAX_LINE_CHARACTERS:
            raise RequestError(f"The line is longer than {MAX_LINE_CHARACTERS} characters.", 413)
        fields = _object(text.encode(), "The line")
        custom_id = _label(fields.pop("custom_id", None), "custom_id")
        url, fields = _unwrap(fields) if fields.keys() & _ENVELOPE else (_url_for(fields), fields)
        return Request(custom_id, _ROUTES[url], _body(fields, _ROUTES[url], max_tokens))
    except RequestError as error:
        return Refusal(custom_id, error)
    except UnicodeError:
        return Refusal(custom_id, RequestError("The line is not valid UTF-8 or UTF-16 text."))
    except RecursionError:
        return Refusal(custom_id, RequestError("The line is nested too deeply."))


def _object(data: bytes | msgspec.Raw, what: str) -> _Fields:
    try:
        fields = msgspec.json.decode(data, type=_Fields)
    except msgspec.ValidationError:
        raise RequestError(f"{what} must be a JSON object.") from None
    except msgspec.DecodeError as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        raise RequestError(f"{what} is not valid JSON: {reason}.") from None
    return {name: value for name, value in fields.items() if bytes(value) != b"null"}


def _label(value: msgspec.Raw | None, name: str) -> str | int | None:
    try:
        label: str | int | None = None if value is None else msgspec.json.decode(value, type=str | int)
    except msgspec.DecodeError:
        raise RequestError(f"{name} must be a string.", param=name) from None
    return label


def _unwrap(fields: _Fields) -> tuple[str, _Fields]:
    if others := sorted(fields.keys() - _ENVELOPE):
        raise RequestError(f"{others[0]!r} belongs inside body.", param=others[0])
    if _label(fields.get("method"), "method") not in (None, "POST"):
        raise RequestError("method must be 'POST'.", param="method")
    url = _label(fields.get("url"), "url")
    if not isinstance(url, str) or url not in _ROUTES:
        raise RequestError(f"url must be one of {', '.join(_ROUTES)}.", param="url")
    return url, _object(fields.get("body", b"null"), "body")


def _url_for(fields: _Fields) -> str:
    urls = [url for field, url in _URL_BY_FIELD.items() if field in fields]
    if len(urls) != 1:
        raise RequestError("Give exactly one of prompt, messages and input, or else url and body.")
    return urls[0]


def _body(fields: _Fields, route: Route, max_tokens: int | None) -> Body:
    body = decode(msgspec.json.encode(fields), route.body_type)
    if isinstance(body, ChatRequest | CompletionRequest):
        if body.stream:
            raise RequestError("stream is not supported in a batch.", param="stream")
        if max_tokens is not None and "max_tokens" not in fields:
            body.max_tokens = max_tokens
    return body
