"""The items of a response's input and output, and the messages that they amount to."""

from base64 import b64decode, b64encode
from typing import Any, Literal

import msgspec

from tokenloom._frontend.chat.conversation import ContentPart, FunctionCall, ImageUrl, Message, ToolCall
from tokenloom._protocol.errors import RequestError

_THOUGHT_PREFIX = "tokenloom-1:"


class Part(msgspec.Struct, omit_defaults=True):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class Item(msgspec.Struct, omit_defaults=True):
    """Of any type. Other keys are let through, because clients send items back as they received them."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[Part] | dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None

    @property
    def kind(self) -> str:
        return self.type or ("message" if self.role or not self.id else "item_reference")


def function_name(namespace: str | None, name: str) -> str:
    """Templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def encoded_thought(text: str) -> str:
    """For `encrypted_content`, the only part of a thought that some clients send back. It is no secret."""
    return _THOUGHT_PREFIX + b64encode(text.encode()).decode()


def as_messages(items: list[Item]) -> list[Message]:
    """A thought, a message and calls that follow each other are one turn of the assistant."""
    messages: list[Message] = []

    def turn(may_have_text: bool = True, may_have_calls: bool = True) -> Message:
        last = messages[-1] if messages else None
        if (
            last is None
            or last.role != "assistant"
            or (last.content and not may_have_text)
            or (last.tool_calls and not may_have_calls)
        ):
            messages.append(Message("assistant"))
        return messages[-1]

    for item in items:
        match item.kind:
            case "message" if item.role == "assistant":
                turn(may_have_text=False).content = _content(item.content)
            case "message":
                if item.role is None:
                    raise RequestError("A message in input has no role.", param="input")
                messages.append(Message(item.role, _content(item.content)))
            case "reasoning":
                if thought := _thought(item):
                    if (message := turn(False, False)).reasoning_content:
                        messages.append(message := Message("assistant"))
                    message.reasoning_content = thought
            case "function_call" | "custom_tool_call":
                message = turn()
                message.tool_calls = message.tool_calls or []
                message.tool_calls.append(_call(item))
            case "function_call_output" | "custom_tool_call_output":
                messages.append(Message("tool", _content(item.output), tool_call_id=item.call_id))
            case "additional_tools":
                pass
            case other:
                raise RequestError(f"Input items of type {other!r} are not supported.", param="input")
    for message in messages:
        if message.content is None and not message.tool_calls:
            message.content = ""
    return messages


def _call(item: Item) -> ToolCall:
    if not item.name:
        raise RequestError(f"A {item.kind} in input has no name.", param="input")
    arguments = item.arguments if item.kind == "function_call" else {"input": item.input or ""}
    return ToolCall(FunctionCall(function_name(item.namespace, item.name), arguments), item.call_id)


def _thought(item: Item) -> str:
    """One that another server encrypted cannot be read."""
    if isinstance(item.content, str):
        return item.content
    if not item.content and (encoded := item.encrypted_content or "").startswith(_THOUGHT_PREFIX):
        try:
            return b64decode(encoded.removeprefix(_THOUGHT_PREFIX), validate=True).decode()
        except ValueError:
            raise RequestError("A thought's encrypted_content is damaged.", param="input") from None
    return "\n".join(part.text or "" for part in item.content or item.summary or ())


def _content(content: str | list[Part] | dict[str, Any] | None) -> str | list[ContentPart]:
    if isinstance(content, dict):
        return msgspec.json.encode(content).decode()
    if not content:
        return ""
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Part) -> ContentPart:
    if part.type in ("input_text", "output_text", "text"):
        return ContentPart("text", part.text)
    if part.type == "refusal":
        return ContentPart("text", part.refusal)
    if part.type != "input_image":
        message = f"Content of type {part.type!r} is not supported: send input_text or input_image."
        raise RequestError(message, param="input")
    if part.image_url is None:
        raise RequestError("An input_image needs an image_url; file_id is not supported.", param="input")
    return ContentPart(
        "image_url", image_url=ImageUrl(part.image_url, "low" if part.detail == "low" else None)
    )
