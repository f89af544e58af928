"""sglang.grpc.scheduler.SglangScheduler: what SGLang's router speaks. The router handles all text."""

import asyncio
import hashlib
import io
import time
import zipfile
from collections.abc import AsyncGenerator, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from google.protobuf.descriptor import Descriptor, ServiceDescriptor
from smg_grpc_proto.generated import sglang_scheduler_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as messages

from tokenloom._api.grpc import scheduler_generate
from tokenloom._api.grpc.call import Call, Method, Reply
from tokenloom._api.grpc.fields import refuse, rename, set_fields
from tokenloom._api.grpc.scheduler_generate import AdapterIds
from tokenloom._api.service import Services
from tokenloom._checkpoints.folder import model_folder
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.frontend import Frontend
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.sampling import CHECKPOINT_OPTIONS

SCHEMA: ServiceDescriptor = sglang_scheduler_pb2.DESCRIPTOR.services_by_name["SglangScheduler"]

_CHUNK_BYTES = 64 << 10


def methods(services: Services) -> dict[str, Method]:
    # Read now, since a trainer may delete the first checkpoint before a router asks.
    tokenizer_files = _tokenizer_files(services.loaded().frontend) if services.is_single else None
    adapters = AdapterIds()
    return {
        "Generate": partial(scheduler_generate.generate, adapters),
        "Embed": _embed,
        "HealthCheck": _health_check,
        "Abort": _abort,
        "GetModelInfo": model_info,
        "GetServerInfo": server_info,
        "GetLoads": loads,
        "FlushCache": partial(_attempt, "/flush_cache"),
        "StartProfile": partial(_attempt, "/start_profile"),
        "StopProfile": partial(_attempt, "/stop_profile"),
        "GetTokenizer": partial(_tokenizer, tokenizer_files),
        "LoadLoRAAdapter": adapters.load,
        "UnloadLoRAAdapter": adapters.unload,
        "ListLoadedLoRAAdapters": adapters.describe,
    }


async def _attempt(path: str, call: Call, message: Any) -> Reply:
    return await call.outcome(path, **rename(set_fields(message), timeout_s="timeout"))


async def _embed(call: Call, message: Any) -> Reply:
    fields = scheduler_generate.prompt_fields(message, "sampling_params")  # the schema calls those a dummy
    if not any(message.token_type_ids):
        fields.pop("token_type_ids", None)
    refuse(fields, "token_type_ids", "is_cross_encoder", "texts")
    _strip_padding(fields["input_ids"], (await call.use("/encode")).frontend.tokenizer)
    embedding = (await call.answer("/encode", **fields)).embedding
    return {
        "embedding": embedding,
        "embedding_dim": len(embedding),
        "prompt_tokens": len(fields["input_ids"]),
    }


def _strip_padding(ids: list[int], tokenizer: Tokenizer) -> None:
    """The router pads if tokenizer.json says so, and sends no mask. A pad that also ends texts must stay."""
    pad = special_id(tokenizer, "pad_token")
    if pad not in (special_id(tokenizer, "eos_token"), *tokenizer.encode("")):
        while ids and ids[-1] == pad:
            ids.pop()


async def _health_check(call: Call, message: Any) -> Reply:
    try:
        await call.answer("/health")
    except RequestError as error:
        return {"healthy": False, "message": str(error)}
    return {"healthy": True, "message": "The engine is ready."}


async def _abort(call: Call, message: Any) -> Reply:
    await call.answer("/abort_request", rid=message.request_id)
    return {"success": True}


def _tokenizer_files(frontend: Frontend) -> dict[str, bytes]:
    return read_files(frontend.tokenizer.folder, model_folder(frontend.config.model_path))


async def _tokenizer(files: dict[str, bytes] | None, call: Call, message: Any) -> AsyncGenerator[Reply, None]:
    if files is None:
        files = await asyncio.to_thread(_tokenizer_files, (await call.use("/tokenize")).frontend)
    data = await asyncio.to_thread(bundle, files)
    for start in range(0, len(data), _CHUNK_BYTES):
        end = start + _CHUNK_BYTES
        yield {
            "data": data[start:end],
            "sha256": hashlib.sha256(data).hexdigest() if end >= len(data) else "",
        }


_STARTED = time.time()


async def model_info(call: Call, message: Any) -> Reply:
    frontend = call.service.frontend
    info = await call.json("/model_info")
    sampling_defaults = {name: getattr(frontend.defaults.sampling, name) for name in CHECKPOINT_OPTIONS}
    labels = info.get("id2label") or {}
    return _known(messages.GetModelInfoResponse.DESCRIPTOR, info) | {
        "max_context_length": frontend.info.context_length,
        "max_req_input_len": frontend.info.max_sequence_tokens - 1,
        "vocab_size": frontend.info.vocab_size,
        "supports_vision": info["has_image_understanding"],
        "eos_token_ids": frontend.defaults.end_tokens,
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
        "active_requests": frontend.unfinished_sequences,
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
    replicas = [
        _known(messages.SchedulerLoad.DESCRIPTOR, replica)
        | {"num_total_reqs": replica["num_running_reqs"] + replica["num_waiting_reqs"]}
        for replica in answer["loads"]
    ]

    def column(name: str) -> list[Any]:
        return [replica[name] for replica in replicas]

    return {
        "timestamp": answer["timestamp"],
        "version": answer["version"],
        "dp_rank_count": len(replicas),
        "loads": replicas,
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


_FILES = (
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def read_files(*folders: Path) -> dict[str, bytes]:
    """Takes each file from the first folder that has it."""
    paths = {name: folder / name for name in _FILES for folder in folders[::-1] if (folder / name).is_file()}
    return {name: path.read_bytes() for name, path in paths.items()}


def bundle(files: dict[str, bytes]) -> bytes:
    """The same files always give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()
