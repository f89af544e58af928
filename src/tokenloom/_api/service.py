"""What every handler works with, the kinds of answer that it can give, and how its route is declared."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from tokenloom._api.bodies import Body
from tokenloom._api.dialects import SGLANG, Dialect
from tokenloom._frontend.chat import Chat
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.requests import limits
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.footprint import ModelTask
from tokenloom._protocol.generation import Delta, GenerationRequest
from tokenloom._serving.models import Models

_Event = TypeVar("_Event")

Events = AsyncGenerator[_Event, None]
"""A streamed answer. Nothing runs until it is read, a refusal is raised in place of the first event, and
closing it aborts the work."""


class PlainText(msgspec.Struct):
    """An answer that is not JSON."""

    text: str = ""


class Document(msgspec.Struct):
    """An answer for a browser."""

    body: bytes
    media_type: bytes
    headers: list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class Service:
    frontend: Frontend
    chat: Chat
    incremental_streaming_output: bool = False

    async def results(self, requests: list[GenerationRequest]) -> list[Delta]:
        """Each reply's whole result. Cancelling the call aborts the work."""
        return await (await self.frontend.generate(requests)).results()


Services = Models[Service]
"""All of the server's models."""


def check_batch_size(size: int, param: str) -> None:
    if not 0 < size <= limits.MAX_REPLIES:
        raise RequestError(f"{param} must hold 1 to {limits.MAX_REPLIES} prompts, not {size}.", param=param)


def joined_salt(cache_salt: str | None, extra_key: str | None) -> str | None:
    """SGLang has two keys that partition the prefix cache. The length keeps different pairs apart."""
    return f"{len(extra_key)}:{extra_key}{cache_salt or ''}" if extra_key else cache_salt


GET, POST, EITHER = ("GET",), ("POST",), ("GET", "POST")


@dataclass(frozen=True)
class Route:
    paths: tuple[str, ...]
    methods: tuple[str, ...]
    handler: Callable[[Any, Any], Awaitable[object]]  # takes what `scope` says, and the request
    body_type: type[Body]
    summary: str
    needs_key: bool = True
    admin: bool = False  # it reads or writes the server's files, or changes its weights
    dialect: Dialect = SGLANG
    # The handler takes the `Service` of a "model", which is loaded for it; or of a model that is "loaded"
    # already, since polling must not load one; or the `Services` of the whole "server".
    scope: Literal["model", "loaded", "server"] = "model"
    task: ModelTask = "generate"  # the kind of model that answers when the request names none


async def serving(services: Services, route: Route, name: str | None) -> AbstractAsyncContextManager[Any]:
    """Gives the handler's first argument. Stay in the block until the whole answer is sent."""
    if route.scope == "server":
        return nullcontext(services)
    if route.scope == "loaded":
        return nullcontext(services.loaded(name))
    if services.is_single and not route.admin:  # the handler knows which other names it lets pass
        return nullcontext(services.loaded())
    return services.use(await services.find(name, route.task))


def admin_route(
    path: str,
    handler: Callable[[Service, Any], Awaitable[object]],
    body_type: type[Body],
    summary: str,
    methods: tuple[str, ...] = POST,
) -> Route:
    return Route((path,), methods, handler, body_type, summary, admin=True)
