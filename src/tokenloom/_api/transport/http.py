"""Carries the handlers over HTTP. Answers go straight to ASGI's `send`: any layer would slow each token."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any

import msgspec

from tokenloom._api.access import Access
from tokenloom._api.bodies import Body, convert, decode
from tokenloom._api.error_replies import as_request_error, error_reply
from tokenloom._api.openapi import openapi
from tokenloom._api.routes import ROUTES
from tokenloom._api.service import Document, Events, PlainText, Route, Service
from tokenloom._api.transport.query import Query, Upload, with_query
from tokenloom._frontend.monitor.record import continue_trace
from tokenloom._frontend.offload import offload_if_large
from tokenloom._frontend.requests.limits import MAX_BODY_BYTES, MAX_UPLOAD_BYTES
from tokenloom._protocol.errors import RequestError

Scope = dict[str, Any]
Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
ASGIApp = Callable[[Scope, Receive, Send], Awaitable[None]]


_encode = msgspec.json.Encoder().encode

_Headers = Iterable[tuple[bytes, bytes]]

_TRACE = (("traceparent", b"traceparent"), ("tracestate", b"tracestate"))
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}


def make_app(service: Service, access: Access, probes_only: bool = False) -> ASGIApp:
    routes = (*ROUTES, Route(("/openapi.json",), ("GET",), openapi, Body, "Describe this API"))
    if probes_only:
        routes = tuple(route for route in routes if not route.needs_key)
    else:
        routes += (
            Route(("/",), ("GET",), _page, Body, "Show the page, which holds no data", needs_key=False),
            Route(("/page/state",), ("GET",), _page_state, Body, "Report to the page"),
        )
    return _Router({path: _Endpoint(service, route, access) for route in routes for path in route.paths})


class _Router:
    """A path is exact, or ends in `{name}`, which takes the rest. A framework is slow to import."""

    def __init__(self, endpoints: Mapping[str, ASGIApp]) -> None:
        self._exact = {path: endpoint for path, endpoint in endpoints.items() if "{" not in path}
        self._open_ended = {path: endpoint for path, endpoint in endpoints.items() if "{" in path}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint, scope["path_params"] = self._find(scope["path"])
        await endpoint(scope, receive, send)

    def _find(self, path: str) -> tuple[ASGIApp, dict[str, str]]:
        if path in self._exact:
            return self._exact[path], {}
        for pattern, endpoint in self._open_ended.items():
            prefix, _, name = pattern.removesuffix("}").partition("{")
            if path.startswith(prefix):
                return endpoint, {name: path.removeprefix(prefix)}
        return _not_found, {}


async def _page(service: Service, request: Body) -> Document:
    from tokenloom._api import page

    return page.document()


async def _page_state(service: Service, request: Body) -> object:
    from tokenloom._api import page

    return await page.state(service)


class _Endpoint:
    def __init__(self, service: Service, route: Route, access: Access) -> None:
        self._service = service
        self._route = route
        self._access = access
        self._methods = (*route.methods, "HEAD") if "GET" in route.methods else route.methods

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in self._methods:
            message = f"{scope['path']} takes {' or '.join(self._route.methods)}, not {scope['method']}."
            allow = [(b"allow", ", ".join(self._methods).encode())]
            return await _send_error(send, RequestError(message, 405), allow)
        try:
            headers = dict(scope["headers"])
            if self._route.needs_key:
                from_web_page = b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none"
                self._access.check(headers.get(b"authorization", b""), self._route.admin, from_web_page)
            request = await self._read_request(scope, receive, int(headers.get(b"content-length", 0)))
            # Also when there are none: a connection's next request may inherit this one's context.
            continue_trace({name: headers[key].decode("latin-1") for name, key in _TRACE if key in headers})
            await self._answer_while_connected(request, receive, send)
        except _ClientLeft:
            pass
        except Exception as error:
            await _send_error(send, as_request_error(error))

    async def _read_request(self, scope: Scope, receive: Receive, declared_bytes: int) -> Body:
        body_type = self._route.body_type
        if issubclass(body_type, Upload):
            upload = with_query(body_type(), scope["query_string"])
            await upload.receive(_body_pieces(receive, declared_bytes, MAX_UPLOAD_BYTES))
            return upload
        data = b"".join([piece async for piece in _body_pieces(receive, declared_bytes, MAX_BODY_BYTES)])
        if parameters := scope["path_params"]:
            return convert(parameters, body_type)
        request = await offload_if_large(data, lambda: decode(data, body_type))
        return with_query(request, scope["query_string"]) if isinstance(request, Query) else request

    async def _answer_while_connected(self, request: Body, receive: Receive, send: Send) -> None:
        """A client that leaves cancels its handler, wherever that is waiting, which aborts the work."""
        answering = asyncio.create_task(self._answer(request, send))
        watching = asyncio.ensure_future(receive())  # the body is read, so only a disconnect can come
        try:
            await asyncio.wait((answering, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            answering.cancel()
        if answering.done():
            answering.result()

    async def _answer(self, request: Body, send: Send) -> None:
        answer = await self._route.handler(self._service, request)
        if isinstance(answer, AsyncGenerator):
            await _send_events(send, answer)
        elif isinstance(answer, Document):
            await _send_whole(send, 200, answer.media_type, answer.body, answer.headers)
        elif isinstance(answer, PlainText):
            await _send_whole(send, 200, b"text/plain; charset=utf-8", answer.text.encode())
        else:
            await _send_whole(send, 200, b"application/json", _encode(answer))


class _ClientLeft(Exception):
    pass


async def _body_pieces(receive: Receive, declared_bytes: int, limit: int) -> AsyncIterator[bytes]:
    size = 0
    while max(size, declared_bytes) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise _ClientLeft
        yield message["body"]
        size += len(message["body"])
        if not message["more_body"] and size <= limit:
            return
    raise RequestError(f"The request body is larger than {limit >> 20} MiB.", 413)


async def _send_events(send: Send, events: Events[object]) -> None:
    """The headers wait for the first event, so that a refusal is still an HTTP status."""
    ending = b"data: [DONE]\n\n"
    try:
        first = b"data: %b\n\n" % _encode(await anext(events))
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        message = {"type": "http.response.body", "body": first, "more_body": True}
        try:
            await send(message)
            async for event in events:
                message["body"] = b"data: %b\n\n" % _encode(event)
                await send(message)
        except Exception as error:
            ending = b"data: %b\n\n%b" % (_encode(error_reply(as_request_error(error))), ending)
    finally:
        await events.aclose()
    await send({"type": "http.response.body", "body": ending})


async def _send_whole(send: Send, status: int, media_type: bytes, body: bytes, extra: _Headers = ()) -> None:
    headers = [(b"content-type", media_type), (b"content-length", b"%d" % len(body)), *extra]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _send_error(send: Send, error: RequestError, extra: _Headers = ()) -> None:
    headers = [*_ERROR_HEADERS.get(error.status, ()), *extra]
    await _send_whole(send, error.status, b"application/json", _encode(error_reply(error)), headers)


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    await _send_error(send, RequestError(f"There is no route {scope['path']!r}: see /openapi.json.", 404))
