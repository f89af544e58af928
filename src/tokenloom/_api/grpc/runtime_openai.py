"""The runtime methods that carry an HTTP route's JSON. A refusal is a reply with its HTTP status."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec

from tokenloom._api.decoding import decode
from tokenloom._api.errors import as_request_error, error_reply
from tokenloom._api.grpc.call import Call, Reply
from tokenloom._frontend.offload import aside_if_large

_encode = msgspec.json.Encoder().encode


async def whole(path: str, call: Call, message: Any) -> Reply:
    try:
        return {"json_body": _encode(await _answer(path, call, message)), "status_code": 200}
    except Exception as error:
        body, status = _refusal(error)
        return {"json_body": body, "status_code": status}


async def streamed(path: str, call: Call, message: Any) -> AsyncGenerator[Reply, None]:
    last, status = b"", 200
    try:
        answer = await _answer(path, call, message)
        if isinstance(answer, AsyncGenerator):
            async with aclosing(answer) as events:
                async for event in events:
                    yield {"json_chunk": _encode(event)}
        else:
            last = _encode(answer)
    except Exception as error:
        last, status = _refusal(error)
    yield {"json_chunk": last, "finished": True, "status_code": status}


async def _answer(path: str, call: Call, message: Any) -> object:
    route, data = call.route(path), message.json_body
    return await route.handler(
        call.service, await aside_if_large(data, lambda: decode(data, route.body_type))
    )


def _refusal(error: Exception) -> tuple[bytes, int]:
    reply = error_reply(as_request_error(error))
    return _encode(reply), reply.error.code
