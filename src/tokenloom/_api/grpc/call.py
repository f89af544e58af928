"""One gRPC call: its keys, its way to the handlers, and how it ends."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any, NoReturn

import grpc
import msgspec
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from tokenloom._api.access import Access
from tokenloom._api.bodies import convert, supported_fields
from tokenloom._api.error_replies import as_request_error, error_reply
from tokenloom._api.routes import ROUTES
from tokenloom._api.service import Route, Service
from tokenloom._frontend.monitor.record import continue_trace
from tokenloom._frontend.replies.reply_stream import unread_message
from tokenloom._protocol.errors import RequestError

Reply = dict[str, Any]
"""The fields of a method's reply message."""

Method = Callable[["Call", Any], Any]
"""Takes the request message. A coroutine function returns a `Reply`, and an async generator yields them."""

_ROUTES = {path: route for route in ROUTES for path in route.paths}
_OPEN_METHOD = "HealthCheck"  # it needs no key, like /health
_LONGEST_DETAILS = 2000  # bytes; escaped, that still fits the 8 KiB of trailers that clients accept
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


class Call:
    """Handlers are named by their HTTP paths, so the table of routes also says here who may call what."""

    def __init__(self, service: Service, access: Access, authorization: str) -> None:
        self.service = service
        self._access = access
        self._authorization = authorization

    def route(self, path: str) -> Route:
        route = _ROUTES[path]
        if route.admin:
            self._access.check(self._authorization, admin=True)
        return route

    def body(self, path: str, fields: Mapping[str, Any]) -> Any:
        """The route's typed request, checked as if the fields had come as JSON."""
        kind = self.route(path).body_type
        return convert(supported_fields(fields, kind.unsupported, kind.ignored), kind)

    async def answer(self, path: str, **fields: Any) -> Any:
        return await self.route(path).handler(self.service, self.body(path, fields))

    async def json(self, path: str, **fields: Any) -> Any:
        """The answer as an HTTP client would parse it."""
        return msgspec.to_builtins(await self.answer(path, **fields))

    async def outcome(self, path: str, **fields: Any) -> Reply:
        """For a reply that tells of a refusal in `success` and `message`, rather than in the status."""
        try:
            answer = await self.json(path, **fields)
        except RequestError as error:
            if error.status not in (400, 404, 409):
                raise
            return {"success": False, "message": error_reply(error).error.message}
        return {"success": True, "message": message_of(answer)}


def message_of(answer: Mapping[str, Any]) -> str:
    """What a control route says, in JSON or as plain text."""
    return str(answer.get("message") or answer.get("text") or "").strip()


def service_handler(
    schema: ServiceDescriptor, methods: Mapping[str, Method], service: Service, access: Access
) -> grpc.GenericRpcHandler:
    """gRPC answers UNIMPLEMENTED for a method of the schema that `methods` lacks."""
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for name, method in methods.items():
        described = schema.methods_by_name[name]
        endpoint = _Endpoint(described, method, service, access)
        if described.server_streaming:
            handlers[name] = grpc.unary_stream_rpc_method_handler(endpoint.stream)
        else:
            handlers[name] = grpc.unary_unary_rpc_method_handler(endpoint.answer)
    return grpc.method_handlers_generic_handler(schema.full_name, handlers)


class _Endpoint:
    """gRPC cancels the task of a call that its client gives up, which aborts the work."""

    def __init__(self, described: MethodDescriptor, method: Method, service: Service, access: Access) -> None:
        self._needs_key = described.name != _OPEN_METHOD
        self._request_type = GetMessageClass(described.input_type)
        self._reply_type = GetMessageClass(described.output_type)
        self._method = method
        self._service = service
        self._access = access

    async def answer(self, data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        try:
            return self._reply_type(**await self._begin(data, context)).SerializeToString()
        except Exception as error:
            await _fail(context, error)

    async def stream(self, data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        """A write waits for the client, so a slow one leaves its backlog to the frontend, which merges it."""
        try:
            async with aclosing(self._begin(data, context)) as replies:
                async for reply in replies:
                    await self._write(context, reply)
        except grpc.aio.InternalError:  # how a write fails when the client has just left
            pass
        except Exception as error:
            await _fail(context, error)

    async def _write(self, context: grpc.aio.ServicerContext[bytes, bytes], reply: Reply) -> None:
        seconds = self._service.frontend.config.slow_reader_timeout
        try:
            async with asyncio.timeout(seconds):
                await context.write(self._reply_type(**reply).SerializeToString())
        except TimeoutError:
            raise RequestError(unread_message(seconds), 408) from None

    def _begin(self, data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> Any:
        headers = {
            name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)
        }
        authorization = headers.pop("authorization", "")
        if self._needs_key:
            self._access.check(authorization)
        try:
            request = self._request_type.FromString(data)
        except DecodeError:
            raise RequestError(f"The request is not a valid {self._request_type.DESCRIPTOR.name}.") from None
        headers.update((name.lower(), value) for name, value in getattr(request, "trace_headers", {}).items())
        continue_trace(headers)
        return self._method(Call(self._service, self._access, authorization), request)


async def _fail(context: grpc.aio.ServicerContext[bytes, bytes], error: Exception) -> NoReturn:
    reported = error_reply(as_request_error(error)).error
    details = reported.message.encode()[:_LONGEST_DETAILS].decode(errors="ignore")
    await context.abort(_CODES.get(reported.code, grpc.StatusCode.INTERNAL), details)
