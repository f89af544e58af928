"""sglang.runtime.v1.SglangService: the HTTP API's operations, at the level of text."""

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from importlib import resources
from typing import Any

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, struct_pb2
from google.protobuf.descriptor import ServiceDescriptor

from tokenloom._api.bodies import decode
from tokenloom._api.error_replies import as_request_error
from tokenloom._api.grpc.call import Call, Method, Reply, message_of
from tokenloom._api.grpc.fields import Fields, refuse, rename, set_fields, with_placement
from tokenloom._api.grpc.health_service import state_changes
from tokenloom._api.service import Route
from tokenloom._api.sglang.generate import GenerateResult
from tokenloom._frontend.requests.json_bodies import decode_within_budget
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.peer_spellings import choice_regex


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
        "TextGenerate": text_generate,
        "Generate": generate,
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
        "ChatComplete": partial(_openai_streamed, "/v1/chat/completions"),
        "Complete": partial(_openai_streamed, "/v1/completions"),
        "OpenAIEmbed": partial(_openai_whole, "/v1/embeddings"),
        "OpenAIClassify": partial(_openai_whole, "/v1/classify"),
        "Score": partial(_openai_whole, "/v1/score"),
        "Rerank": partial(_openai_whole, "/v1/rerank"),
    }


async def _command(path: str, call: Call, message: Any) -> Reply:
    return {"message": message_of(await call.json(path, **set_fields(message)))}


async def _attempt(path: str, call: Call, message: Any) -> Reply:
    return await call.outcome(path, **set_fields(message))


async def _pool(path: str, call: Call, message: Any) -> Reply:
    answer = await call.json(path, **set_fields(message, "trace_headers"))
    return {"embedding": answer["embedding"], "meta_info": json_values(answer["meta_info"])}


async def _tokenize(call: Call, message: Any) -> Reply:
    answer: Reply = await call.json("/tokenize", prompt=message.text, **set_fields(message, "text"))
    return answer | {"input_text": message.text}


async def _detokenize(call: Call, message: Any) -> Reply:
    return {"text": (await call.answer("/detokenize", tokens=list(message.tokens))).text}


async def _health_check(call: Call, message: Any) -> Reply:
    return {"healthy": call.services.is_ready}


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
        sent = 0
        async with aclosing(state_changes(call.services)) as changes:
            async for _ in changes:
                server_info = await _server_info(call, message)
                state = await _health_check(call, message) | {
                    "is_pause": call.service.frontend.control.paused is not None,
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


_HINTS = ("kv_hints", "session_id")  # they steer routers and caches, and cannot change the reply


async def text_generate(call: Call, message: Any) -> AsyncGenerator[Reply, None]:
    async with aclosing(_results(call, message, text=message.text)) as results:
        async for result, reply in results:
            yield reply | {"text": result.text}


async def generate(call: Call, message: Any) -> AsyncGenerator[Reply, None]:
    async with aclosing(_results(call, message, input_ids=list(message.input_ids))) as results:
        async for result, reply in results:
            yield reply | {
                "output_ids": result.output_ids,
                "text": result.text if message.return_text else None,
            }


def json_values(meta_info: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: msgspec.json.encode(value) for name, value in meta_info.items()}


async def _results(
    call: Call, message: Any, **prompt: Any
) -> AsyncGenerator[tuple[GenerateResult, Reply], None]:
    """Each result, with the reply fields that both methods have."""
    fields = with_placement(set_fields(message, "trace_headers", "return_text", *prompt, *_HINTS))
    refuse(fields, "max_thinking_tokens")
    sampling = fields["sampling_params"] = _sampling(fields.get("sampling_params", {}))
    answer = await call.answer("/generate", **fields, **prompt)
    unfinished = sampling.get("n", 1)
    async with aclosing(answer if message.stream else _as_events(answer)) as results:
        async for result in results:
            meta_info = msgspec.to_builtins(result.meta_info)
            if result.index is not None:
                meta_info["index"] = result.index
            unfinished -= result.meta_info.finish_reason is not None
            yield result, {"meta_info": json_values(meta_info), "finished": not unfinished}


async def _as_events(answer: GenerateResult | list[GenerateResult]) -> AsyncGenerator[GenerateResult, None]:
    if isinstance(answer, list):
        for index, result in enumerate(answer):
            yield msgspec.structs.replace(result, index=index)
    else:
        yield answer


def _sampling(fields: Fields) -> Fields:
    constraint: Fields = fields.pop("guided_decoding", {})
    if constraint and ("json_schema" in fields or "regex" in fields):
        raise RequestError("guided_decoding excludes json_schema and regex.", param="guided_decoding")
    if "choice" in constraint:
        if not (values := constraint["choice"].get("values")):
            raise RequestError("choice holds no values.", param="choice")
        constraint = {"regex": choice_regex(values)}
    return rename(fields, seed="sampling_seed") | constraint


_encode = msgspec.json.Encoder().encode


async def _openai_whole(path: str, call: Call, message: Any) -> Reply:
    try:
        return {"json_body": _encode(await _openai_answer(path, call, message)), "status_code": 200}
    except Exception as error:
        body, status = _refusal(call.route(path), error)
        return {"json_body": body, "status_code": status}


async def _openai_streamed(path: str, call: Call, message: Any) -> AsyncGenerator[Reply, None]:
    last, status = b"", 200
    try:
        answer = await _openai_answer(path, call, message)
        if isinstance(answer, AsyncGenerator):
            async with aclosing(answer) as events:
                async for event in events:
                    yield {"json_chunk": _encode(event)}
        else:
            last = _encode(answer)
    except Exception as error:
        last, status = _refusal(call.route(path), error)
    yield {"json_chunk": last, "finished": True, "status_code": status}


async def _openai_answer(path: str, call: Call, message: Any) -> object:
    route, data = call.route(path), message.json_body
    request = await decode_within_budget(call.account, data, lambda: decode(data, route.body_type))
    request.model = request.model or call.model
    return await route.handler(await call.use(path, request.model), request)


def _refusal(route: Route, error: Exception) -> tuple[bytes, int]:
    refusal = as_request_error(error)
    return _encode(route.dialect.error(refusal)), refusal.status
