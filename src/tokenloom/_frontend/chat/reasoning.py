"""Separates the thought that opens a reply from the answer that follows it."""

from typing import Literal

from tokenloom._frontend.chat.formats import ReasoningFormat
from tokenloom._frontend.chat.markers import Markers


class ReasoningParser:
    """The result does not depend on how the text is cut. White space around the thought is dropped."""

    def __init__(self, reasoning_format: ReasoningFormat, *, already_open: bool) -> None:
        self._format = reasoning_format
        self._closer = Markers([reasoning_format.closer])
        self._already_open = already_open
        self._state: Literal["start", "opened", "thought", "closed", "answer"] = "start"
        self._undecided = ""  # may be the beginning of a marker
        self._blanks: list[str] = []  # white space that is kept only if more of the same part follows

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Returns the new thought and the new answer."""
        text, self._undecided, thought = self._undecided + text, "", ""
        if self._state == "start":
            text = self._read_start(text, final)
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "thought"
        if self._state == "thought":
            thought, text = self._read_thought(text, final)
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answer"
        return thought, text

    def _read_start(self, text: str, final: bool) -> str:
        opener, visible = self._format.opener, text.lstrip()
        if not final and visible != opener and opener.startswith(visible):
            self._blanks.append(text[: len(text) - len(visible)])
            self._undecided = visible
            return ""
        blanks, self._blanks = "".join(self._blanks), []
        if self._already_open or visible.startswith(opener):
            self._state = "opened"
            return visible.removeprefix(opener)
        self._state = "answer"
        return blanks + text

    def _read_thought(self, text: str, final: bool) -> tuple[str, str]:
        thought, closer, answer = text.partition(self._format.closer)
        if closer:
            self._state = "closed"
        elif not final:
            thought, self._undecided = self._closer.split_undecided(thought)
        visible = thought.rstrip()
        blanks = thought[len(visible) :]
        if visible:
            visible, self._blanks = "".join(self._blanks) + visible, []
        self._blanks.append(blanks)
        return visible, answer
