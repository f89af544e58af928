"""Writes a conversation as the text of a prompt."""

import json
from itertools import groupby
from typing import Any

from tokenloom._frontend.chat.conversation import ContentPart, Conversation, Message, Tool, ToolCall
from tokenloom._frontend.chat.formats import ToolFormat
from tokenloom._frontend.chat.template import PlainMessage, Template
from tokenloom._frontend.requests.limits import load_shallow
from tokenloom._protocol.errors import RequestError

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")

# Put after a message that is to be continued, to find its end. The space shows whether the template trims.
_END_MARK = "tokenloom0continues "


class _ImageMark(str):
    """Stands among a message's texts for an image, and gives way to its mark wherever they are joined."""


_IMAGE = _ImageMark("tokenloom0image0mark")


def write_prompt(
    conversation: Conversation, template: Template, tool_format: ToolFormat, image_mark: str
) -> str:
    if not conversation.messages:
        raise RequestError("messages must hold at least one message.", param="messages")
    variables = _variables(conversation)
    history = conversation.messages
    if "tool_calls" not in template.source:
        history = _with_calls_as_text(history, tool_format)
    if conversation.continue_final_message:
        history = [*history[:-1], _marked(history[-1])]

    def render(messages: list[Message], tools: list[Tool] | None = None) -> str:
        return template.render([_plain(m, template) for m in messages], {**variables, "tools": tools})

    def is_same_without_tools(prompt: str) -> bool:
        try:
            return prompt == render(history)
        except RequestError:
            return False

    tools = conversation.tools if conversation.tool_choice != "none" else []
    prompt = render(history, tools or None)
    if tools and is_same_without_tools(prompt):
        prompt = render(_with_instructions(history, _describe(tools, tool_format), template))
    if image_mark and conversation.images():
        prompt = prompt.replace(_IMAGE, image_mark)
    return _cut_at_mark(prompt) if conversation.continue_final_message else prompt


def _variables(conversation: Conversation) -> dict[str, Any]:
    for name in _OWN_VARIABLES:
        if name in conversation.chat_template_kwargs:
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
    return {**conversation.chat_template_kwargs, "add_generation_prompt": opens_turn}


def _plain(message: Message, template: Template) -> PlainMessage:
    """The dict that the template reads. As in transformers, what is null is left out."""
    role = "system" if message.role == "developer" and "developer" not in template.source else message.role
    reasoning = message.reasoning if message.reasoning_content is None else message.reasoning_content
    fields = {
        "role": role,
        "content": None if message.content is None else _content(_texts(message), role, template),
        "name": message.name,
        "tool_calls": [_plain_call(call) for call in message.tool_calls] if message.tool_calls else None,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": reasoning,
        "thinking": reasoning,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _content(texts: list[str], role: str, template: Template) -> str | list[dict[str, str]]:
    fits_a_string = (
        len(texts) <= 1
        and not any(text is _IMAGE for text in texts)
        and template.prints(role, as_parts=False)
    )
    if not fits_a_string and template.prints(role, as_parts=True):
        return [{"type": "image"} if text is _IMAGE else {"type": "text", "text": text} for text in texts]
    return "\n".join(texts)


def _texts(message: Message) -> list[str]:
    if isinstance(message.content, list):
        return [_text_of(part) for part in message.content]
    return [] if message.content is None else [message.content]


def _text_of(part: ContentPart) -> str:
    if part.type == "image_url":
        return _IMAGE
    if part.type not in ("text", "refusal"):
        message = f"Content of type {part.type!r} is not supported: send text or image_url."
        raise RequestError(message, param="messages")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise RequestError(f"A content part of type {part.type!r} has no {part.type}.", param="messages")
    return text


def _plain_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": _arguments(call)}
    return {**({} if call.id is None else {"id": call.id}), "type": "function", "function": function}


def _arguments(call: ToolCall) -> Any:
    """OpenAI's clients send JSON text, and templates expect the object."""
    arguments = call.function.arguments or {}
    try:
        return load_shallow(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments  # what the model wrote, cut short or malformed


def _with_calls_as_text(messages: list[Message], tool_format: ToolFormat) -> list[Message]:
    """For a template that knows no tools: calls become the assistant's text, and results the user's."""
    rewritten: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:  # as one message, since roles may have to alternate
            results = ["\n".join(["<tool_response>", *_texts(result), "</tool_response>"]) for result in run]
            rewritten.append(Message("user", "\n".join(results)))
        else:
            rewritten += [_calls_as_text(one, tool_format) if one.tool_calls else one for one in run]
    return rewritten


def _calls_as_text(message: Message, tool_format: ToolFormat) -> Message:
    calls = [
        (call.function.name, json.dumps(_arguments(call), ensure_ascii=False))
        for call in message.tool_calls or ()
    ]
    text = "\n".join(filter(None, [*_texts(message), tool_format.write(calls)]))
    return Message(message.role, text, message.name)


def _describe(tools: list[Tool], tool_format: ToolFormat) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.write([("FUNCTION", '{"PARAMETER": "VALUE"}')])
    return f"These functions are available to you:\n{listing}\n\nTo call one, answer in this form:\n{example}"


def _with_instructions(messages: list[Message], instructions: str, template: Template) -> list[Message]:
    first, *rest = messages
    takes_system = template.prints("system", as_parts=False) or template.prints("system", as_parts=True)
    if first.role not in ("system", "developer") and takes_system:
        return [Message("system", instructions), *messages]
    return [Message(first.role, "\n".join([instructions, "", *_texts(first)]), first.name), *rest]


def _marked(message: Message) -> Message:
    texts = _texts(message)
    if not texts or texts[-1] is _IMAGE or message.tool_calls:
        raise RequestError("The final message has no text to continue.", param="continue_final_message")
    parts = [ContentPart("text", text) for text in (*texts[:-1], texts[-1] + _END_MARK)]
    return Message(message.role, parts, message.name, None, message.tool_call_id, message.reasoning_content)


def _cut_at_mark(prompt: str) -> str:
    before, mark, after = prompt.rpartition(_END_MARK.rstrip())
    if not mark:
        raise RequestError(
            "The chat template leaves out the final message, so it cannot be continued.",
            param="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
