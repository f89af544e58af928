"""sglang.runtime.v1.SglangService: the HTTP API's operations, at the level of text."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from importlib import resources
from typing import Any

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, struct_pb2
from google.protobuf.descriptor import ServiceDescriptor

from tokenloom._api.grpc import runtime_generate, runtime_openai
from tokenloom._api.grpc.call import Call, Method, Reply, message_of
from tokenloom._api.grpc.fields import set_fields
from tokenloom._api.grpc.health import state_changes


def _load_schema() -> ServiceDescriptor:
    """runtime.binpb is runtime.proto, compiled. Unlike generated code, it suits every release of protobuf."""
    compiled = resources.files(__package__).joinpath("runtime.binpb").read_bytes()
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    pool: descriptor_pool.DescriptorPool = struct_pb2.DESCRIPTOR.pool  # the default one, with our one import
    pool.AddSerializedFile(file.SerializeToString())
    return pool.FindServiceByName("sglang.runtime.v1.SglangService")


SCHEMA = _load_schema()


def methods() -> dict[str, Method]:
    return {
        "TextGenerate": runtime_generate.text_generate,
        "Generate": runtime_generate.generate,
        "TextEmbed": partial(_pool, "/encode"),
        "Embed": partial(_pool, "/encode"),
        "Classify": partial(_pool, "/classify"),
        "Tokenize": _tokenize,
        "Detokenize": _detokenize,
        "HealthCheck": _health_check,
        "WatchEngineState": _StateWatch().stream,
        "GetModelInfo": _model_info,
        "GetServerInfo": _server_info,
        "ListModels": _list_models,
        "GetLoad": _load,
        "Abort": _abort,
        "FlushCache": partial(_attempt, "/flush_cache"),
        "PauseGeneration": partial(_command, "/pause_generation"),
        "ContinueGeneration": partial(_command, "/continue_generation"),
        "StartProfile": partial(_command, "/start_profile"),
        "StopProfile": partial(_command, "/stop_profile"),
        "UpdateWeightsFromDisk": partial(_attempt, "/update_weights_from_disk"),
        "ChatComplete": partial(runtime_openai.streamed, "/v1/chat/completions"),
        "Complete": partial(runtime_openai.streamed, "/v1/completions"),
        "OpenAIEmbed": partial(runtime_openai.whole, "/v1/embeddings"),
        "OpenAIClassify": partial(runtime_openai.whole, "/v1/classify"),
        "Score": partial(runtime_openai.whole, "/v1/score"),
        "Rerank": partial(runtime_openai.whole, "/v1/rerank"),
    }


async def _command(path: str, call: Call, message: Any) -> Reply:
    return {"message": message_of(await call.json(path, **set_fields(message)))}


async def _attempt(path: str, call: Call, message: Any) -> Reply:
    return await call.outcome(path, **set_fields(message))


async def _pool(path: str, call: Call, message: Any) -> Reply:
    answer = await call.json(path, **set_fields(message, "trace_headers"))
    return {"embedding": answer["embedding"], "meta_info": runtime_generate.json_values(answer["meta_info"])}


async def _tokenize(call: Call, message: Any) -> Reply:
    answer: Reply = await call.json("/tokenize", prompt=message.text, **set_fields(message, "text"))
    return answer | {"input_text": message.text}


async def _detokenize(call: Call, message: Any) -> Reply:
    return {"text": (await call.answer("/detokenize", tokens=list(message.tokens))).text}


async def _health_check(call: Call, message: Any) -> Reply:
    return {"healthy": call.service.frontend.health.state == "ready"}


async def _model_info(call: Call, message: Any) -> Reply:
    info = await call.json("/model_info")
    return {"model_path": info["model_path"], "json_info": msgspec.json.encode(info)}


async def _server_info(call: Call, message: Any) -> Reply:
    return {"json_info": msgspec.json.encode(await call.answer("/server_info"))}


async def _list_models(call: Call, message: Any) -> Reply:
    cards = (await call.json("/v1/models"))["data"]
    kept = ("id", "root", "parent", "max_model_len")
    return {"models": [{name: card.get(name) for name in kept} for card in cards]}


async def _load(call: Call, message: Any) -> Reply:
    return {"json_info": msgspec.json.encode((await call.json("/v1/loads", **set_fields(message)))["loads"])}


async def _abort(call: Call, message: Any) -> Reply:
    await call.answer("/abort_request", **set_fields(message))
    return {"success": True}


class _StateWatch:
    """A revision names one state for all watchers. Changes that nobody saw share one."""

    def __init__(self) -> None:
        self._instance_id = time.time_ns()
        self._revision = 0
        self._state: Reply = {}

    async def stream(self, call: Call, message: Any) -> AsyncGenerator[Reply, None]:
        frontend, sent = call.service.frontend, 0
        async with aclosing(state_changes(frontend)) as changes:
            async for _ in changes:
                server_info = await _server_info(call, message)
                state = await _health_check(call, message) | {
                    "is_pause": frontend.control.paused is not None,
                    "model_info": await _model_info(call, message),
                }
                if state != self._state:
                    self._state = state
                    self._revision += 1
                if sent != self._revision:
                    sent = self._revision
                    yield state | {
                        "instance_id": self._instance_id,
                        "revision": sent,
                        "server_info": server_info,
                    }
