"""/tokenize and /detokenize."""

import asyncio
from typing import Any

import msgspec

from tokenloom._api.bodies import Body, convert
from tokenloom._api.openai.models import check_model
from tokenloom._api.service import POST, Route, Service, check_batch_size
from tokenloom._frontend.chat import Conversation
from tokenloom._frontend.chat.conversation import Message, Tool
from tokenloom._frontend.offload import offload_if_costly
from tokenloom._frontend.replies.long_lists import as_it_is, lazily
from tokenloom._protocol.errors import RequestError


class TokenizeRequest(Body, kw_only=True):
    model: str | None = None
    prompt: str | list[str] | None = None
    add_special_tokens: bool = True  # for `prompt`: a chat template writes its own
    messages: list[Message] | None = None
    tools: list[Tool] = msgspec.field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class Tokens(msgspec.Struct):
    tokens: list[Any]
    count: int | list[int]
    max_model_len: int


class DetokenizeRequest(Body, kw_only=True):
    model: str | None = None
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


class Text(msgspec.Struct):
    text: str | list[str]


async def tokenize(service: Service, request: TokenizeRequest) -> Tokens:
    frontend, context_length = service.frontend, service.frontend.info.context_length
    check_model(frontend, request.model)
    match request.prompt, request.messages:
        case str(text), None:
            ids = await frontend.encode(text, request.add_special_tokens)
        case list(texts), None:
            check_batch_size(len(texts), "prompt")
            batch = []
            for text in texts:
                batch.append(await frontend.encode(text, request.add_special_tokens))
                await asyncio.sleep(0)  # a long batch must not stall the streams
            return Tokens(
                [lazily(ids, as_it_is, 1) for ids in batch], [len(ids) for ids in batch], context_length
            )
        case None, list(messages):
            conversation = Conversation(
                messages=messages,
                tools=request.tools,
                chat_template_kwargs=request.chat_template_kwargs,
                add_generation_prompt=request.add_generation_prompt,
                continue_final_message=request.continue_final_message,
            )
            prompt = await service.chat.offload(lambda: service.chat.render(conversation))
            ids = await frontend.encode(prompt, add_special_tokens=False)
        case _:
            raise RequestError("Give exactly one of prompt and messages.", param="prompt")
    return Tokens(lazily(ids, as_it_is, 1), len(ids), context_length)


async def detokenize(service: Service, request: DetokenizeRequest) -> Text:
    check_model(service.frontend, request.model)
    is_batch = bool(request.tokens) and isinstance(request.tokens[0], list)
    lists = request.tokens if is_batch else [request.tokens]
    batch = await offload_if_costly(lambda: convert(lists, list[list[int]], "tokens"))
    check_batch_size(len(batch), "tokens")
    texts = []
    for ids in batch:
        texts.append(await service.frontend.decode(ids, request.skip_special_tokens))
        await asyncio.sleep(0)
    return Text(lazily(texts, as_it_is, max(map(len, batch))) if is_batch else texts[0])


ROUTES = (
    Route(("/tokenize", "/v1/tokenize"), POST, tokenize, TokenizeRequest, "Text to token ids"),
    Route(("/detokenize", "/v1/detokenize"), POST, detokenize, DetokenizeRequest, "Ids to text"),
)
