"""Writes a conversation as the text of a prompt, and sees to it that the template leaves none of it out."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from tokenloom._frontend.chat.conversation import ContentPart, Conversation, Message, Tool, ToolCall
from tokenloom._frontend.chat.render_limits import MOST_SECONDS
from tokenloom._frontend.chat.reply_format import ReplyFormat
from tokenloom._frontend.chat.template import PlainMessage, RunawayTemplate, Template
from tokenloom._frontend.chat.turns import (
    IMAGE,
    RESHAPINGS,
    Call,
    Reshaping,
    Shape,
    Turn,
    calls_as_text,
    results_as_user,
    tools_as_text,
)
from tokenloom._frontend.requests.limits import load_shallow
from tokenloom._protocol.errors import RequestError

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")

# Put after a message that is to be continued, to find its end. The space shows whether the template trims.
_END_MARK = "tokenloom0continues "
_PART_MARK = re.compile(r"tokenloom0part\d+x")
_READS_MESSAGES = re.compile(r"content|\bin messages|messages\s*\[")
_READS_REASONING = re.compile(r"""\.reasoning\b|['"]reasoning['"]""")


def write_prompt(
    conversation: Conversation,
    variables: Mapping[str, Any],
    template: Template,
    form: ReplyFormat,
    image_mark: str,
) -> str:
    if not conversation.messages:
        raise RequestError("messages must hold at least one message.", param="messages")
    turns = [_turn(message, template) for message in conversation.messages]
    shape = Shape(
        turns,
        conversation.listed_tools,
        form.tools,
        lambda: template.prints("system", as_parts=False) or template.prints("system", as_parts=True),
    )
    always: list[Reshaping] = []
    if "tool_calls" not in template.source:
        always = [calls_as_text, results_as_user] if form.tools is form.common_tools else [calls_as_text]
    if conversation.continue_final_message:
        if turns[-1].calls or turns[-1].role == "tool":  # which can be continued only as text
            shape = _reshaped(shape, always)
        shape = replace(shape, turns=[*shape.turns[:-1], _with_end_mark(shape.turns[-1])])
    prompt = _Writer(template, _variables(conversation, variables), form, shape).write(always)
    if image_mark and conversation.images():
        prompt = prompt.replace(IMAGE, image_mark)
    return _cut_at_mark(prompt) if conversation.continue_final_message else prompt


class _Writer:
    """Renders a copy in which every part ends in a mark of its own, and reshapes until all marks come out."""

    def __init__(
        self, template: Template, variables: dict[str, Any], form: ReplyFormat, shape: Shape
    ) -> None:
        self._template = template
        self._variables = variables
        self._spelling = form.spelling
        self._thoughts = form.reasoning
        self._reads_messages = bool(_READS_MESSAGES.search(template.source))
        self._reads_reasoning = bool(_READS_REASONING.search(template.source))
        self._shape = shape
        self._parts: dict[str, str] = {}  # the name of each mark's part
        self._marked = replace(shape, turns=[self._mark(at, turn) for at, turn in enumerate(shape.turns)])
        self._deadline = time.thread_time() + MOST_SECONDS

    def write(self, always: list[Reshaping]) -> str:
        prompt, refusal = self._attempt(always)
        if (
            self._shape.tools
            and not refusal
            and tools_as_text not in always
            and self._ignores_tools(prompt, always)
        ):
            always = [*always, tools_as_text]
            prompt, refusal = self._attempt(always)
        if not refusal and not self._reads_messages:  # such a prompt is the operator's choice
            return prompt
        lost = None if refusal else self._lost(always)
        if not refusal and not lost:
            return prompt
        steps, still_lost = self._search(always, lost)
        if still_lost == [] and not (attempt := self._attempt(steps))[1]:
            if self._shape.tools and tools_as_text not in steps and self._ignores_tools(attempt[0], steps):
                return self.write([*always, tools_as_text])
            return attempt[0]
        if parts := still_lost or lost:
            message = f"The chat template leaves out {parts[0]}, however the conversation is arranged."
            raise RequestError(message, param="messages")
        assert refusal
        raise refusal

    def _search(
        self, always: list[Reshaping], lost: list[str] | None
    ) -> tuple[list[Reshaping], list[str] | None]:
        """Takes each reshaping that helps. While the template refuses, all are taken on trial."""
        steps, on_trial = list(always), []
        shape = _reshaped(self._marked, steps)
        for step in RESHAPINGS:
            if lost == []:
                break
            if (changed := step(shape)) == shape:
                continue
            now = self._lost([*steps, step])
            if lost is None or (now is not None and len(now) < len(lost)):
                on_trial += [step] if now is None else []
                steps, shape, lost = [*steps, step], changed, now
        if lost is None:
            return steps, None
        for step in reversed(on_trial):
            at = len(steps) - 1 - steps[::-1].index(step)
            fewer = steps[:at] + steps[at + 1 :]
            if (now := self._lost(fewer)) is not None and len(now) <= len(lost):
                steps, lost = fewer, now
        if lost and len(steps) > len(always):  # what was tried too early may help now
            return self._search(steps, lost)
        return steps, lost

    def _ignores_tools(self, prompt: str, steps: list[Reshaping]) -> bool:
        without, refusal = self._attempt([*steps, lambda shape: replace(shape, tools=[])])
        if not refusal and prompt == without:
            return True
        words = re.findall("[A-Za-z0-9]+", str(self._shape.tools[0]["function"].get("name", "")))
        return self._reads_messages and not all(word in prompt for word in words)

    def _lost(self, steps: list[Reshaping]) -> list[str] | None:
        """The parts that do not reach the prompt, or None if the template refuses."""
        prompt, refusal = self._attempt(steps, self._marked)
        found = set(_PART_MARK.findall(prompt.lower()))
        return None if refusal else [part for mark, part in self._parts.items() if mark not in found]

    def _attempt(self, steps: list[Reshaping], shape: Shape | None = None) -> tuple[str, RequestError | None]:
        if time.thread_time() > self._deadline:
            raise RunawayTemplate(f"The chat template was stopped after {MOST_SECONDS:.0f} seconds.")
        shape = _reshaped(shape or self._shape, steps)
        messages = [self._plain(turn) for turn in shape.turns]
        tools: list[Tool] | None = shape.tools or None
        try:
            return self._template.render(messages, {**self._variables, "tools": tools}), None
        except RunawayTemplate:
            raise
        except RequestError as error:
            return "", error

    def _mark(self, at: int, turn: Turn) -> Turn:
        def new_mark(part: str) -> str:
            mark = f"tokenloom0part{len(self._parts)}x"
            self._parts[mark] = f"messages[{at}]{part}"
            return mark

        texts = list(turn.texts or ())
        for index, text in enumerate(texts):
            end = self._before_open_thought(text) if turn.role == "assistant" else len(text)
            if text[:end].strip() and text is not IMAGE:
                texts[index] = (
                    text[:end] + new_mark(f".content[{index}]" if len(texts) > 1 else "") + text[end:]
                )
        calls = []
        for index, call in enumerate(turn.calls):
            mark, given = new_mark(f".tool_calls[{index}]"), call.arguments
            marked: object = f"{given}{mark}"
            if isinstance(given, dict):  # a template may print only the arguments that it knows
                strings = {key: value + mark for key, value in given.items() if isinstance(value, str)}
                marked = given | strings | {"mark": mark}
            calls.append(Call(call.id, call.name, marked))
        return replace(turn, texts=None if turn.texts is None else tuple(texts), calls=tuple(calls))

    def _before_open_thought(self, text: str) -> int:
        """A template may drop an earlier thought, also one that was cut short."""
        form = self._thoughts
        return (
            text.rfind(form.opener)
            if form and text.rfind(form.opener) > text.rfind(form.closer)
            else len(text)
        )

    def _plain(self, turn: Turn) -> PlainMessage:
        """The dict that the template reads. As in transformers, what is null is left out."""
        fields = {
            "role": turn.role,
            "content": None if turn.texts is None else _content(turn.texts, turn.role, self._template),
            "name": turn.name,
            "tool_calls": [self._plain_call(call) for call in turn.calls] or None,
            "tool_call_id": turn.call_id,
            "reasoning_content": turn.reasoning,
            "thinking": turn.reasoning,
            "reasoning": turn.reasoning if self._reads_reasoning else None,
        }
        plain = {key: value for key, value in fields.items() if value is not None}
        return (
            plain | {"content": None}
            if turn.calls and self._spelling.null_content and not turn.text
            else plain
        )

    def _plain_call(self, call: Call) -> dict[str, Any]:
        arguments = (call.text or call.as_json()) if self._spelling.text_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {**({} if call.id is None else {"id": call.id}), "type": "function", "function": function}


def _reshaped(shape: Shape, steps: Sequence[Reshaping]) -> Shape:
    return reduce(lambda so_far, step: step(so_far), steps, shape)


def _variables(conversation: Conversation, given: Mapping[str, Any]) -> dict[str, Any]:
    for name in _OWN_VARIABLES:
        if name in given:
            raise RequestError(
                f"Give {name} as a field of the request, not in chat_template_kwargs.",
                param="chat_template_kwargs",
            )
    opens_turn = conversation.add_generation_prompt
    if opens_turn is None:
        opens_turn = not conversation.continue_final_message
    elif opens_turn and conversation.continue_final_message:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true.",
            param="continue_final_message",
        )
    return {**given, "add_generation_prompt": opens_turn}


def _turn(message: Message, template: Template) -> Turn:
    role = "system" if message.role == "developer" and "developer" not in template.source else message.role
    reasoning = message.reasoning if message.reasoning_content is None else message.reasoning_content
    texts: tuple[str, ...] | None = (message.content,) if isinstance(message.content, str) else None
    if isinstance(message.content, list):
        is_thought = [
            role == "assistant" and part.type in ("thinking", "reasoning") for part in message.content
        ]
        parts = list(zip(message.content, is_thought, strict=True))
        texts = tuple(_text_of(part) for part, thought in parts if not thought)
        if thoughts := [_thought_of(part) for part, thought in parts if thought]:
            reasoning = "\n".join(dict.fromkeys(filter(None, [reasoning, *thoughts])))
    calls = tuple(map(_call, message.tool_calls or ()))
    return Turn(role, texts, message.name, calls, message.tool_call_id, reasoning)


def _content(texts: Sequence[str], role: str, template: Template) -> str | list[dict[str, str]]:
    fits_a_string = (
        len(texts) <= 1 and not any(text is IMAGE for text in texts) and template.prints(role, as_parts=False)
    )
    if not fits_a_string and template.prints(role, as_parts=True):
        return [{"type": "image"} if text is IMAGE else {"type": "text", "text": text} for text in texts]
    return "\n".join(texts)


def _text_of(part: ContentPart) -> str:
    if part.type == "image_url":
        return IMAGE
    if part.type not in ("text", "refusal"):
        message = f"Content of type {part.type!r} is not supported: send text or image_url."
        raise RequestError(message, param="messages")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise RequestError(f"A content part of type {part.type!r} has no {part.type}.", param="messages")
    return text


def _thought_of(part: ContentPart) -> str:
    if isinstance(part.thinking, list):
        return "".join(inner.text or "" for inner in part.thinking)
    return part.thinking or part.text or ""


def _call(call: ToolCall) -> Call:
    """OpenAI's clients send JSON text, and most templates expect the object."""
    given = call.function.arguments or {}
    if not isinstance(given, str):
        return Call(call.id, call.function.name, given)
    try:
        return Call(call.id, call.function.name, load_shallow(given), given)
    except ValueError:
        return Call(call.id, call.function.name, given, given)


def _with_end_mark(turn: Turn) -> Turn:
    if not turn.texts or turn.texts[-1] is IMAGE or turn.calls:
        raise RequestError("The final message has no text to continue.", param="continue_final_message")
    return replace(turn, texts=(*turn.texts[:-1], turn.texts[-1] + _END_MARK))


def _cut_at_mark(prompt: str) -> str:
    before, mark, after = prompt.rpartition(_END_MARK.rstrip())
    if not mark:
        raise RequestError(
            "The chat template leaves out the final message, so it cannot be continued.",
            param="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
