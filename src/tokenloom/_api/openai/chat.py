"""/v1/chat/completions."""

import time
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from msgspec.structs import replace

from tokenloom._api.openai.logprobs import ChatLogprobs, chat_logprobs
from tokenloom._api.openai.models import choose_model
from tokenloom._api.openai.options import IGNORED, UNSUPPORTED, Options
from tokenloom._api.openai.outcome import Metadata, Outcome, Usage, UsageCounter
from tokenloom._api.service import POST, Events, Route, Service
from tokenloom._frontend.chat import Conversation, PreparedChat, ReplyParser, ToolCallPiece
from tokenloom._frontend.chat.conversation import Message, NamedToolChoice, Tool
from tokenloom._frontend.offload import offload_if_large
from tokenloom._frontend.replies.reply_stream import raise_if_failed
from tokenloom._frontend.tokenizer import Tokenizer
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta, batch_rids
from tokenloom._protocol.worker import LogprobOptions


class ChatRequest(Options, kw_only=True):
    messages: list[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    # SGLang's additions
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    separate_reasoning: bool = True

    ignored: ClassVar[frozenset[str]] = IGNORED
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **UNSUPPORTED,
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "stream_reasoning": (True,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }


class FunctionText(msgspec.Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class ReplyToolCall(msgspec.Struct, omit_defaults=True):
    index: int
    function: FunctionText
    id: str | None = None
    type: Literal["function"] | None = None


class ReplyMessage(msgspec.Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None


class MessageDelta(msgspec.Struct, omit_defaults=True):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None
    role: Literal["assistant"] | None = None


class ChatChoice(Outcome, kw_only=True):
    message: ReplyMessage
    logprobs: ChatLogprobs | None


class ChunkChoice(Outcome, kw_only=True):
    delta: MessageDelta
    logprobs: ChatLogprobs | None = None


class ChatCompletion(msgspec.Struct):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    metadata: Metadata


class ChatChunk(msgspec.Struct, omit_defaults=True):
    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None = None
    metadata: Metadata | None = None


async def chat(service: Service, request: ChatRequest) -> ChatCompletion | Events[ChatChunk]:
    frontend = service.frontend
    model = choose_model(frontend, request)
    reply_id, created = request.reply_id("chatcmpl-"), int(time.time())
    prepared = await offload_if_large(request, lambda: _prepare(service, request, reply_id))
    usage = UsageCounter(request)
    if request.stream:
        head = ChatChunk(reply_id, "chat.completion.chunk", created, model, [])
        return _stream(service, prepared, head, usage)
    choices, results = [], await service.results([prepared.request])
    for result in results:
        usage.add(result)
        choices.append(_whole_choice(result, prepared.new_parser(), frontend.tokenizer))
    metadata = Metadata(results[0].weight_version)
    return ChatCompletion(reply_id, "chat.completion", created, model, choices, usage.total(), metadata)


def _prepare(service: Service, request: ChatRequest, reply_id: str) -> PreparedChat:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    variables = request.chat_template_kwargs
    if request.reasoning_effort is not None:
        variables = {**service.chat.effort_variables(request.reasoning_effort), **variables}
    conversation = Conversation(
        messages=request.messages,
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        chat_template_kwargs=variables,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        separate_reasoning=request.separate_reasoning,
    )
    settings = request.settings(
        request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
        LogprobOptions(top=request.top_logprobs) if request.logprobs else None,
    )
    (settings.rid,) = batch_rids(request.rid or reply_id, 1)
    (settings.pairing,) = request.pairings(1, request.n)
    return service.chat.prepare(conversation, settings)


def _whole_choice(result: Delta, parser: ReplyParser, tokenizer: Tokenizer) -> ChatChoice:
    reply = parser.feed(result.text, final=True)
    content = (reply.content or None) if reply.tool_calls else reply.content
    choice = ChatChoice(
        index=result.index,
        message=ReplyMessage("assistant", content, reply.reasoning or None, _tool_calls(reply.tool_calls)),
        logprobs=None if result.logprobs is None else chat_logprobs(result.logprobs, tokenizer),
        finish_reason=None,
    )
    _conclude(choice, result, parser)
    return choice


def _conclude(choice: Outcome, delta: Delta, parser: ReplyParser) -> None:
    choice.conclude(delta)
    if parser.ends_in_calls(delta.finish):
        choice.finish_reason = "tool_calls"


def _tool_calls(pieces: list[ToolCallPiece]) -> list[ReplyToolCall] | None:
    if not pieces:
        return None
    return [
        ReplyToolCall(
            piece.index, FunctionText(piece.arguments, piece.name), piece.id, "function" if piece.id else None
        )
        for piece in pieces
    ]


async def _stream(
    service: Service, prepared: PreparedChat, head: ChatChunk, usage: UsageCounter
) -> Events[ChatChunk]:
    def chunk(choice: ChunkChoice) -> ChatChunk:
        so_far = usage.total() if usage.in_every_event else None
        return ChatChunk(head.id, head.object, head.created, head.model, [choice], so_far, head.metadata)

    parsers: dict[int, ReplyParser] = {}
    reply_stream = await service.frontend.generate([prepared.request])
    try:
        async for delta in reply_stream:
            index, final = delta.index, delta.finish is not None
            if final:
                raise_if_failed(delta)
            usage.add(delta)
            if head.metadata is None or head.metadata.weight_version != delta.weight_version:
                head.metadata = Metadata(delta.weight_version)
            parser = parsers.get(index)
            if parser is None:
                parser = parsers[index] = prepared.new_parser()
                yield chunk(
                    ChunkChoice(index=index, delta=MessageDelta("", role="assistant"), finish_reason=None)
                )
            reply = parser.feed(delta.text, final)
            if reply.content or reply.reasoning or reply.tool_calls or delta.logprobs:
                added = MessageDelta(
                    reply.content or None, reply.reasoning or None, _tool_calls(reply.tool_calls)
                )
                choice = ChunkChoice(index=index, delta=added, finish_reason=None)
                if delta.logprobs:
                    choice.logprobs = chat_logprobs(delta.logprobs, service.frontend.tokenizer)
                yield chunk(choice)
            if final:  # in a chunk of its own, as OpenAI sends it: some clients read nothing else from it
                choice = ChunkChoice(index=index, delta=MessageDelta(), finish_reason=None)
                _conclude(choice, delta, parser)
                yield chunk(choice)
    finally:
        reply_stream.close()
    if usage.in_last_event:
        yield replace(head, usage=usage.total())


ROUTES = (Route(("/v1/chat/completions",), POST, chat, ChatRequest, "Answer a conversation"),)
