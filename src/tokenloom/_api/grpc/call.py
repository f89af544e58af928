"""One gRPC call: its keys, its way to the handlers, and how it ends."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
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
from tokenloom._api.service import Route, Service, Services, serving
from tokenloom._frontend.callers import ANYONE, Caller, calling
from tokenloom._frontend.monitor.record import continue_trace
from tokenloom._frontend.replies.reply_stream import unread_message
from tokenloom._frontend.requests.budget import Account, Budget
from tokenloom._protocol.errors import RequestError

Reply = dict[str, Any]
"""The fields of a method's reply message."""

Method = Callable[["Call", Any], Any]
"""Takes the request message. A coroutine function returns a `Reply`, and an async generator yields them."""

_ROUTES = {path: route for route in ROUTES for path in route.paths}
_OPEN_METHOD = "HealthCheck"  # it needs no key, like /health
_LONGEST_DETAILS = 2000  # bytes; escaped, that still fits the 8 KiB of trailers that clients accept
_FREE_MESSAGE_BYTES = 4 << 10
_DECODED_SIZE = 40  # how much a message can grow as Python's objects
_COPIES_OF_JSON = 3  # as it came, in the message, and as bytes. It is counted again when it is decoded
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

    def __init__(
        self,
        services: Services,
        access: Access,
        account: Account,
        metadata: Mapping[str, str],
        held: AsyncExitStack,
    ) -> None:
        self.services = services
        self.account = account
        self._access = access
        self._metadata = metadata
        self._held = held  # until the call ends
        self._in_use: Service | None = None
        self.model = None if services.is_single else metadata.get("model")

    @property
    def service(self) -> Service:
        """The model that the call uses, or else the loaded one that it names."""
        return self._in_use or self.services.loaded(self.model)

    def route(self, path: str) -> Route:
        route = _ROUTES[path]
        if route.admin:
            _check(self._access, self._metadata, admin=True)
        return route

    async def use(self, path: str, model: str | None = None) -> Any:
        """The first argument of the route's handler. A model stays loaded until the call ends."""
        route = self.route(path)
        if route.scope == "model" and self._in_use is not None:
            return self._in_use  # asking again could wait for it to fall idle, which this call prevents
        context = await serving(self.services, route, model or self.model)
        target = await self._held.enter_async_context(context)
        if route.scope == "model":
            self._in_use = target
        return target

    def body(self, path: str, fields: Mapping[str, Any]) -> Any:
        """The route's typed request, checked as if the fields had come as JSON."""
        kind = self.route(path).body_type
        fields = {"model": self.model, **fields}
        return convert(supported_fields(fields, kind.unsupported, kind.ignored), kind)

    async def answer(self, path: str, **fields: Any) -> Any:
        request = self.body(path, fields)
        return await self.route(path).handler(await self.use(path), request)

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


def _check(access: Access, metadata: Mapping[str, str], admin: bool = False) -> Caller:
    return access.check(metadata.get("authorization", ""), admin, api_key=metadata.get("x-api-key", ""))


def message_of(answer: Mapping[str, Any]) -> str:
    """What a control route says, in JSON or as plain text."""
    return str(answer.get("message") or answer.get("text") or "").strip()


def service_handler(
    schema: ServiceDescriptor,
    methods: Mapping[str, Method],
    services: Services,
    access: Access,
    budget: Budget,
) -> grpc.GenericRpcHandler:
    """gRPC answers UNIMPLEMENTED for a method of the schema that `methods` lacks."""
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for name, method in methods.items():
        described = schema.methods_by_name[name]
        endpoint = _Endpoint(described, method, services, access, budget)
        if described.server_streaming:
            handlers[name] = grpc.unary_stream_rpc_method_handler(endpoint.stream)
        else:
            handlers[name] = grpc.unary_unary_rpc_method_handler(endpoint.answer)
    return grpc.method_handlers_generic_handler(schema.full_name, handlers)


class _Endpoint:
    """gRPC cancels the task of a call that its client gives up, which aborts the work."""

    def __init__(
        self, described: MethodDescriptor, method: Method, services: Services, access: Access, budget: Budget
    ) -> None:
        self._needs_key = described.name != _OPEN_METHOD
        self._request_type = GetMessageClass(described.input_type)
        carries_json = "json_body" in described.input_type.fields_by_name
        self._growth = _COPIES_OF_JSON if carries_json else _DECODED_SIZE
        self._reply_type = GetMessageClass(described.output_type)
        self._method = method
        self._services = services
        self._access = access
        self._budget = budget

    async def answer(self, data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        try:
            async with self._begin(data, context) as answer:
                return self._reply_type(**await answer).SerializeToString()
        except Exception as error:
            await _fail(context, error)

    async def stream(self, data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        """A write waits for the client, so a slow one leaves its backlog to the frontend, which merges it."""
        try:
            async with self._begin(data, context) as answer, aclosing(answer) as replies:
                async for reply in replies:
                    await self._write(context, reply)
        except grpc.aio.InternalError:  # how a write fails when the client has just left
            pass
        except Exception as error:
            await _fail(context, error)

    async def _write(self, context: grpc.aio.ServicerContext[bytes, bytes], reply: Reply) -> None:
        seconds = self._services.slow_reader_timeout
        try:
            async with asyncio.timeout(seconds):
                await context.write(self._reply_type(**reply).SerializeToString())
        except TimeoutError:
            raise RequestError(unread_message(seconds), 408) from None

    @asynccontextmanager
    async def _begin(
        self, data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]
    ) -> AsyncIterator[Any]:
        """Gives what the method returns. The block spans the whole call."""
        metadata = {
            name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)
        }
        async with AsyncExitStack() as held:
            held.enter_context(calling(_check(self._access, metadata) if self._needs_key else ANYONE))
            account = held.enter_context(self._budget.account(builds_replies_whole=True))
            if len(data) > _FREE_MESSAGE_BYTES:
                await account.add(self._growth * len(data), "its message")
            try:
                request = self._request_type.FromString(data)
            except DecodeError:
                name = self._request_type.DESCRIPTOR.name
                raise RequestError(f"The request is not a valid {name}.") from None
            trace = {name: value for name, value in metadata.items() if name.startswith("trace")}
            trace.update(
                (name.lower(), value) for name, value in getattr(request, "trace_headers", {}).items()
            )
            continue_trace(trace)
            yield self._method(Call(self._services, self._access, account, metadata, held), request)


async def _fail(context: grpc.aio.ServicerContext[bytes, bytes], error: Exception) -> NoReturn:
    refusal = as_request_error(error)
    details = error_reply(refusal).error.message.encode()[:_LONGEST_DETAILS].decode(errors="ignore")
    await context.abort(_CODES.get(refusal.status, grpc.StatusCode.INTERNAL), details)
