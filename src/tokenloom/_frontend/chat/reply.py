"""Splits one choice's text into reasoning, content and tool calls."""

import msgspec

from tokenloom._frontend.chat.markers import MarkerRemover
from tokenloom._frontend.chat.reasoning import ReasoningParser
from tokenloom._frontend.chat.tool_parser import ToolCallParser, ToolCallPiece
from tokenloom._protocol.worker import Finish


class Reply(msgspec.Struct):
    """What a piece of text added. For the whole text fed at once, the whole reply, one piece a call."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallPiece] = []


class ReplyParser:
    def __init__(
        self,
        special_tokens: MarkerRemover | None,
        reasoning: ReasoningParser | None,
        tools: ToolCallParser | None,
    ) -> None:
        self._special_tokens = special_tokens
        self._reasoning = reasoning
        self._tools = tools
        self.called_tools = False

    def feed(self, text: str, final: bool) -> Reply:
        """Takes the next text. With `final`, which ends the reply, nothing stays held back."""
        reply = Reply(self._special_tokens.feed(text, final) if self._special_tokens else text)
        if self._reasoning:
            reply.reasoning, reply.content = self._reasoning.feed(reply.content, final)
        if self._tools:
            reply.content, reply.tool_calls = self._tools.feed(reply.content, final)
            self.called_tools |= bool(reply.tool_calls)
        return reply

    def ends_in_calls(self, finish: Finish | None) -> bool:
        """A stop string, like the length limit, may have cut a call short."""
        if finish is None or finish.type != "stop" or isinstance(finish.matched, str):
            return False
        return self.called_tools
