"""Health, the prefix cache, aborts and sessions."""

import asyncio
from typing import ClassVar

from tokenloom._api.decoding import Body
from tokenloom._api.service import PlainText, Service
from tokenloom._protocol.errors import RequestError

_PROBE_SECONDS = 20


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


async def health(service: Service, request: Body) -> PlainText:
    if not service.frontend.healthy:
        raise RequestError("The engine has stopped.", 503)
    return PlainText()


async def health_generate(service: Service, request: Body) -> PlainText:
    probe = service.frontend.health_probe()
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            await service.results([probe])
    except TimeoutError:
        raise RequestError(f"The engine gave no token in {_PROBE_SECONDS} seconds.", 503) from None
    except RequestError:
        return await health(
            service, request
        )  # a worker that refuses work, such as for a full queue, is alive
    return PlainText()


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
