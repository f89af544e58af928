"""/encode and /classify."""

import msgspec

from tokenloom._api.pooling_options import InputInfo, PoolingOptions, split_batch
from tokenloom._api.service import Route, Service
from tokenloom._frontend.pooling.vectors import floats, pool
from tokenloom._frontend.replies.long_lists import lazily
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta
from tokenloom._protocol.pooling import Task


class EncodeRequest(PoolingOptions, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    dimensions: int | None = None


class EncodeReply(msgspec.Struct):
    embedding: list[float]  # or a classifier's logits
    meta_info: InputInfo


async def encode(service: Service, request: EncodeRequest) -> EncodeReply | list[EncodeReply]:
    return await _answer(service, request, None)


async def classify(service: Service, request: EncodeRequest) -> EncodeReply | list[EncodeReply]:
    return await _answer(service, request, "classify")


async def _answer(
    service: Service, request: EncodeRequest, task: Task | None
) -> EncodeReply | list[EncodeReply]:
    if request.text is not None and request.input_ids is None:
        inputs, is_batch = split_batch(request.text, "text")
    elif request.input_ids is not None and request.text is None:
        inputs, is_batch = split_batch(request.input_ids, "input_ids")
    else:
        raise RequestError("Give exactly one of text and input_ids.", param="text")
    request.lora_path = service.frontend.adapters.choose(request.model, request.lora_path)
    results = await pool(
        service.frontend, request.to_call(service.frontend, inputs, task, request.dimensions)
    )
    return lazily(results, _reply, len(results[0].embedding or b"") // 4) if is_batch else _reply(results[0])


def _reply(result: Delta) -> EncodeReply:
    return EncodeReply(floats(result), InputInfo.of(result))


ROUTES = (
    Route(("/encode",), ("POST", "PUT"), encode, EncodeRequest, "Embed texts, natively", task="embed"),
    Route(("/classify",), ("POST", "PUT"), classify, EncodeRequest, "Get class logits", task="classify"),
)
