"""What routers and operators poll: health, each replica's load, the model and the settings in force."""

import asyncio
import contextlib
import os
import time
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec.structs import replace

from tokenloom._api.bodies import Body
from tokenloom._api.model_health import model_health
from tokenloom._api.service import GET, PlainText, Route, Service, Services, admin_route
from tokenloom._api.transport.query import Query
from tokenloom._frontend.monitor import info
from tokenloom._protocol.errors import RequestError

_PROBE_SECONDS = 20
_LOOK_SECONDS = 0.25


async def health(services: Services, request: Body) -> PlainText:
    """The message of a 503 names the state."""
    return await model_health(services, request.model)


async def health_generate(services: Services, request: Body) -> PlainText:
    """It loads no model, and probes the named one or else each that is ready."""
    is_named = request.model and not services.is_single
    for model in [await services.find(request.model)] if is_named else list(services.offered):
        if model.service is not None and (is_named or services.is_single or model.state == "ready"):
            await _probe(model.service)
    return await health(services, request)


async def _probe(service: Service) -> None:
    """Probes only an idle engine: the watchdog checks a busy one, and a suspended one would not answer."""
    frontend = service.frontend
    frontend.health.require_ready()
    if not frontend.unfinished_sequences and not frontend.health.is_suspended:
        rid = os.urandom(16).hex()
        frontend.monitor.unwatched.add(rid)
        probe = asyncio.create_task(_generate_a_token(service, rid))
        deadline = time.monotonic() + _PROBE_SECONDS
        try:
            while not probe.done() and not frontend.health.is_suspended:
                frontend.health.require_ready()
                if time.monotonic() > deadline:
                    raise RequestError(
                        f"The engine is stuck: it gave no token in {_PROBE_SECONDS} seconds.", 503
                    )
                await asyncio.wait([probe], timeout=_LOOK_SECONDS)
        finally:
            probe.cancel()
            frontend.monitor.unwatched.remove(rid)


async def _generate_a_token(service: Service, rid: str) -> None:
    with contextlib.suppress(RequestError):  # an engine that refuses work, as with a full queue, is alive
        await service.results([replace(service.frontend.health_probe(), rid=rid)])


class LoadsRequest(Query):
    dp_rank: int | None = None
    include: str = "all"  # names of sections, between commas
    format: Literal["json", "prometheus"] = "json"


async def loads(service: Service, request: LoadsRequest) -> dict[str, Any] | PlainText:
    sections = [name.strip() for name in request.include.split(",") if name.strip()]
    replicas = await info.replica_loads(service.frontend, sections, request.dp_rank)
    if request.format == "prometheus":
        return PlainText(_as_gauges(replicas))
    return {
        "timestamp": datetime.now(UTC).isoformat(),
        "version": info.package_version(),
        "accelerator": service.frontend.info.device,
        "num_accelerators": len(replicas),
        "num_unhandled_reqs": service.frontend.unfinished_sequences,
        "loads": replicas,
    }


async def get_load(service: Service, request: Body) -> list[dict[str, int]]:
    return [
        {
            "dp_rank": load.dp_rank,
            "num_reqs": load.num_running_reqs + load.num_waiting_reqs,
            "num_waiting_reqs": load.num_waiting_reqs,
            "num_tokens": load.num_total_tokens,
        }
        for load in await service.frontend.control.loads()
    ]


def _as_gauges(replicas: list[dict[str, Any]]) -> str:
    samples: dict[str, list[str]] = {}
    for replica in replicas:
        for name, value in replica.items():
            nested = {f"{name}_{key}": each for key, each in value.items()} if isinstance(value, dict) else {}
            for gauge, number in (nested or {name: value}).items():
                if gauge != "dp_rank" and isinstance(number, int | float):
                    line = f'sglang_{gauge}{{dp_rank="{replica["dp_rank"]}"}} {number}\n'
                    samples.setdefault(gauge, [f"# TYPE sglang_{gauge} gauge\n"]).append(line)
    return "".join(line for lines in samples.values() for line in lines)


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


ROUTES = (
    Route(
        ("/health", "/ready"),
        GET,
        health,
        Body,
        "Check that the engine is up",
        needs_key=False,
        scope="server",
    ),
    Route(
        ("/health_generate",),
        GET,
        health_generate,
        Body,
        "Generate one token",
        needs_key=False,
        scope="server",
    ),
    Route(("/v1/loads",), GET, loads, LoadsRequest, "Report each replica's load", scope="loaded"),
    Route(("/get_load",), GET, get_load, Body, "Report the load, for older routers", scope="loaded"),
    Route(("/get_internal_state",), GET, get_internal_state, Body, "List the live settings", scope="loaded"),
    admin_route(
        "/set_internal_state",
        set_internal_state,
        InternalStateRequest,
        "Change live settings",
        ("POST", "PUT"),
    ),
    Route(("/model_info", "/get_model_info"), GET, model_info, Body, "Describe the model", scope="loaded"),
    Route(
        ("/server_info", "/get_server_info"),
        GET,
        server_info,
        Body,
        "List the settings in force",
        scope="loaded",
    ),
)
