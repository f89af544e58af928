"""The prefix cache, aborts and sessions."""

from typing import ClassVar

from tokenloom._api.decoding import Body
from tokenloom._api.service import PlainText, Service


class AbortRequest(Body):
    rid: str | None = None
    abort_all: bool = False


class OpenSessionRequest(Body):
    session_id: str | None = None
    streaming: bool = False
    timeout: float | None = None

    ignored: ClassVar[frozenset[str]] = Body.ignored | {"capacity_of_str_len"}


class CloseSessionRequest(Body):
    session_id: str


async def flush_cache(service: Service, request: Body) -> PlainText:
    await service.frontend.control.flush_cache()
    return PlainText("Cache flushed.\n")


async def abort_request(service: Service, request: AbortRequest) -> PlainText:
    service.frontend.abort(request.rid, request.abort_all)
    return PlainText()


async def open_session(service: Service, request: OpenSessionRequest) -> str:
    return service.frontend.open_session(
        request.session_id, timeout=request.timeout, streaming=request.streaming
    )


async def close_session(service: Service, request: CloseSessionRequest) -> PlainText:
    service.frontend.close_session(request.session_id)
    return PlainText()
