"""The one stream of text, reasoning and tool events that every dialect reads."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from itertools import accumulate

import msgspec

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.chat.reply_parser import ReplyParser
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.replies.reply_stream import raise_if_failed
from tokenloom._protocol.generation import Delta, GenerationRequest


class Reasoning(msgspec.Struct):
    text: str


class Text(msgspec.Struct):
    text: str


class CallStart(msgspec.Struct):
    index: int  # among the reply's calls
    id: str
    name: str


class CallArguments(msgspec.Struct):
    """More of the latest call's arguments. Joined, they are a JSON object, unless the model broke off."""

    index: int
    text: str


Event = Reasoning | Text | CallStart | CallArguments


class ChatUpdate(msgspec.Struct):
    """What one delta adds to its reply. No event is empty, and a call ends where another kind begins."""

    delta: Delta
    events: list[Event]
    is_first: bool
    reasoning_tokens: int  # so far, with the markers; part of the reply's tokens
    finish_reason: str | None  # in the last update: "tool_calls", or the type of the delta's finish


@dataclass(frozen=True)
class PreparedChat:
    """The request to hand to the frontend, and the means to read its replies."""

    request: GenerationRequest
    new_parser: Callable[[], ReplyParser]
    tokenizer: Tokenizer
    relaxed: tuple[str, ...] = ()  # the keywords of tools' and the reply's schemas that are not enforced

    def read_whole(self, result: Delta) -> ChatUpdate:
        """A finished reply, with one event for its reasoning and one for its text, and two for each call."""
        return _ReplyReader(self).read(result)

    async def stream(self, frontend: Frontend) -> AsyncGenerator[ChatUpdate, None]:
        """Runs the request. Closing the generator aborts it, and a reply that fails raises its error."""
        readers: dict[int, _ReplyReader] = {}
        reply_stream = await frontend.generate([self.request])
        try:
            async for delta in reply_stream:
                if delta.finish is not None:
                    raise_if_failed(delta)
                if delta.index not in readers:
                    readers[delta.index] = _ReplyReader(self)
                yield readers[delta.index].read(delta)
        finally:
            reply_stream.close()


class _ReplyReader:
    def __init__(self, prepared: PreparedChat) -> None:
        self._parser = prepared.new_parser()
        self._tokenizer = prepared.tokenizer
        self._is_first = True
        self._tokens: list[int] | None = []  # until the thought is over
        self._reasoning_tokens = 0

    def read(self, delta: Delta) -> ChatUpdate:
        reply = self._parser.feed(delta.text, delta.finish is not None)
        events: list[Event] = [Reasoning(reply.reasoning)] if reply.reasoning else []
        pieces = reply.tool_calls
        if pieces and pieces[0].id is None:  # the rest of a call comes before the text that follows it
            events.append(CallArguments(pieces[0].index, pieces[0].arguments))
            pieces = pieces[1:]
        if reply.content:
            events.append(Text(reply.content))
        for piece in pieces:
            events.append(CallStart(piece.index, piece.id or "", piece.name or ""))
            if piece.arguments:
                events.append(CallArguments(piece.index, piece.arguments))
        if self._tokens is not None:
            self._count_reasoning(self._tokens, delta.tokens)
        reason = None
        if delta.finish is not None:
            reason = "tool_calls" if self._parser.ends_in_calls(delta.finish) else delta.finish.type
        is_first, self._is_first = self._is_first, False
        return ChatUpdate(delta, events, is_first, self._reasoning_tokens, reason)

    def _count_reasoning(self, tokens: list[int], new: list[int]) -> None:
        tokens += new
        thought = self._parser.reasoning
        if thought is not None and not thought.is_over:
            self._reasoning_tokens = len(tokens) if thought.has_begun else 0
            return
        self._tokens = None
        if thought is not None and thought.has_begun:
            spelled = [self._tokenizer.token_bytes(token) for token in tokens]
            end = thought.end_in(b"".join(spelled))
            self._reasoning_tokens = min(len(tokens), bisect_left([*accumulate(map(len, spelled))], end) + 1)
