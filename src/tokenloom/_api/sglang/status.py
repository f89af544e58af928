"""What routers poll: health, where the message of a 503 names the state, and each replica's load."""

import asyncio
import contextlib
import os
import time
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec.structs import replace

from tokenloom._api.bodies import Body
from tokenloom._api.service import PlainText, Service
from tokenloom._api.transport.query import Query
from tokenloom._frontend.monitor.info import package_version, rank_loads
from tokenloom._protocol.errors import RequestError

_PROBE_SECONDS = 20
_LOOK_SECONDS = 0.25


async def health(service: Service, request: Body) -> PlainText:
    service.frontend.health.require_ready()
    return PlainText()


async def health_generate(service: Service, request: Body) -> PlainText:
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
    return await health(service, request)


async def _generate_a_token(service: Service, rid: str) -> None:
    with contextlib.suppress(RequestError):  # an engine that refuses work, as with a full queue, is alive
        await service.results([replace(service.frontend.health_probe(), rid=rid)])


class LoadsRequest(Query):
    dp_rank: int | None = None
    include: str = "all"  # names of sections, between commas
    format: Literal["json", "prometheus"] = "json"


async def loads(service: Service, request: LoadsRequest) -> dict[str, Any] | PlainText:
    sections = [name.strip() for name in request.include.split(",") if name.strip()]
    ranks = await rank_loads(service.frontend, sections, request.dp_rank)
    if request.format == "prometheus":
        return PlainText(_as_gauges(ranks))
    return {
        "timestamp": datetime.now(UTC).isoformat(),
        "version": package_version(),
        "accelerator": service.frontend.info.device,
        "num_accelerators": len(ranks),
        "num_unhandled_reqs": service.frontend.unfinished_sequences,
        "loads": ranks,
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


def _as_gauges(ranks: list[dict[str, Any]]) -> str:
    samples: dict[str, list[str]] = {}
    for rank in ranks:
        for name, value in rank.items():
            nested = {f"{name}_{key}": each for key, each in value.items()} if isinstance(value, dict) else {}
            for gauge, number in (nested or {name: value}).items():
                if gauge != "dp_rank" and isinstance(number, int | float):
                    line = f'sglang_{gauge}{{dp_rank="{rank["dp_rank"]}"}} {number}\n'
                    samples.setdefault(gauge, [f"# TYPE sglang_{gauge} gauge\n"]).append(line)
    return "".join(line for lines in samples.values() for line in lines)
