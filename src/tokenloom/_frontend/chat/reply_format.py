"""Settles how a checkpoint's replies are written, from the flags, its template and `response_template`."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from tokenloom._frontend.chat.formats import (
    HARMONY,
    HARMONY_REASONING,
    HARMONY_TEXT,
    LLAMA3,
    ReasoningFormat,
    TextFormat,
    ToolFormat,
    common_tool_format,
    hinted_tool_format,
)
from tokenloom._frontend.chat.markup import Markers
from tokenloom._frontend.chat.probing import Probe
from tokenloom._frontend.chat.response_template import declared_formats
from tokenloom._frontend.chat.template import CallSpelling, RunawayTemplate, Template

_SIGNS = ("tool", "function", "think", "thought", "reason")  # a template with none of these is not probed
_UNKNOWN = (
    "The format of this model's tool calls is not understood, so calls that are not forced may come back "
    "as content. Name a format with --tool-call-parser."
)
_FLAT = "Arrays and objects in this model's tool calls are not understood, and come back as strings."


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    tools: ToolFormat  # in which calls are forced, and written for a template that cannot
    common_tools: ToolFormat  # is read too, since models fall back on it
    other_tools: tuple[ToolFormat, ...] = ()  # are read too
    reasoning: ReasoningFormat | None = None
    text: TextFormat = field(default_factory=TextFormat)
    spelling: CallSpelling = field(default_factory=CallSpelling)
    warning: str | None = None

    @property
    def read_tools(self) -> list[ToolFormat]:
        """Beside `tools`."""
        return [form for form in (*self.other_tools, self.common_tools) if form is not self.tools]

    def removers(self, special: Collection[str]) -> tuple[Markers | None, Markers | None]:
        """What to remove before parsing, or None if no parser reads a special token; and from the content."""
        thought = [self.reasoning.opener, self.reasoning.closer] if self.reasoning else []
        framing = {self.text.opener, self.text.opener.lstrip(), self.text.closer, *self.text.others}
        if self.reasoning and (self.reasoning.bridge or self.text.opener):
            framing |= {self.reasoning.bridge, self.reasoning.closer}
        shown = "".join([*self.common_tools.markers, *([] if self.text.opener else thought)])
        markup = [marker for form in (self.tools, *self.other_tools) for marker in form.markers]
        text = "".join([shown, *markup, *thought, *framing])
        read = {token for token in special if token in text}
        framing = {marker for marker in framing if marker.strip()} | {t for t in read if t not in shown}
        return Markers(set(special) - read) if read else None, Markers(framing) if framing else None


def is_plain(all_text: str) -> bool:
    return not any(sign in all_text.lower() for sign in _SIGNS)


def read_format(
    template: Template | None,
    all_text: str,
    response_template: Any,
    named_tools: ToolFormat | None,
    reasoning: ReasoningFormat | None,
) -> ReplyFormat:
    """`template` is the one that serves tools, and `all_text` the source of all of them."""
    declared_reasoning, declared = declared_formats(response_template)
    common = named_tools or common_tool_format(all_text)
    form = ReplyFormat(tools=common, common_tools=common, reasoning=reasoning)
    if template is not None and not is_plain(all_text):
        try:
            form = _probed(form, Probe(template, reasoning), all_text, declared, named_tools is not None)
        except RunawayTemplate as error:
            form = replace(form, warning=str(error))
    if declared and not named_tools and declared is not form.tools:
        form = replace(form, other_tools=(*form.other_tools, declared))
    if form.reasoning is HARMONY_REASONING:
        form = replace(form, text=HARMONY_TEXT)
    return replace(form, reasoning=form.reasoning or declared_reasoning)


def _probed(
    form: ReplyFormat, probe: Probe, all_text: str, declared: ToolFormat | None, is_named: bool
) -> ReplyFormat:
    form = replace(form, reasoning=probe.reasoning, text=probe.text_format(), spelling=probe.spelling)
    common = form.common_tools
    if is_named or probe.is_read_by(common):
        return form
    if probe.is_read_by(HARMONY):
        own: ToolFormat | None = HARMONY
    elif probe.renders_calls():
        own = probe.tool_format() or declared
        if own is None:
            return replace(form, warning=_UNKNOWN)
        if own is not declared and own.parameters and not probe.is_read_by(own, [{"a": 1}]):
            form = replace(form, warning=_FLAT)
    else:
        own = declared or hinted_tool_format(all_text)
    if not probe.lists_tools():  # then they are described with the common format
        return replace(form, other_tools=(own,) if own else ())
    if own is None and common is not LLAMA3 and common.opener not in all_text:
        return replace(form, warning=_UNKNOWN)
    return replace(form, tools=own or common)
