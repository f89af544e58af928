"""Splits one reply's text, which arrives in pieces, into reasoning, content and tool calls."""

import re
from collections.abc import Collection
from typing import Literal

import msgspec

from tokenloom._frontend.chat.formats import ReasoningFormat
from tokenloom._frontend.chat.tool_parser import ToolCallParser, ToolCallPiece
from tokenloom._protocol.worker import Finish


class Markers:
    """A set of markers, none of which contains another."""

    def __init__(self, markers: Collection[str]) -> None:
        self.pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
        self._longest = max(map(len, self._beginnings), default=0)

    def split_undecided(self, text: str) -> tuple[str, str]:
        """Splits off the longest end of `text` that later text could turn into a marker."""
        for start in range(max(0, len(text) - self._longest), len(text)):
            if text[start:] in self._beginnings:
                return text[:start], text[start:]
        return text, ""


class MarkerRemover:
    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._undecided = ""

    def feed(self, text: str, final: bool) -> str:
        *kept, rest = self._markers.pattern.split(self._undecided + text)
        rest, self._undecided = (rest, "") if final else self._markers.split_undecided(rest)
        return "".join(kept) + rest


class ReasoningParser:
    """The result does not depend on how the text is cut. White space around the reasoning is dropped."""

    def __init__(self, reasoning_format: ReasoningFormat, *, already_open: bool) -> None:
        self._format = reasoning_format
        self._closer = Markers([reasoning_format.closer])
        self._already_open = already_open
        self._state: Literal["start", "opened", "reasoning", "closed", "answer"] = "start"
        self._undecided = ""  # may be the beginning of a marker
        self._blanks: list[str] = []  # white space that is kept only if more of the same part follows
        self.has_begun = False

    @property
    def is_over(self) -> bool:
        return self._state in ("closed", "answer")

    def end_in(self, reply: bytes) -> int:
        """How many of the reply's bytes the thought took, once it is over."""
        before, closer, _ = reply.partition(self._format.closer.encode())
        return len(before) + len(closer)

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Returns the new reasoning and the new answer."""
        text, self._undecided, reasoning = self._undecided + text, "", ""
        if self._state == "start":
            text = self._read_start(text, final)
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "reasoning"
        if self._state == "reasoning":
            reasoning, text = self._read_reasoning(text, final)
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answer"
        return reasoning, text

    def _read_start(self, text: str, final: bool) -> str:
        opener, visible = self._format.opener, text.lstrip()
        if not final and visible != opener and opener.startswith(visible):
            self._blanks.append(text[: len(text) - len(visible)])
            self._undecided = visible
            return ""
        blanks, self._blanks = "".join(self._blanks), []
        if self._already_open or visible.startswith(opener):
            self._state, self.has_begun = "opened", True
            return visible.removeprefix(opener)
        self._state = "answer"
        return blanks + text

    def _read_reasoning(self, text: str, final: bool) -> tuple[str, str]:
        reasoning, closer, answer = text.partition(self._format.closer)
        if closer:
            self._state = "closed"
        elif not final:
            reasoning, self._undecided = self._closer.split_undecided(reasoning)
        visible = reasoning.rstrip()
        blanks = reasoning[len(visible) :]
        if visible:
            visible, self._blanks = "".join(self._blanks) + visible, []
        self._blanks.append(blanks)
        return visible, answer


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
        self.reasoning = reasoning
        self._tools = tools
        self.called_tools = False

    def feed(self, text: str, final: bool) -> Reply:
        """Takes the next text. With `final`, which ends the reply, nothing stays held back."""
        reply = Reply(self._special_tokens.feed(text, final) if self._special_tokens else text)
        if self.reasoning:
            reply.reasoning, reply.content = self.reasoning.feed(reply.content, final)
        if self._tools:
            reply.content, reply.tool_calls = self._tools.feed(reply.content, final)
            self.called_tools |= bool(reply.tool_calls)
        return reply

    def ends_in_calls(self, finish: Finish | None) -> bool:
        """A stop string, like the length limit, may have cut a call short."""
        if finish is None or finish.type != "stop" or isinstance(finish.matched, str):
            return False
        return self.called_tools
