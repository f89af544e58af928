"""/v1/chat/completions."""

import dataclasses
import time
from collections.abc import Mapping
from contextlib import aclosing
from typing import ClassVar, Literal

import msgspec
from msgspec.structs import replace

from tokenloom._api.chats import ChatOptions
from tokenloom._api.dialects import OPENAI
from tokenloom._api.openai.logprobs import ChatLogprobs, PromptLogprobs, chat_logprobs, prompt_logprobs
from tokenloom._api.openai.models import choose_model
from tokenloom._api.openai.outcome import Metadata, Outcome, Usage, UsageCounter
from tokenloom._api.service import POST, Events, Route, Service
from tokenloom._frontend.chat.conversation import Conversation, Message, Tool, ToolChoice
from tokenloom._frontend.chat.events import CallStart, ChatUpdate, Event, PreparedChat, Reasoning, Text
from tokenloom._frontend.offload import Turn
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta


class ChatRequest(ChatOptions, kw_only=True):
    messages: list[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    verbosity: str | None = None
    think_first: bool = False

    # SGLang's additions
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    separate_reasoning: bool = True

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChatOptions.unsupported,
        "add_special_tokens": (False,),
        "audio": (),
        "best_of": (1,),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "moderation": (),
        "reasoning_format": ("auto", "deepseek"),
        "stream_reasoning": (True,),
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


class ChatCompletion(msgspec.Struct, omit_defaults=True):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    metadata: Metadata
    system_fingerprint: str
    relaxed_keywords: tuple[str, ...] = ()
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class ChatChunk(msgspec.Struct, omit_defaults=True):
    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None = None
    metadata: Metadata | None = None
    system_fingerprint: str = ""
    relaxed_keywords: tuple[str, ...] = ()
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


async def chat(service: Service, request: ChatRequest) -> ChatCompletion | Events[ChatChunk]:
    frontend = service.frontend
    model = choose_model(frontend, request)
    reply_id, created = request.reply_id("chatcmpl-"), int(time.time())
    prepared = await service.chat.offload(lambda: _prepare(service, request, reply_id))
    if request.truncate_prompt_tokens is not None:
        prepared = dataclasses.replace(prepared, request=await request.truncated(frontend, prepared.request))
    if request.stream:
        head = ChatChunk(reply_id, "chat.completion.chunk", created, model, [])
        head.relaxed_keywords = prepared.relaxed
        return _stream(service, request, prepared, head)
    choices, usage, results = [], UsageCounter(request), await service.results([prepared.request])
    turn = Turn()
    for result in results:
        if turn.is_over:
            await turn.give_way()
        update = prepared.read_whole(result)
        usage.add(result, update.reasoning_tokens)
        choices.append(_whole_choice(request, prepared, update))
    metadata, fingerprint = Metadata(results[0].weight_version), results[0].fingerprint
    reply = ChatCompletion(
        reply_id, "chat.completion", created, model, choices, usage.total(), metadata, fingerprint
    )
    reply.relaxed_keywords = prepared.relaxed
    _describe_prompt(reply, request, prepared, results[0])
    return reply


def _prepare(service: Service, request: ChatRequest, reply_id: str) -> PreparedChat:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    conversation = Conversation(
        messages=request.messages,
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        chat_template_kwargs={"verbosity": request.verbosity} if request.verbosity else {},
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        separate_reasoning=request.separate_reasoning,
        reasoning_effort=request.reasoning_effort,
        think_first=request.think_first,
        always_list_tools=request.return_token_ids,  # trainers send "none" to read the calls themselves
    )
    limit = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    top = request.top_logprobs if request.logprobs else None
    return request.prepare(service, conversation, reply_id, limit, top)


def _message(events: list[Event]) -> MessageDelta:
    message = MessageDelta()
    calls: list[ReplyToolCall] = []
    for event in events:
        if isinstance(event, Text):
            message.content = (message.content or "") + event.text
        elif isinstance(event, Reasoning):
            message.reasoning_content = (message.reasoning_content or "") + event.text
        elif isinstance(event, CallStart):
            calls.append(ReplyToolCall(event.index, FunctionText("", event.name), event.id, "function"))
        elif calls and calls[-1].index == event.index:
            calls[-1].function.arguments += event.text
        else:
            calls.append(ReplyToolCall(event.index, FunctionText(event.text)))
    message.tool_calls = calls or None
    return message


def _whole_choice(request: ChatRequest, prepared: PreparedChat, update: ChatUpdate) -> ChatChoice:
    said = _message(update.events)
    content = said.content if said.tool_calls else said.content or ""
    message = ReplyMessage("assistant", content, said.reasoning_content, said.tool_calls)
    choice = ChatChoice(index=update.delta.index, message=message, logprobs=None, finish_reason=None)
    _describe_tokens(choice, request, prepared, update.delta)
    _conclude(choice, update)
    return choice


def _describe_prompt(
    reply: ChatCompletion | ChatChunk, request: ChatRequest, prepared: PreparedChat, delta: Delta
) -> None:
    reply.prompt_token_ids = delta.prompt_ids if request.return_token_ids else None
    reply.prompt_logprobs = prompt_logprobs(
        delta.prompt_logprobs, prepared.tokenizer, request.prompt_logprobs
    )


def _describe_tokens(
    choice: ChatChoice | ChunkChoice, request: ChatRequest, prepared: PreparedChat, delta: Delta
) -> None:
    if request.logprobs and delta.logprobs is not None:
        as_ids = request.return_tokens_as_token_ids
        choice.logprobs = chat_logprobs(delta.logprobs, prepared.tokenizer, request.top_logprobs, as_ids)
    if request.return_token_ids:
        choice.token_ids = delta.tokens


def _conclude(choice: Outcome, update: ChatUpdate) -> None:
    choice.conclude(update.delta)
    choice.finish_reason = update.finish_reason


async def _stream(
    service: Service, request: ChatRequest, prepared: PreparedChat, head: ChatChunk
) -> Events[ChatChunk]:
    def chunk(choice: ChunkChoice) -> ChatChunk:
        return replace(head, choices=[choice], usage=usage.total() if usage.in_every_event else None)

    usage = UsageCounter(request)
    reports_tokens = request.logprobs or request.return_token_ids
    async with aclosing(prepared.stream(service.frontend)) as updates:
        async for update in updates:
            delta, index = update.delta, update.delta.index
            usage.add(delta, update.reasoning_tokens)
            if head.metadata is None or head.metadata.weight_version != delta.weight_version:
                head.metadata = Metadata(delta.weight_version)
            head.system_fingerprint = delta.fingerprint
            if update.is_first:
                role = MessageDelta("", role="assistant")
                first = chunk(ChunkChoice(index=index, delta=role, finish_reason=None))
                if index == 0:
                    _describe_prompt(first, request, prepared, delta)
                yield first
            if update.events or (reports_tokens and delta.tokens):
                choice = ChunkChoice(index=index, delta=_message(update.events), finish_reason=None)
                if reports_tokens and delta.tokens:
                    _describe_tokens(choice, request, prepared, delta)
                yield chunk(choice)
            # In a chunk of its own, as OpenAI sends it: some clients read nothing else from it.
            if update.finish_reason:
                choice = ChunkChoice(index=index, delta=MessageDelta(), finish_reason=None)
                _conclude(choice, update)
                yield chunk(choice)
    if usage.in_last_event:
        yield replace(head, usage=usage.total())


ROUTES = (Route(("/v1/chat/completions",), POST, chat, ChatRequest, "Answer a conversation", dialect=OPENAI),)
