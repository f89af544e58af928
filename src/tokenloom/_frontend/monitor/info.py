"""What an engine says about itself. The frontend is never given a key, so it cannot reveal one."""

from collections.abc import Collection
from typing import Any

import msgspec

from tokenloom._frontend.frontend import Frontend
from tokenloom._protocol.control import Load
from tokenloom._protocol.drafting import drafter_needs
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.settings import DEFAULT_CHUNK_TOKENS

_SECTIONS = {
    "memory": "memory",
    "spec": "speculative",
    "lora": "lora",
    "disagg": "disaggregation",
    "hicache": "hicache",
    "queues": "queues",
}
_LOAD_SECONDS = 1.0  # a router that asks for the settings must not wait for a long step


def package_version() -> str:
    from importlib import metadata  # slow to import, and rarely needed

    try:
        return metadata.version("tokenloom")
    except metadata.PackageNotFoundError:  # run from a source tree
        return "unknown"


def model_info(frontend: Frontend) -> dict[str, Any]:
    config, info, weights = frontend.config, frontend.info, frontend.control.weights
    return {
        "model_path": weights.folder,
        "served_model_name": frontend.model_name,
        "tokenizer_path": config.tokenizer_path or config.model_path,
        "is_generation": info.pooler is None,
        **({"id2label": dict(enumerate(info.pooler.labels))} if info.pooler and info.pooler.labels else {}),
        "weight_version": weights.version,
        "system_fingerprint": frontend.receipts.fingerprint(weights.identity),
        "disaggregation_mode": config.disaggregation_mode,
        "preferred_sampling_params": None,
        "load_format": "safetensors",
        "tool_call_parser": config.tool_call_parser,
        "reasoning_parser": config.reasoning_parser,
        "has_image_understanding": info.image_tiling is not None and frontend.control.state.has_tower,
        "has_audio_understanding": False,
        "model_type": info.model_type,
        "architectures": info.architectures,
    }


async def server_info(frontend: Frontend, **server_settings: object) -> dict[str, Any]:
    settings = _settings(frontend) | server_settings
    try:
        loads: list[Load] = await frontend.control.loads(_LOAD_SECONDS)
    except RequestError:
        loads = []
    return {
        **settings,
        "status": frontend.health.state,
        "rank_outages": frontend.health.outages,
        "max_total_num_tokens": frontend.info.max_total_tokens,
        "max_req_input_len": frontend.info.max_sequence_tokens - 1,
        "version": package_version(),
        "internal_states": [settings | _replica_state(load) for load in loads] or [settings],
    }


async def internal_states(frontend: Frontend) -> list[dict[str, Any]]:
    return [_live_settings(frontend) | _replica_state(load) for load in await frontend.control.loads()]


async def replica_loads(
    frontend: Frontend, include: Collection[str] = (), dp_rank: int | None = None
) -> list[dict[str, Any]]:
    """The core always, and those of the sections in `include` that apply. None means all."""
    known = ["core", *_SECTIONS, "all"]
    for name in include:
        if name not in known:
            raise RequestError(
                f"There is no section {name!r}; choose from {', '.join(known)}.", param="include"
            )
    loads = [load for load in await frontend.control.loads() if dp_rank in (None, load.dp_rank)]
    if not loads and dp_rank in range(frontend.config.dp_size):
        raise RequestError(f"Replica {dp_rank} is restarting.", 503)
    if not loads:
        raise RequestError(f"There is no replica {dp_rank}.", param="dp_rank")
    wanted = _SECTIONS if not include or "all" in include else include
    left_out = {field for name, field in _SECTIONS.items() if name not in wanted}
    return [
        {
            field: value
            for field, value in msgspec.structs.asdict(load).items()
            if value is not None and field not in left_out
        }
        for load in loads
    ]


def _live_settings(frontend: Frontend) -> dict[str, Any]:
    """Routers read the chunk's size as a number, so where none is given they get the most that it can be."""
    settings = frontend.control.settings
    return settings | {"chunked_prefill_size": settings["chunked_prefill_size"] or DEFAULT_CHUNK_TOKENS}


def _settings(frontend: Frontend) -> dict[str, Any]:
    control = frontend.control
    settings = {
        **frontend.config.public_settings(),
        **msgspec.to_builtins(msgspec.structs.asdict(frontend.info)),  # chosen where it was left open
        **_live_settings(frontend),
        "model_path": control.weights.folder,
        "served_model_name": frontend.model_name,
        "is_embedding": frontend.info.pooler is not None,
        "tokenizer_path": frontend.config.tokenizer_path or frontend.config.model_path,
        "weight_version": control.weights.version,
        "weights_identity": control.weights.identity,
        "system_fingerprint": frontend.receipts.fingerprint(control.weights.identity),
    }
    del settings["file_stamps"]
    if drafter_needs(frontend.config).drafts:
        totals = frontend.draft_totals.counts
        settings |= {
            "spec_verify_ct": totals.steps,
            "spec_num_correct_drafts": totals.accepted,
            "spec_num_proposed_drafts": totals.drafted,
            "avg_spec_accept_length": totals.accept_length,
        }
    return settings


def _replica_state(load: Load) -> dict[str, Any]:
    return {
        "dp_rank": load.dp_rank,
        "last_gen_throughput": load.gen_throughput,
        "effective_max_running_requests_per_dp": load.max_running_requests,
        "memory_usage": {
            "weight": load.memory["weight_gb"],
            "kvcache": load.memory["kv_cache_gb"],
            "token_capacity": load.memory["token_capacity"],
        },
    }
