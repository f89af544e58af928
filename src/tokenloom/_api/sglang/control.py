"""Pauses, memory, the prefix cache, aborts and sessions."""

from typing import ClassVar

from tokenloom._api.bodies import Body
from tokenloom._api.service import PlainText, Service
from tokenloom._api.transport.query import Query
from tokenloom._protocol.control import PauseMode


class PauseRequest(Body):
    mode: PauseMode = "abort"
    timeout: float | None = None


class ContinueRequest(Body):
    ignored: ClassVar[frozenset[str]] = Body.ignored | {"torch_empty_cache"}


class MemoryRequest(Body):
    tags: list[str] | None = None


class FlushRequest(Query):
    timeout: float = 0.0

    ignores_unknown_query: ClassVar[bool] = True  # callers may count on it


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


async def pause_generation(service: Service, request: PauseRequest) -> dict[str, str]:
    await service.frontend.control.pause(request.mode, request.timeout)
    return {"message": "Generation is paused.", "status": "ok"}


async def continue_generation(service: Service, request: ContinueRequest) -> dict[str, str]:
    await service.frontend.control.continue_generation()
    return {"message": "Generation continues.", "status": "ok"}


async def is_paused(service: Service, request: Body) -> dict[str, bool]:
    return {"is_paused": service.frontend.control.paused is not None}


async def release_memory(service: Service, request: MemoryRequest) -> None:
    await service.frontend.control.release_memory(request.tags)


async def resume_memory(service: Service, request: MemoryRequest) -> None:
    await service.frontend.control.resume_memory(request.tags)


async def is_sleeping(service: Service, request: Body) -> dict[str, bool]:
    return {"is_sleeping": bool(service.frontend.control.released)}


async def flush_cache(service: Service, request: FlushRequest) -> PlainText:
    await service.frontend.control.flush_cache(request.timeout)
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
