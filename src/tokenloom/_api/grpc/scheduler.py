"""sglang.grpc.scheduler.SglangScheduler: what SGLang's router speaks. The router handles all text."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor
from smg_grpc_proto.generated import sglang_scheduler_pb2

from tokenloom._api.grpc import scheduler_generate, scheduler_info
from tokenloom._api.grpc.call import Call, Method, Reply
from tokenloom._api.grpc.fields import refuse, rename, set_fields
from tokenloom._api.grpc.scheduler_adapters import AdapterIds
from tokenloom._api.grpc.tokenizer_bundle import bundle, read_files
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.tokenizer import Tokenizer
from tokenloom._protocol.errors import RequestError

SCHEMA: ServiceDescriptor = sglang_scheduler_pb2.DESCRIPTOR.services_by_name["SglangScheduler"]

_CHUNK_BYTES = 64 << 10


def methods(frontend: Frontend) -> dict[str, Method]:
    # Read now, since a trainer may delete the first checkpoint before a router asks.
    tokenizer_files = read_files(frontend.tokenizer.folder, Path(frontend.config.model_path))
    adapters = AdapterIds()
    return {
        "Generate": partial(scheduler_generate.generate, adapters),
        "Embed": _embed,
        "HealthCheck": _health_check,
        "Abort": _abort,
        "GetModelInfo": scheduler_info.model_info,
        "GetServerInfo": scheduler_info.server_info,
        "GetLoads": scheduler_info.loads,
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
    _strip_padding(fields["input_ids"], call.service.frontend.tokenizer)
    embedding = (await call.answer("/encode", **fields)).embedding
    return {
        "embedding": embedding,
        "embedding_dim": len(embedding),
        "prompt_tokens": len(fields["input_ids"]),
    }


def _strip_padding(ids: list[int], tokenizer: Tokenizer) -> None:
    """The router pads if tokenizer.json says so, and sends no mask. A pad that also ends texts must stay."""
    pad = scheduler_info.special_id(tokenizer, "pad_token")
    if pad not in (scheduler_info.special_id(tokenizer, "eos_token"), *tokenizer.encode("")):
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


async def _tokenizer(files: dict[str, bytes], call: Call, message: Any) -> AsyncGenerator[Reply, None]:
    data = await asyncio.to_thread(bundle, files)
    for start in range(0, len(data), _CHUNK_BYTES):
        end = start + _CHUNK_BYTES
        yield {
            "data": data[start:end],
            "sha256": hashlib.sha256(data).hexdigest() if end >= len(data) else "",
        }
