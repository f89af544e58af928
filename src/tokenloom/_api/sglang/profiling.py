"""/start_profile and /stop_profile."""

import msgspec

from tokenloom._api.bodies import Body
from tokenloom._api.service import PlainText, Service
from tokenloom._frontend.control import profiling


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
    await profiling.start_profile(service.frontend.control, **msgspec.structs.asdict(request))
    return PlainText("Start profiling.\n")


async def stop_profile(service: Service, request: Body) -> PlainText:
    paths = await profiling.stop_profile(service.frontend.control)
    return PlainText("".join(f"{line}\n" for line in ["Stop profiling.", *paths]))
