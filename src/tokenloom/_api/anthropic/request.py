"""The body of /v1/messages, and the conversation that it amounts to."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tokenloom._api.chats import ChatOptions, function_tool, is_prefilled
from tokenloom._api.error_replies import ThreadNotFound
from tokenloom._api.openai.options import ONE_PLAIN_REPLY
from tokenloom._api.service import Service
from tokenloom._frontend.chat.conversation import (
    ContentPart,
    Conversation,
    FunctionCall,
    FunctionName,
    Message,
    NamedToolChoice,
    Tool,
    ToolCall,
    ToolChoice,
)
from tokenloom._frontend.chat.events import PreparedChat
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.response_format import ResponseFormat

# Claude Code sends a header as the first block of `system`. It changes, so it would spoil the prefix cache.
_HEADER_BLOCK = "x-anthropic-billing-header:"


class Source(msgspec.Struct):
    type: str
    data: str = ""
    url: str = ""
    content: "str | list[ContentBlock]" = ""


class ContentBlock(msgspec.Struct):
    """Of any type. Other keys are let through, because clients send blocks back as they received them."""

    type: str
    text: str | None = None
    thinking: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ClientTool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None


class ToolUseChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class Thread(msgspec.Struct):
    type: Literal["create", "continue"]


class ContextEdit(msgspec.Struct):
    type: str
    keep: Any = None


class ContextManagement(msgspec.Struct):
    edits: list[ContextEdit] = []

    def check(self) -> None:
        """Agents send an edit that keeps every thought, and so changes nothing."""
        for edit in self.edits:
            if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
                message = f"context_management's edit {edit.type!r} is not supported: nothing is cleared."
                raise RequestError(message, param="context_management")


class MessagesRequest(ChatOptions, kw_only=True):
    messages: list[Turn]
    system: str | list[ContentBlock] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[ClientTool] = msgspec.field(default_factory=list)
    tool_choice: ToolUseChoice = msgspec.field(default_factory=ToolUseChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    thread: Thread | None = None
    context_management: ContextManagement = msgspec.field(default_factory=ContextManagement)

    ignored: ClassVar[frozenset[str]] = ChatOptions.ignored | {
        "anthropic_beta",
        "anthropic_version",
        "billing_policy",
        "diagnostics",
        "inference_geo",
        "server_timeout_minutes",
        "speed",
    }
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChatOptions.unsupported,
        **ONE_PLAIN_REPLY,
        "container": (),
        "mcp_servers": ([],),
    }
    names: ClassVar[Mapping[str, str]] = {**ChatOptions.names, "stop": "stop_sequences"}

    def prepare_chat(self, service: Service, reply_id: str) -> PreparedChat:
        """Blocks."""
        if self.thread and self.thread.type == "continue":
            raise ThreadNotFound("This server keeps no thread: send the whole conversation.", 404, "thread")
        self.context_management.check()
        self.stop = self.stop_sequences
        if wanted := self.output_config.format or self.output_format:
            self.response_format = ResponseFormat.of(wanted.schema)
        effort = self.output_config.effort
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
            if self.thinking.budget_tokens is not None:
                self.thinking_budget = self.thinking.budget_tokens
        messages = [*_system(self.system), *(one for turn in self.messages for one in _messages(turn))]
        if messages and messages[-1] == Message("assistant", ""):
            messages.pop()
        conversation = Conversation(
            messages=messages,
            tools=[_tool(tool) for tool in self.tools],
            tool_choice=_choice(self.tool_choice),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=is_prefilled(messages),
            reasoning_effort=effort,
            think_first=True,
        )
        return self.prepare(service, conversation, reply_id, self.max_tokens)


def _tool(tool: ClientTool) -> Tool:
    if tool.type not in (None, "custom"):
        message = f"Tools of type {tool.type!r} are not supported: give a tool its own input_schema."
        raise RequestError(message, param="tools")
    schema = tool.input_schema
    if tool.input_examples:
        schema = {**(schema or {}), "examples": tool.input_examples}
    return function_tool(tool.name, tool.description, schema, tool.strict)


def _choice(choice: ToolUseChoice) -> ToolChoice:
    if choice.type == "tool":
        return NamedToolChoice("function", FunctionName(choice.name))
    return "required" if choice.type == "any" else choice.type


def _system(system: str | list[ContentBlock]) -> list[Message]:
    if isinstance(system, list):
        system = [block for block in system if not _is_header(block.text or "")]
    return [Message("system", _parts(system))] if system else []


def _is_header(text: str) -> bool:
    return text.startswith(_HEADER_BLOCK) and "\n" not in text.rstrip()


def _messages(turn: Turn) -> Iterator[Message]:
    """The results of calls are messages of their own, which come before the rest of their turn."""
    if isinstance(turn.content, str):
        yield Message(turn.role, turn.content)
        return
    others: list[ContentBlock] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    has_results = False
    for block in turn.content:
        match turn.role, block.type:
            case "assistant", "thinking" | "redacted_thinking":
                thoughts += [block.thinking] if block.thinking else []
            case "assistant", "tool_use":
                calls.append(ToolCall(FunctionCall(block.name or "", block.input), block.id))
            case "user", "tool_result":
                has_results = True
                parts = [ContentPart("text", "Error:")] if block.is_error else []
                yield Message("tool", parts + _parts(block.content) or "", tool_call_id=block.tool_use_id)
            case _:
                others.append(block)
    if others or not has_results:
        content = _parts(others) or (None if calls else "")
        yield Message(
            turn.role, content, tool_calls=calls or None, reasoning_content="\n".join(thoughts) or None
        )


def _parts(content: str | list[ContentBlock] | None) -> list[ContentPart]:
    if isinstance(content, list):
        return [part for block in content for part in _block_parts(block)]
    return [ContentPart("text", content)] if content else []


def _block_parts(block: ContentBlock) -> list[ContentPart]:
    match block.type, block.source:
        case "text", _:
            return [ContentPart("text", block.text)]
        case "image", Source(type="base64", data=data):
            return [ContentPart("image_url", image_url=f"data:;base64,{data}")]
        case "image", Source(type="url", url=url):
            return [ContentPart("image_url", image_url=url)]
        case "document", Source(type="text" | "content") as source:
            return [*_parts(block.title), *_parts(block.context), *_parts(source.data or source.content)]
        case "search_result", str(origin):
            return [*_parts(block.title), *_parts(origin), *_parts(block.content)]
        case kind, Source(type=origin):
            message = f"A block of type {kind!r} with a source of type {origin!r} is not supported."
        case kind, _:
            message = f"A block of type {kind!r} is not supported here."
    raise RequestError(message, param="messages")
