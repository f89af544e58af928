"""/v1/responses."""

import os
import time
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tokenloom._api.bodies import Body
from tokenloom._api.chats import ChatOptions, Json, count_prompt, shortened, with_relaxed
from tokenloom._api.dialects import RESPONSES
from tokenloom._api.openai.models import choose_model
from tokenloom._api.openai.options import ONE_PLAIN_REPLY
from tokenloom._api.openai.responses.items import Item, as_messages
from tokenloom._api.openai.responses.output import ResponseWriter
from tokenloom._api.openai.responses.store import Kept, Store, own_store
from tokenloom._api.openai.responses.tools import Tools, tool_choice
from tokenloom._api.service import GET, POST, Events, Route, Service, Services
from tokenloom._frontend.chat.conversation import Conversation, Message
from tokenloom._frontend.chat.events import PreparedChat
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.response_format import ResponseFormat


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None
    summary: str | None = None  # the whole thought is given instead
    mode: Literal["standard"] | None = None


class CacheOptions(msgspec.Struct):
    prewarm: bool = False  # only reads the prompt into the cache


class ResponseRequest(ChatOptions, kw_only=True):
    input: str | list[Item] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] = 0  # the last events repeat them all
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions = msgspec.field(default_factory=CacheOptions)
    store: bool = True
    metadata: dict[str, Any] = msgspec.field(default_factory=dict)

    ignored: ClassVar[frozenset[str]] = (
        ChatOptions.ignored - {"background", "metadata", "prompt_cache_options", "store"}
    ) | {
        "client_metadata",
        "max_tool_calls",  # counts the calls of hosted tools
        "storage_routing",
    }
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChatOptions.unsupported,
        **ONE_PLAIN_REPLY,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
    }
    names: ClassVar[Mapping[str, str]] = {
        **ChatOptions.names,
        "max_new_tokens": "max_output_tokens",
        "max_tokens": "max_output_tokens",
    }


class StoredResponseRequest(Body):
    response_id: str


async def create(service: Service, request: ResponseRequest) -> Json | Events[Json]:
    model = choose_model(service.frontend, request)
    store, response_id = own_store(), f"resp_{os.urandom(16).hex()}"
    prepared, tools, history = await _prepare(service, request, store, response_id)

    def keep(response: Json) -> None:
        if request.store:
            output = [msgspec.convert(item, Item) for item in response["output"]]
            store.add(response, history + [Kept.of(item) for item in output])

    response = _unstarted(service, request, response_id, model)
    encodes_thoughts = "reasoning.encrypted_content" in request.include
    return await ResponseWriter(service, prepared, response, tools, encodes_thoughts, keep).answer(
        request.stream
    )


async def count_tokens(service: Service, request: ResponseRequest) -> Json:
    choose_model(service.frontend, request)
    prepared, _, _ = await _prepare(service, request, own_store(), os.urandom(16).hex())
    return {"object": "response.input_tokens", "input_tokens": await count_prompt(service, prepared)}


async def retrieve(services: Services, request: StoredResponseRequest) -> Json:
    return own_store().response(request.response_id)


async def delete(services: Services, request: StoredResponseRequest) -> Json:
    own_store().remove(request.response_id)
    return {"id": request.response_id, "object": "response", "deleted": True}


async def _prepare(
    service: Service, request: ResponseRequest, store: Store, rid: str
) -> tuple[PreparedChat, Tools, list[Kept]]:
    conversation, tools, history = await service.chat.offload(lambda: _conversation(request, store))
    has_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
    top = request.top_logprobs if has_logprobs else None
    max_tokens = 0 if request.prompt_cache_options.prewarm else request.max_output_tokens

    def prepare(conversation: Conversation) -> PreparedChat:
        return with_relaxed(request.prepare(service, conversation, rid, max_tokens, top), tools.relaxed)

    if request.truncation == "auto":
        limit = service.frontend.info.max_sequence_tokens
        return await shortened(service, conversation, prepare, limit), tools, history
    return await service.chat.offload(lambda: prepare(conversation)), tools, history


def _conversation(request: ResponseRequest, store: Store) -> tuple[Conversation, Tools, list[Kept]]:
    given = [Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    history = store.history(request.previous_response_id, given)
    items = [kept.item() for kept in history]
    messages = ([Message("system", request.instructions)] if request.instructions else []) + as_messages(
        items
    )
    if not messages:
        raise RequestError("input must hold at least one message.", param="input")
    added = [tool for item in items if item.kind == "additional_tools" for tool in item.tools or ()]
    tools = Tools(request.tools + added)
    if (wanted := request.text.format) and wanted.type != "text":
        if (wanted.type == "json_schema") != (wanted.schema is not None):
            message = "text.format takes a schema if, and only if, its type is 'json_schema'."
            raise RequestError(message, param="text")
        request.response_format = (
            ResponseFormat("json_object")
            if wanted.schema is None
            else ResponseFormat.of(wanted.schema, wanted.strict)
        )
    choice = request.tool_choice
    conversation = Conversation(
        messages=messages,
        tools=tools.functions,
        tool_choice=tool_choice(choice) if isinstance(choice, dict) else choice,
        parallel_tool_calls=request.parallel_tool_calls,
        chat_template_kwargs={"verbosity": request.text.verbosity} if request.text.verbosity else {},
        reasoning_effort=request.reasoning.effort,
        think_first=True,
    )
    return conversation, tools, history


def _unstarted(service: Service, request: ResponseRequest, response_id: str, model: str) -> Json:
    """A response repeats the settings of its request."""
    defaults = service.frontend.defaults.sampling
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": model,
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "background": False,
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "metadata": request.metadata,
        "parallel_tool_calls": request.parallel_tool_calls,
        "previous_response_id": request.previous_response_id,
        "reasoning": request.reasoning,
        "store": request.store,
        "temperature": defaults.temperature if request.temperature is None else request.temperature,
        "top_p": defaults.top_p if request.top_p is None else request.top_p,
        "top_logprobs": request.top_logprobs,
        "text": {"format": request.text.format or TextFormat("text")},
        "tool_choice": request.tool_choice,
        "tools": request.tools,
        "truncation": request.truncation,
    }


_STORED = ("/v1/responses/{response_id}",)

ROUTES = (
    Route(("/v1/responses",), POST, create, ResponseRequest, "Create a response", dialect=RESPONSES),
    Route(
        ("/v1/responses/input_tokens",),
        POST,
        count_tokens,
        ResponseRequest,
        "Count an input's tokens",
        dialect=RESPONSES,
    ),
    Route(
        _STORED,
        GET,
        retrieve,
        StoredResponseRequest,
        "Get a stored response",
        dialect=RESPONSES,
        scope="server",
    ),
    Route(
        _STORED,
        ("DELETE",),
        delete,
        StoredResponseRequest,
        "Delete a stored response",
        dialect=RESPONSES,
        scope="server",
    ),
)
