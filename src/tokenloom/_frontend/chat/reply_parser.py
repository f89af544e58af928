"""Splits one reply's text, which arrives in pieces, into reasoning, content and tool calls."""

from typing import Literal

import msgspec

from tokenloom._frontend.chat.formats import ReasoningFormat
from tokenloom._frontend.chat.markup import Markers
from tokenloom._frontend.chat.tool_parser import ToolCallParser, ToolCallPiece
from tokenloom._protocol.worker import Finish


class MarkerRemover:
    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._undecided = ""

    def feed(self, text: str, final: bool) -> str:
        text, at = self._undecided + text, 0
        kept: list[str] = []
        while True:
            end = len(text) if final else self._markers.undecided_from(text, at)
            marker = self._markers.pattern.search(text, at)
            if marker is None or marker.start() >= end:
                self._undecided = text[end:]
                return "".join(kept) + text[at:end]
            kept.append(text[at : marker.start()])
            at = marker.end()


class ReasoningParser:
    """The result does not depend on how the text is cut. White space around the reasoning is dropped."""

    def __init__(
        self, reasoning_format: ReasoningFormat, *, already_open: bool, continues: bool = False
    ) -> None:
        """With `continues`, the prompt holds the thought's first words."""
        self._format = reasoning_format
        self._closer = Markers([reasoning_format.closer])
        self._already_open = already_open
        self._state: Literal["start", "opened", "reasoning", "closed", "answer"]
        self._state = "reasoning" if continues else "start"
        self._undecided = ""  # may be the beginning of a marker
        self._blanks: list[str] = []  # white space that is kept only if more of the same part follows
        self.has_begun = continues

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
        """Some models write the closer alone when they do not think."""
        markers, visible = (self._format.opener, self._format.closer), text.lstrip()
        if not final and any(visible != marker and marker.startswith(visible) for marker in markers):
            self._blanks.append(text[: len(text) - len(visible)])
            self._undecided = visible
            return ""
        blanks, self._blanks = "".join(self._blanks), []
        if self._already_open or visible.startswith(markers):
            self._state, self.has_begun = "opened", True
            return visible.removeprefix(self._format.opener)
        self._state = "answer"
        return blanks + text

    def _read_reasoning(self, text: str, final: bool) -> tuple[str, str]:
        reasoning, closer, answer = text.partition(self._format.closer)
        if closer:
            self._state = "closed"
        elif not final:
            end = self._closer.undecided_from(reasoning)
            reasoning, self._undecided = reasoning[:end], reasoning[end:]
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


class CallsInThought:
    """A call in a thought is only a draft if the thought closes, and is the reply's if it never does."""

    def __init__(self, tools: ToolCallParser) -> None:
        self._tools = tools
        self._thought: list[str] = []  # the characters that have not been given out

    def feed(self, text: str) -> str:
        """Returns the reasoning that is certain."""
        self._thought += text
        given = self._tools.plain_length
        if not self._tools.calls:
            self._tools.feed(text, False)
        count = self._tools.plain_length - given
        certain = "".join(self._thought[:count])
        del self._thought[:count]
        return certain

    def rest(self) -> tuple[str, bool]:
        """What was held back, and whether it begins with a call."""
        rest, self._thought = "".join(self._thought), []
        return rest, bool(self._tools.calls)


class ReplyParser:
    def __init__(
        self,
        special_tokens: MarkerRemover | None,
        reasoning: ReasoningParser | None,
        tools: ToolCallParser | None,
        calls_in_thought: CallsInThought | None = None,
        framing: MarkerRemover | None = None,
    ) -> None:
        self._special_tokens = special_tokens
        self.reasoning = reasoning
        self._tools = tools
        self._calls_in_thought = calls_in_thought
        self._framing = framing
        self.called_tools = False

    def feed(self, text: str, final: bool) -> Reply:
        """Takes the next text. With `final`, which ends the reply, nothing stays held back."""
        reply = Reply(self._special_tokens.feed(text, final) if self._special_tokens else text)
        if self.reasoning:
            reply.reasoning, reply.content = self.reasoning.feed(reply.content, final)
            if self._calls_in_thought:
                reply.reasoning = self._calls_in_thought.feed(reply.reasoning)
                if final or self.reasoning.is_over:
                    (rest, is_call), self._calls_in_thought = self._calls_in_thought.rest(), None
                    if is_call and not self.reasoning.is_over:
                        reply.content = rest
                    else:
                        reply.reasoning += rest
        if self._tools:
            reply.content, reply.tool_calls = self._tools.feed(reply.content, final)
            self.called_tools |= bool(reply.tool_calls)
        if self._framing:
            reply.content = self._framing.feed(reply.content, final)
        return reply

    def ends_in_calls(self, finish: Finish | None) -> bool:
        """A stop string, like the length limit, may have cut a call short."""
        if finish is None or finish.type != "stop" or isinstance(finish.matched, str):
            return False
        return self.called_tools
