"""The model, and the settings in force."""

from typing import Any

from tokenloom._api.bodies import Body
from tokenloom._api.service import Service
from tokenloom._frontend.monitor import info
from tokenloom._frontend.monitor.info import package_version as package_version


class InternalStateRequest(Body):
    server_args: dict[str, Any]


async def model_info(service: Service, request: Body) -> dict[str, Any]:
    return info.model_info(service.frontend)


async def server_info(service: Service, request: Body) -> dict[str, Any]:
    incremental = service.incremental_streaming_output
    return await info.server_info(service.frontend, incremental_streaming_output=incremental)


async def get_internal_state(service: Service, request: Body) -> list[dict[str, Any]]:
    return await info.internal_states(service.frontend)


async def set_internal_state(service: Service, request: InternalStateRequest) -> list[bool]:
    return [True] * await service.frontend.control.set_settings(request.server_args)
