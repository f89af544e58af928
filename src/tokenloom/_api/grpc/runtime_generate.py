"""The runtime service's TextGenerate and Generate, which carry the results of /generate."""

import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec

from tokenloom._api.grpc.call import Call, Reply
from tokenloom._api.grpc.fields import Fields, refuse, rename, set_fields, with_placement
from tokenloom._api.sglang.generate import GenerateResult
from tokenloom._protocol.errors import RequestError

_HINTS = ("kv_hints", "session_id")  # they steer routers and caches, and cannot change the reply
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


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
        constraint = {"regex": "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", value) for value in values)}
    return rename(fields, seed="sampling_seed") | constraint
