"""The routes for pauses, memory, the prefix cache, aborts, sessions and profiles."""

from typing import ClassVar

from tokenloom._api.bodies import Body
from tokenloom._api.service import EITHER, GET, POST, PlainText, Route, Service, Services, admin_route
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


async def abort_request(services: Services, request: AbortRequest) -> PlainText:
    for frontend in [services.loaded(request.model).frontend] if request.model else services.frontends:
        frontend.abort(request.rid, request.abort_all)
    return PlainText()


async def open_session(service: Service, request: OpenSessionRequest) -> str:
    return service.frontend.open_session(
        request.session_id, timeout=request.timeout, streaming=request.streaming
    )


async def close_session(service: Service, request: CloseSessionRequest) -> PlainText:
    service.frontend.close_session(request.session_id)
    return PlainText()


class StartProfileRequest(Body):
    output_dir: str | None = None
    start_step: int | None = None
    num_steps: int | None = None
    activities: list[str] | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None
    profile_by_stage: bool | None = None
    profile_id: str | None = None
    profile_prefix: str | None = None


async def start_profile(service: Service, request: StartProfileRequest) -> PlainText:
    options = {name: getattr(request, name) for name in StartProfileRequest.__annotations__}
    await service.frontend.control.start_profile(**options)
    return PlainText("Start profiling.\n")


async def stop_profile(service: Service, request: Body) -> PlainText:
    paths = await service.frontend.control.stop_profile()
    return PlainText("".join(f"{line}\n" for line in ["Stop profiling.", *paths]))


ROUTES = (
    admin_route("/start_profile", start_profile, StartProfileRequest, "Record steps", EITHER),
    admin_route("/stop_profile", stop_profile, Body, "Finish the profile", EITHER),
    admin_route("/pause_generation", pause_generation, PauseRequest, "Make requests wait"),
    admin_route("/continue_generation", continue_generation, ContinueRequest, "End a pause"),
    Route(("/is_paused",), GET, is_paused, Body, "Tell whether generation is paused", scope="loaded"),
    admin_route("/release_memory_occupation", release_memory, MemoryRequest, "Sleep", EITHER),
    admin_route("/resume_memory_occupation", resume_memory, MemoryRequest, "Wake", EITHER),
    Route(("/is_sleeping",), GET, is_sleeping, Body, "Tell whether memory is released", scope="loaded"),
    Route(("/flush_cache",), EITHER, flush_cache, FlushRequest, "Empty the prefix cache", scope="loaded"),
    Route(("/abort_request",), POST, abort_request, AbortRequest, "End one request or all", scope="server"),
    Route(("/open_session",), EITHER, open_session, OpenSessionRequest, "Open a session"),
    Route(("/close_session",), EITHER, close_session, CloseSessionRequest, "Close a session", scope="loaded"),
)
