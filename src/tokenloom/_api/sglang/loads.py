"""How busy each rank is, in the shapes that routers poll."""

from datetime import UTC, datetime
from typing import Any, Literal

from tokenloom._api.decoding import Body
from tokenloom._api.service import PlainText, Service
from tokenloom._api.transport.query import Query
from tokenloom._frontend.monitor.info import package_version, rank_loads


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
        "num_unhandled_reqs": service.frontend.unfinished_choices,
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
