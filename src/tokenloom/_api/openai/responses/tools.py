"""Presents function, custom and namespace tools to the model, all as functions."""

from typing import Any, Literal

import msgspec

from tokenloom._api.bodies import convert
from tokenloom._api.chats import Json, function_tool
from tokenloom._api.openai.responses.items import function_name
from tokenloom._frontend.chat.conversation import AllowedTools, FunctionName, NamedToolChoice, Tool
from tokenloom._protocol.errors import RequestError

_MAX_NAMESPACE_CHARACTERS = 256  # it is repeated in the name of each of its tools


class InputFormat(msgspec.Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Declared(msgspec.Struct):
    type: str
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: list[dict[str, Any]] = []
    namespace: str | None = None


class _Choice(msgspec.Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[_Choice]" = []


class Tools:
    def __init__(self, given: list[Json]) -> None:
        self.declared: dict[str, Declared] = {}  # by the name that the model sees
        self.functions: list[Tool] = []
        self.relaxed: list[str] = []
        for entry in given:
            tool = _declared(entry, ("function", "custom", "namespace"))
            if tool.type != "namespace":
                self._add(tool)
                continue
            if len(tool.name) > _MAX_NAMESPACE_CHARACTERS:
                message = f"A namespace's name may have {_MAX_NAMESPACE_CHARACTERS} characters."
                raise RequestError(message, param="tools")
            for index, member in enumerate(_declared(one, ("function", "custom")) for one in tool.tools):
                member.namespace = tool.name
                if index == 0:
                    member.description = _joined(tool.description, member.description)
                self._add(member)

    def _add(self, tool: Declared) -> None:
        """A custom tool takes free text, which the model writes as the one argument."""
        name = function_name(tool.namespace, tool.name)
        self.declared[name] = tool
        if tool.type == "function":
            self.functions.append(function_tool(name, tool.description, tool.parameters, tool.strict))
            return
        text: Json = {"type": "string"}
        if (grammar := tool.format) and grammar.type == "grammar":
            if grammar.syntax == "regex":
                text["pattern"] = f"^(?:{grammar.definition})$"
            else:
                text["description"] = f"It must follow this Lark grammar:\n{grammar.definition}"
                self.relaxed = ["format"]
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        self.functions.append(function_tool(name, tool.description, parameters, "pattern" in text))


def tool_choice(given: Json) -> NamedToolChoice:
    choice = convert(given, _Choice, "tool_choice")
    if choice.type != "allowed_tools":
        return _named(choice)
    allowed = AllowedTools([_named(one) for one in choice.tools], choice.mode)
    return NamedToolChoice("allowed_tools", allowed_tools=allowed)


def _named(choice: _Choice) -> NamedToolChoice:
    if choice.type not in ("function", "custom"):
        raise _hosted(choice.type, "tool_choice")
    return NamedToolChoice("function", FunctionName(function_name(choice.namespace, choice.name)))


def _declared(entry: Json, kinds: tuple[str, ...]) -> Declared:
    if entry.get("type") not in kinds:
        raise _hosted(entry.get("type"), "tools")
    return convert(entry, Declared, "tool")


def _hosted(kind: object, param: str) -> RequestError:
    message = f"Tools of type {kind!r} are not supported: this server has only function and custom tools."
    return RequestError(message, param=param)


def _joined(*texts: str | None) -> str | None:
    return "\n".join(filter(None, texts)) or None
