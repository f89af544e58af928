"""What a caller says about a chat, in the shapes of OpenAI's API."""

from collections.abc import Iterator
from typing import Any, Literal, TypedDict

import msgspec

from tokenloom._frontend.images.marks import Marks
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import ImageInput


class ImageUrl(msgspec.Struct):
    url: str
    detail: Literal["auto", "high", "low"] | None = None


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None
    type: Literal["function"] = "function"


class Message(msgspec.Struct):
    """Other keys are let through, because clients send a reply back just as they received it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Tool(TypedDict):
    """A dict, since templates print it and the caller's order of keys shapes the prompt."""

    type: Literal["function"]
    function: dict[str, Any]


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionName(msgspec.Struct):
    name: str


class NamedToolChoice(msgspec.Struct):
    type: Literal["function"]
    function: FunctionName


class Conversation(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    separate_reasoning: bool = True

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def parts(self) -> Iterator[ContentPart]:
        for message in self.messages:
            if isinstance(message.content, list):
                yield from message.content
            elif message.content is not None:
                yield ContentPart("text", message.content)

    def callable_functions(self) -> list[Function]:
        """The functions that `tool_choice` lets the reply call."""
        functions: dict[str, Function] = {}
        for index, tool in enumerate(self.tools):
            try:
                function = msgspec.convert(tool["function"], Function)
            except msgspec.ValidationError as error:
                raise RequestError(f"tools[{index}].function is invalid: {error}.", param="tools") from None
            if not function.name or function.name in functions:
                raise RequestError(f"tools[{index}] needs a name that no other tool has.", param="tools")
            functions[function.name] = function
        if isinstance(self.tool_choice, NamedToolChoice):
            name = self.tool_choice.function.name
            if name not in functions:
                raise RequestError(f"tool_choice names {name!r}, which is not in tools.", param="tool_choice")
            return [functions[name]]
        if self.tool_choice == "required" and not functions:
            raise RequestError("tool_choice is 'required', but there are no tools.", param="tool_choice")
        return [] if self.tool_choice == "none" else list(functions.values())

    def check_images(self, marks: Marks | str) -> None:
        """`marks` are what `marks_of` gives."""
        images = [part for part in self.parts() if part.type == "image_url"]
        if isinstance(marks, str):
            if images:
                message = f"This model takes no images: leave out image_url. {marks}"
                raise RequestError(message.rstrip(), param="messages")
            return
        if any(part.image_url is None for part in images):
            raise RequestError("A content part of type 'image_url' has no image_url.", param="messages")
        for part in self.parts() if images or marks.are_always_reserved else ():
            if token := marks.reserved.search(part.text or part.refusal or ""):
                message = f"A message's text holds {token[0]}, which this model reserves for image_url parts."
                raise RequestError(message, param="messages")

    def images(self) -> list[ImageInput]:
        urls = [part.image_url for part in self.parts() if part.type == "image_url"]
        return [
            ImageInput(url) if isinstance(url, str) else ImageInput(url.url, url.detail == "low")
            for url in urls
            if url is not None
        ]
