"""Carries the handlers over HTTP. Answers go straight to ASGI's `send`: any layer would slow each token."""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from tokenloom._api.access import Access
from tokenloom._api.bodies import Body, convert, decode
from tokenloom._api.dialects import SGLANG, Dialect
from tokenloom._api.error_replies import as_request_error
from tokenloom._api.openapi import openapi
from tokenloom._api.routes import ROUTES
from tokenloom._api.service import GET, Document, Events, PlainText, Route, Services, serving
from tokenloom._api.transport.browsers import Headers, Origins, is_from_web_page, is_preflight
from tokenloom._api.transport.query import Query, Upload, with_query
from tokenloom._api.transport.request_body import ClientLeft, Receive, body_pieces
from tokenloom._frontend.callers import ANYONE, Caller, OverLimit, calling
from tokenloom._frontend.monitor.record import continue_trace
from tokenloom._frontend.offload import offload_if_costly, offload_if_large
from tokenloom._frontend.replies.long_lists import write_in_pieces
from tokenloom._frontend.requests.budget import Account, Budget
from tokenloom._frontend.requests.json_bodies import decode_within_budget
from tokenloom._frontend.requests.limits import MAX_BODY_BYTES, MAX_UPLOAD_BYTES
from tokenloom._protocol.errors import RequestError

Scope = dict[str, Any]
Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]
ASGIApp = Callable[[Scope, Receive, Send], Awaitable[None]]


_encode = msgspec.json.Encoder().encode

_Headers = Iterable[tuple[bytes, bytes]]
_Reading = Callable[[], Awaitable[Body]]

_TRACE = (("traceparent", b"traceparent"), ("tracestate", b"tracestate"))
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_NO_MORE = object()
_FREE_BODY_BYTES = 4 << 10  # a small call never waits for the budget before it is understood


def make_app(
    services: Services,
    access: Access,
    budget: Budget,
    origins: Origins | None = None,
    probes_only: bool = False,
) -> ASGIApp:
    routes = (*ROUTES, Route(("/openapi.json",), GET, openapi, Body, "Describe this API", scope="server"))
    if probes_only:
        routes = tuple(route for route in routes if not route.needs_key)
    else:
        routes += (
            Route(("/",), GET, _page, Body, "Show the page, which holds no data", False, scope="server"),
            Route(("/page/state",), GET, _page_state, Body, "Report to the page", scope="server"),
        )
    return _App(services, access, budget, origins or Origins(), routes)


async def _page(services: Services, request: Body) -> Document:
    from tokenloom._api import page

    return page.document()


async def _page_state(services: Services, request: Body) -> object:
    from tokenloom._api import page

    return await page.state(services, request.model)


class _Router:
    """A path is exact, or ends in `{name}`, which takes the rest. A framework is slow to import."""

    def __init__(self, routes: Sequence[Route]) -> None:
        by_path: dict[str, dict[str, Route]] = {}
        for route in routes:
            methods = (*route.methods, "HEAD") if "GET" in route.methods else route.methods
            for path in route.paths:
                by_path.setdefault(path, {}).update(dict.fromkeys(methods, route))
        self._exact = {path: each for path, each in by_path.items() if "{" not in path}
        self._open_ended = {path: each for path, each in by_path.items() if "{" in path}

    def find(self, path: str) -> tuple[dict[str, Route], dict[str, str]]:
        """The route for each method, and the path's parameters."""
        if path in self._exact:
            return self._exact[path], {}
        for pattern, by_method in self._open_ended.items():
            prefix, _, name = pattern.removesuffix("}").partition("{")
            if path.startswith(prefix):
                return by_method, {name: path.removeprefix(prefix)}
        return {}, {}


class _App:
    def __init__(
        self, services: Services, access: Access, budget: Budget, origins: Origins, routes: Sequence[Route]
    ) -> None:
        self._services = services
        self._access = access
        self._budget = budget
        self._origins = origins
        self._router = _Router(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, method, headers = scope["path"], scope["method"], dict(scope["headers"])
        if for_page := self._origins.reply_headers(headers):
            send = _with_headers(send, for_page)
        by_method, scope["path_params"] = self._router.find(path)
        route = by_method.get(method) or next(iter(by_method.values()), None)
        try:
            if is_preflight(method, headers):
                await _send_whole(send, 200, b"text/plain", b"", self._origins.answer_preflight(headers))
            elif route is None:
                raise RequestError(f"There is no route {path!r}: see /openapi.json.", 404)
            elif method not in by_method:
                taken = " or ".join(each for each in by_method if each != "HEAD")
                error = RequestError(f"{path} takes {taken}, not {method}.", 405)
                await _send_error(send, route.dialect, error, [(b"allow", ", ".join(by_method).encode())])
            else:
                with calling(self._caller(route, method, headers)), self._budget.account() as account:
                    read = await _receive_request(route, scope, headers, receive, account)
                    # Also when there are none: a connection's next request may inherit this one's context.
                    trace = {name: headers[key].decode("latin-1") for name, key in _TRACE if key in headers}
                    continue_trace(trace)
                    await _while_connected(self._answer(route, read, account, send), receive)
        except ClientLeft:
            pass
        except Exception as error:
            await _send_error(send, route.dialect if route else SGLANG, as_request_error(error))

    def _caller(self, route: Route, method: str, headers: Headers) -> Caller:
        if self._access.trusts_its_address and not route.admin:  # an admin route takes no page at all
            has_effect, is_page = "POST" in route.methods, route.handler is _page
            self._origins.refuse_other_pages(method, headers, has_effect, is_page)
        if not route.needs_key:
            return ANYONE
        from_web_page = route.admin and is_from_web_page(method, headers)
        authorization, api_key = headers.get(b"authorization", b""), headers.get(b"x-api-key", b"")
        return self._access.check(authorization, route.admin, from_web_page, api_key)

    async def _answer(self, route: Route, read: _Reading, account: Account, send: Send) -> None:
        request = await read()
        async with await serving(self._services, route, request.model) as target:
            answer = await route.handler(target, request)
            if isinstance(answer, AsyncGenerator):
                await _send_events(send, route.dialect, answer, account)
            elif isinstance(answer, Document):
                await _send_whole(send, 200, answer.media_type, answer.body, answer.headers)
            elif isinstance(answer, PlainText):
                await _send_whole(send, 200, b"text/plain; charset=utf-8", answer.text.encode())
            else:
                await _send_json(send, answer)


async def _receive_request(
    route: Route, scope: Scope, headers: Headers, receive: Receive, account: Account
) -> _Reading:
    """Decoding comes later, so that it does not begin once the client has left."""
    if issubclass(route.body_type, Upload):
        upload = with_query(route.body_type(), scope["query_string"])
        await upload.receive(body_pieces(receive, headers, MAX_UPLOAD_BYTES))

        async def received() -> Body:
            return upload

        return received
    pieces, size = [], 0
    async for piece in body_pieces(receive, headers, MAX_BODY_BYTES):
        pieces.append(piece)
        size += len(piece)
        # An admin call must go through while a pause holds the whole budget.
        if size > _FREE_BODY_BYTES and not route.admin:
            await account.add(2 * len(piece), "its body")
    return partial(_decode_request, route, scope, pieces, account)


async def _decode_request(route: Route, scope: Scope, pieces: list[bytes], account: Account) -> Body:
    body_type, query = route.body_type, scope["query_string"]
    data = await offload_if_costly(partial(b"".join, pieces))
    pieces.clear()
    if parameters := scope["path_params"]:
        request = convert(parameters, body_type)
    elif route.admin:
        request = await offload_if_large(data, lambda: decode(data, body_type))
    else:
        request = await decode_within_budget(account, data, lambda: decode(data, body_type))
    if isinstance(request, Query) and not parameters:
        return with_query(request, query)
    if query and not request.model:
        request.model = dict(parse_qsl(query.decode(errors="replace"))).get("model", request.model)
    return request


async def _while_connected(answer: Awaitable[None], receive: Receive) -> None:
    """A client that leaves cancels its handler, wherever that is waiting, which aborts the work."""
    answering = asyncio.ensure_future(answer)
    watching = asyncio.ensure_future(receive())  # the body is read, so only a disconnect can come
    try:
        await asyncio.wait((answering, watching), return_when=asyncio.FIRST_COMPLETED)
        if answering.done():
            answering.result()
    finally:
        watching.cancel()
        answering.cancel()
        del answering  # or an error would be in a cycle with its traceback, and keep the call's memory


def _with_headers(send: Send, extra: _Headers) -> Send:
    def sending(message: Message) -> Awaitable[None]:
        return send(message | {"headers": [*message["headers"], *extra]} if "headers" in message else message)

    return sending


async def _send_events(send: Send, dialect: Dialect, events: Events[object], account: Account) -> None:
    """The headers wait for the first event, so that a refusal is still an HTTP status."""
    frame, ending = dialect.frame, dialect.ending
    try:
        event = await anext(events)
        headers = [(b"content-type", dialect.stream_type), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        message = {"type": "http.response.body", "body": b"", "more_body": True}
        try:
            while event is not _NO_MORE:
                try:
                    message["body"] = frame(event)
                except TypeError:  # it holds a list that is made as it is written
                    await write_in_pieces(partial(_send_piece, send), event, frame)
                else:
                    await send(message)
                account.answer_numbers = 0  # or every later event of a long stream would go in pieces
                event = await anext(events, _NO_MORE)
        except Exception as error:
            ending = dialect.failure(as_request_error(error))
    finally:
        await events.aclose()
    await send({"type": "http.response.body", "body": ending})


async def _send_json(send: Send, answer: object) -> None:
    try:
        body = _encode(answer)
    except TypeError:  # it holds a list that is made as it is written
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write_in_pieces(partial(_send_piece, send), answer)
        await send({"type": "http.response.body"})
    else:
        await _send_whole(send, 200, b"application/json", body)


async def _send_piece(send: Send, piece: bytes) -> None:
    await send({"type": "http.response.body", "body": piece, "more_body": True})


async def _send_whole(send: Send, status: int, media_type: bytes, body: bytes, extra: _Headers = ()) -> None:
    headers = [(b"content-type", media_type), (b"content-length", b"%d" % len(body)), *extra]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _send_error(send: Send, dialect: Dialect, error: RequestError, extra: _Headers = ()) -> None:
    headers = list(extra)
    if error.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    elif error.status == 429:
        seconds = math.ceil(error.retry_seconds) if isinstance(error, OverLimit) else 1
        headers.append((b"retry-after", b"%d" % seconds))
    await _send_whole(send, error.status, b"application/json", _encode(dialect.error(error)), headers)
