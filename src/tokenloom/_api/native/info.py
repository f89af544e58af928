"""/model_info and /server_info. Handlers are never given the API key, so they cannot leak it."""

from typing import Any

import msgspec

from tokenloom._api.decoding import Body
from tokenloom._api.native.generate import WEIGHT_VERSION
from tokenloom._api.service import Service


def package_version() -> str:
    from importlib import metadata  # slow to import, and rarely needed

    try:
        return metadata.version("tokenloom")
    except metadata.PackageNotFoundError:  # run from a source tree
        return "unknown"


async def model_info(service: Service, request: Body) -> dict[str, Any]:
    config, info = service.frontend.config, service.frontend.info
    return {
        "model_path": config.model_path,
        "served_model_name": service.frontend.model_name,
        "tokenizer_path": config.tokenizer_path or config.model_path,
        "is_generation": info.pooler is None,
        **({"id2label": dict(enumerate(info.pooler.labels))} if info.pooler and info.pooler.labels else {}),
        "weight_version": WEIGHT_VERSION,
        "tool_call_parser": config.tool_call_parser,
        "reasoning_parser": config.reasoning_parser,
        "has_image_understanding": info.image_tiling is not None,
        "has_audio_understanding": False,
        "model_type": info.model_type,
        "architectures": info.architectures,
    }


async def server_info(service: Service, request: Body) -> dict[str, Any]:
    frontend = service.frontend
    settings = {
        **msgspec.structs.asdict(frontend.config),
        **msgspec.structs.asdict(frontend.info),  # what the worker chose replaces what was left open
        "served_model_name": frontend.model_name,
        "is_embedding": frontend.info.pooler is not None,
        "tokenizer_path": frontend.config.tokenizer_path or frontend.config.model_path,
        "incremental_streaming_output": service.incremental_streaming_output,
        "weight_version": WEIGHT_VERSION,
        "tp_size": 1,
        "dp_size": 1,
    }
    if frontend.config.speculative_algorithm != "NONE":
        totals = frontend.draft_totals.counts
        settings |= {
            "spec_verify_ct": totals.steps,
            "spec_num_correct_drafts": totals.accepted,
            "spec_num_proposed_drafts": totals.drafted,
            "avg_spec_accept_length": totals.accept_length,
        }
    return {
        **settings,
        "status": "ready" if frontend.healthy else "stopped",
        "max_total_num_tokens": frontend.info.max_total_tokens,
        "max_req_input_len": frontend.info.max_sequence_tokens - 1,
        "version": package_version(),
        "internal_states": [settings],
    }
