"""What a caller says about a chat, in the shapes of OpenAI's API."""

from collections.abc import Iterator
from typing import Any, Literal, TypedDict

import msgspec

from tokenloom._frontend.images.marks import Marks
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import ImageInput


class ImageUrl(msgspec.Struct):
    url: str
    detail: Literal["auto", "high", "low", "original"] | None = None


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None  # Mistral's clients send parts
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


class AllowedTools(msgspec.Struct):
    tools: list["NamedToolChoice"]
    mode: Literal["auto", "required"] = "auto"


class NamedToolChoice(msgspec.Struct):
    """One function that must be called, or the functions that may be."""

    type: Literal["function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice


class Conversation(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    separate_reasoning: bool = True
    reasoning_effort: str | None = None  # "none" turns thinking off, and any other value turns it on
    thinking_budget: int | None = None  # the most tokens in a thought
    think_first: bool = False  # a schema or a forced call leaves the model free to think before it
    always_list_tools: bool = False  # also under a `tool_choice` of "none"

    @property
    def listed_tools(self) -> list[Tool]:
        return self.tools if self.tool_choice != "none" or self.always_list_tools else []

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        if isinstance(choice, NamedToolChoice) and choice.allowed_tools:
            return choice.allowed_tools.mode == "required"
        return choice not in ("none", "auto")

    @property
    def allows_several_calls(self) -> bool:
        choice = self.tool_choice
        return self.parallel_tool_calls and (isinstance(choice, str) or choice.type == "allowed_tools")

    @property
    def may_think_first(self) -> bool:
        return self.think_first or self.thinking_budget is not None

    def final_text(self) -> str:
        content = self.messages[-1].content or ""
        return content if isinstance(content, str) else "".join(part.text or "" for part in content)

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
            names = _chosen_names(self.tool_choice)
            for name in names:
                if name not in functions:
                    message = f"tool_choice names {name!r}, which is not in tools."
                    raise RequestError(message, param="tool_choice")
            functions = {name: functions[name] for name in names}
        if self.must_call and not functions:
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


def _chosen_names(choice: NamedToolChoice) -> list[str]:
    if choice.type == "allowed_tools" and choice.allowed_tools and not choice.function:
        entries = choice.allowed_tools.tools
    else:
        entries = [choice]
    if any(entry.type != "function" or not entry.function or entry.allowed_tools for entry in entries):
        message = "tool_choice must hold either a function or allowed_tools that lists functions."
        raise RequestError(message, param="tool_choice")
    return [entry.function.name for entry in entries if entry.function]
