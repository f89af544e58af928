"""What the dialects of a chat share: how it is prepared, and how its reply is cut into blocks."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from tokenloom._api.openai.options import Options
from tokenloom._api.service import Events, Service
from tokenloom._frontend.chat.conversation import Conversation, Message, Tool
from tokenloom._frontend.chat.events import (
    CallArguments,
    CallStart,
    ChatUpdate,
    PreparedChat,
    Reasoning,
    Text,
)
from tokenloom._frontend.offload import offload_if_costly
from tokenloom._frontend.requests.limits import load_shallow
from tokenloom._protocol.errors import PromptTooLong
from tokenloom._protocol.generation import Delta, batch_rids

Json = dict[str, Any]


class ChatOptions(Options, kw_only=True):
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    thinking_budget: int | None = None

    names: ClassVar[Mapping[str, str]] = {
        **Options.names,
        "max_thinking_tokens": "thinking_budget",
        "reasoning_budget_tokens": "thinking_budget",
        "thinking_budget_tokens": "thinking_budget",
        "thinking_token_budget": "thinking_budget",
    }

    def prepare(
        self,
        service: Service,
        conversation: Conversation,
        reply_id: str,
        max_tokens: int | None,
        top_logprobs: int | None = None,
    ) -> PreparedChat:
        """Blocks, so call it through `Chat.offload`."""
        settings, relaxed = self.settings(max_tokens, self.logprob_options(top_logprobs))
        (settings.rid,) = batch_rids(self.rid or reply_id, 1)
        (settings.pairing,) = self.pairings(1, self.n)
        conversation = replace(
            conversation,
            chat_template_kwargs=conversation.chat_template_kwargs | self.chat_template_kwargs,
            thinking_budget=None if self.thinking_budget == -1 else self.thinking_budget,  # llama.cpp's none
        )
        prepared = service.chat.prepare(conversation, settings)
        return with_relaxed(prepared, relaxed)


def with_relaxed(prepared: PreparedChat, keywords: list[str]) -> PreparedChat:
    if not keywords:
        return prepared
    return dataclasses.replace(prepared, relaxed=tuple(sorted({*prepared.relaxed, *keywords})))


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Tool:
    """As a client of chat completions would write it, since templates print it."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: one for key, one in fields.items() if one is not None}}


def is_prefilled(messages: list[Message]) -> bool:
    """Anthropic's and Ollama's clients begin the reply by ending with a message of the assistant."""
    last = messages[-1] if messages else None
    return bool(last and last.role == "assistant" and last.content and not last.tool_calls)


def arguments_object(text: str) -> Json:
    """For the dialects that give arguments as an object. One that the model broke off is empty."""
    try:
        arguments = load_shallow(text)
        msgspec.json.encode(arguments)  # which half of a surrogate pair would fail later
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def own_fields(relaxed: tuple[str, ...], delta: Delta) -> Json:
    """What a reply says here, beyond the fields of its dialect."""
    fields = {"system_fingerprint": delta.fingerprint, "relaxed_keywords": relaxed, "receipt": delta.receipt}
    return {"seed": delta.seed} | {name: value for name, value in fields.items() if value}


async def count_prompt(service: Service, prepared: PreparedChat) -> int:
    request = prepared.request
    if not request.images:
        return len(await service.frontend.encode(request.text or "", request.add_special_tokens))
    # Only running it tells how many tokens the images become.
    sampling = replace(request.sampling, max_new_tokens=0, min_new_tokens=0)
    (result,) = await service.results([replace(request, sampling=sampling)])
    return len(result.prompt_ids)


async def shortened(
    service: Service, conversation: Conversation, prepare: Callable[[Conversation], PreparedChat], limit: int
) -> PreparedChat:
    """Drops the oldest turns until `limit` leaves room for a reply. Instructions and the last turn stay."""
    messages = conversation.messages
    starts = [0, *[place for place, message in enumerate(messages) if message.role == "user"][1:]]

    def from_turn(turn: int) -> PreparedChat:
        start = starts[turn]
        instructions = [one for one in messages[:start] if one.role in ("system", "developer")]
        return prepare(replace(conversation, messages=instructions + messages[start:]))

    async def fits(turn: int) -> bool:
        try:
            prepared = await service.chat.offload(partial(from_turn, turn))
            room = min(prepared.request.sampling.max_new_tokens or limit, limit // 8)
            return await count_prompt(service, prepared) + room <= limit
        except PromptTooLong:
            return False

    low, high, turn = 0, len(starts) - 1, 0  # most conversations fit, so the whole is tried first
    while low < high:
        low, high = (low, turn) if await fits(turn) else (turn + 1, high)
        turn = (low + high) // 2
    return await service.chat.offload(partial(from_turn, low))


class Block(msgspec.Struct):
    """A thought, a run of text or a call."""

    index: int
    start: Reasoning | Text | CallStart
    pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """Turns one reply into a dialect's events. A whole reply is made by the same steps as a stream."""

    def __init__(self, service: Service, prepared: PreparedChat) -> None:
        self._service = service
        self._prepared = prepared
        self._block: Block | None = None
        self._output_tokens = 0

    async def answer(self, stream: bool) -> Json | Events[Json]:
        if stream:
            return self._stream()
        (result,) = await self._service.results([self._prepared.request])
        await offload_if_costly(lambda: list(self._write(self._prepared.read_whole(result))))
        return self._whole()

    async def _stream(self) -> Events[Json]:
        async with aclosing(self._prepared.stream(self._service.frontend)) as updates:
            async for update in updates:
                for event in self._write(update):
                    yield event

    def _write(self, update: ChatUpdate) -> Iterator[Json]:
        self._output_tokens += len(update.delta.tokens)
        if update.is_first:
            yield from self._begin(update)
        for event in update.events:
            block = self._block
            if not isinstance(event, CallArguments) and (
                block is None or isinstance(event, CallStart) or type(event) is not type(block.start)
            ):
                if block is not None:
                    yield from self._close(block, True)
                block = self._block = Block(0 if block is None else block.index + 1, event)
                yield from self._open(block)
            if block is not None and not isinstance(event, CallStart):
                block.pieces.append(event.text)
                yield from self._extend(block, event.text)
        if update.finish_reason is not None:
            if self._block is not None:
                yield from self._close(self._block, update.finish_reason in ("stop", "tool_calls"))
            yield from self._end(update)

    @abstractmethod
    def _begin(self, update: ChatUpdate) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block, is_complete: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, update: ChatUpdate) -> Iterator[Json]: ...

    @abstractmethod
    def _whole(self) -> Json: ...
