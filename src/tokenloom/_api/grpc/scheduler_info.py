"""What the scheduler service tells a router about the model, the server and its load."""

import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import msgspec
from google.protobuf.descriptor import Descriptor
from smg_grpc_proto.generated import sglang_scheduler_pb2 as messages

from tokenloom._api.grpc.call import Call, Reply
from tokenloom._api.grpc.fields import set_fields
from tokenloom._frontend.tokenizer import Tokenizer

_STARTED = time.time()


async def model_info(call: Call, message: Any) -> Reply:
    frontend = call.service.frontend
    info = await call.json("/model_info")
    sampling_defaults = msgspec.structs.asdict(frontend.defaults)
    end_tokens = sampling_defaults.pop("end_tokens")
    labels = info.get("id2label") or {}
    return _known(messages.GetModelInfoResponse.DESCRIPTOR, info) | {
        "max_context_length": frontend.info.context_length,
        "max_req_input_len": frontend.info.max_sequence_tokens - 1,
        "vocab_size": frontend.info.vocab_size,
        "supports_vision": info["has_image_understanding"],
        "eos_token_ids": end_tokens,
        "bos_token_id": special_id(frontend.tokenizer, "bos_token"),
        "pad_token_id": special_id(frontend.tokenizer, "pad_token"),
        "id2label_json": msgspec.json.encode(labels) if labels else "",
        "num_labels": len(labels),
        # The router fills these in, because the wire cannot say that a field was left out.
        "default_sampling_params_json": msgspec.json.encode(sampling_defaults),
    }


async def server_info(call: Call, message: Any) -> Reply:
    frontend = call.service.frontend
    settings = msgspec.json.decode(msgspec.json.encode(await call.answer("/server_info")))
    del settings["internal_states"]  # the same again
    limits = {name: settings[name] for name in ("status", "max_total_num_tokens", "max_req_input_len")}
    return {
        "server_args": settings,
        "scheduler_info": limits,
        "active_requests": frontend.unfinished_choices,
        "is_paused": frontend.control.paused is not None,
        "uptime_seconds": time.time() - _STARTED,
        "start_time": {"seconds": int(_STARTED)},
        "sglang_version": settings["version"],
        "server_type": "grpc",
        "max_total_num_tokens": settings["max_total_num_tokens"],
    }


async def loads(call: Call, message: Any) -> Reply:
    include = ",".join(message.include) or "all"
    answer = await call.json("/v1/loads", include=include, **set_fields(message, "include"))
    ranks = [
        _known(messages.SchedulerLoad.DESCRIPTOR, rank)
        | {"num_total_reqs": rank["num_running_reqs"] + rank["num_waiting_reqs"]}
        for rank in answer["loads"]
    ]

    def column(name: str) -> list[Any]:
        return [rank[name] for rank in ranks]

    return {
        "timestamp": answer["timestamp"],
        "version": answer["version"],
        "dp_rank_count": len(ranks),
        "loads": ranks,
        "aggregate": {
            "total_running_reqs": sum(column("num_running_reqs")),
            "total_waiting_reqs": sum(column("num_waiting_reqs")),
            "total_reqs": sum(column("num_total_reqs")),
            "avg_token_usage": fmean(column("token_usage")),
            "avg_throughput": fmean(column("gen_throughput")),
            "avg_utilization": fmean(column("utilization")),
        },
    }


def _known(schema: Descriptor, values: Mapping[str, Any]) -> Reply:
    """The part of a JSON object that a message has fields for."""
    reply: Reply = {}
    for field in schema.fields:
        if (value := values.get(field.name)) is None:
            continue
        if field.message_type is not None:
            reply[field.name] = _known(field.message_type, value)
        else:
            reply[field.name] = int(value) if field.type == field.TYPE_INT32 else value
    return reply


def special_id(tokenizer: Tokenizer, name: str) -> int | None:
    token = tokenizer.config.get(name)
    return tokenizer.token_id(token) if isinstance(token, str) else None
