"""A conversation on its way to a template, and the ways to reshape one that the template does not take."""

import json
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tokenloom._frontend.chat.conversation import Tool
from tokenloom._frontend.chat.formats import ToolFormat


class _ImageMark(str):
    """Stands among a turn's texts for an image, and gives way to its mark wherever they are joined."""


IMAGE = _ImageMark("tokenloom0image0mark")

_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Call:
    id: str | None
    name: str
    arguments: Any  # an object, or what the model wrote if that is cut short or malformed
    text: str | None = None  # the arguments as the client spelled them

    def as_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Turn:
    role: str
    texts: tuple[str, ...] | None  # None: the content is null
    name: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(self.texts or ())


@dataclass(frozen=True)
class Shape:
    turns: list[Turn]
    tools: list[Tool]
    tool_format: ToolFormat
    takes_system: Callable[[], bool]


def _each(change: Callable[[Turn], list[Turn]]) -> Callable[[Shape], Shape]:
    return lambda shape: replace(shape, turns=[new for turn in shape.turns for new in change(turn)])


@_each
def _join_parts(turn: Turn) -> list[Turn]:
    if not turn.texts:
        return [turn]
    images = [text for text in turn.texts if text is IMAGE]
    texts = [text for text in turn.texts if text is not IMAGE]
    return [replace(turn, texts=(*images, "\n".join(texts))) if len(texts) > 1 else turn]


@_each
def _developer_as_system(turn: Turn) -> list[Turn]:
    return [replace(turn, role="system") if turn.role == "developer" else turn]


@_each
def _plain_ids(turn: Turn) -> list[Turn]:
    """Mistral's templates take only nine letters and digits."""

    def plain(id: str | None) -> str:
        fits = id and re.fullmatch("[A-Za-z0-9]{9}", id)
        return id if id and fits else f"c{zlib.crc32((id or '').encode(errors='replace')):08x}"

    calls = tuple(replace(call, id=plain(call.id)) for call in turn.calls)
    return [replace(turn, calls=calls, call_id=plain(turn.call_id) if turn.role == "tool" else None)]


def _name_results(shape: Shape) -> Shape:
    names = {call.id: call.name for turn in shape.turns for call in turn.calls}
    turns = [
        replace(turn, name=turn.name or names.get(turn.call_id)) if turn.role == "tool" else turn
        for turn in shape.turns
    ]
    return replace(shape, turns=turns)


def _complete_tools(shape: Shape) -> Shape:
    """Gives tools and their parameters the keys that templates read without looking."""

    def complete(schema: Any, defaults: dict[str, Any]) -> Any:
        if not isinstance(schema, dict):
            return schema
        return schema | {key: value for key, value in defaults.items() if schema.get(key) is None}

    tools = []
    for tool in shape.tools:
        function = complete(tool["function"], {"description": "", "parameters": {}})
        schema = complete(function["parameters"], {"type": "object", "properties": {}, "required": []})
        if isinstance(schema, dict) and isinstance(listed := schema["properties"], dict):
            schema["properties"] = {key: complete(one, {"description": ""}) for key, one in listed.items()}
        tools.append(Tool(type="function", function=function | {"parameters": schema}))
    return replace(shape, tools=tools)


def _merged(shape: Shape, roles: tuple[str, ...]) -> Shape:
    turns: list[Turn] = []
    for role, group in groupby(shape.turns, lambda turn: None if turn.calls else turn.role):
        run = list(group)
        if role not in roles or len(run) == 1:
            turns += run
            continue
        images = [text for turn in run for text in turn.texts or () if text is IMAGE]
        text = "\n\n".join(text for turn in run for text in turn.texts or () if text and text is not IMAGE)
        reasoning = "\n\n".join(turn.reasoning for turn in run if turn.reasoning) or None
        turns.append(replace(run[-1], texts=(*images, text), reasoning=reasoning))
    return replace(shape, turns=turns)


def _merge_systems(shape: Shape) -> Shape:
    return _merged(shape, _SYSTEM_ROLES)


def _merge_neighbours(shape: Shape) -> Shape:
    return _merged(shape, ("user", "assistant"))


def _one_call_a_turn(shape: Shape) -> Shape:
    """Each call is followed by its result, as if the model had made them one after another."""
    turns: list[Turn] = []
    waiting: list[Turn] = []
    for are_results, group in groupby(shape.turns, lambda turn: turn.role == "tool"):
        if not are_results:
            for turn in group:
                turns += waiting
                waiting = [Turn(turn.role, None, turn.name, (call,)) for call in turn.calls[1:]]
                turns.append(replace(turn, calls=turn.calls[:1]))
            continue
        places = {turn.calls[0].id: at for at, turn in enumerate([*turns[-1:], *waiting]) if turn.calls}
        results = sorted(group, key=lambda result: places.get(result.call_id, len(places)))
        for at, result in enumerate(results):
            turns += [result, *waiting[at : at + 1]]
        turns += waiting[len(results) :]
        waiting = []
    return replace(shape, turns=turns + waiting)


@_each
def _text_before_calls(turn: Turn) -> list[Turn]:
    if not turn.calls or turn.texts is None:
        return [turn]
    return [*([Turn(turn.role, turn.texts, turn.name)] if turn.text else []), replace(turn, texts=None)]


def _later_systems_as_user(shape: Shape) -> Shape:
    """They keep their place, so that the prompt before them stays cached."""
    first, *rest = shape.turns
    rest = [replace(turn, role="user") if turn.role in _SYSTEM_ROLES else turn for turn in rest]
    changed = replace(shape, turns=[first, *rest])
    return shape if changed == shape else _merged(changed, ("user",))


def _systems_as_user(shape: Shape) -> Shape:
    turns = [replace(turn, role="user") if turn.role in _SYSTEM_ROLES else turn for turn in shape.turns]
    return shape if turns == shape.turns else _merged(replace(shape, turns=turns), ("user",))


def _user_first(shape: Shape) -> Shape:
    turns = shape.turns
    at = next((at for at, turn in enumerate(turns) if turn.role not in _SYSTEM_ROLES), len(turns))
    if at < len(turns) and turns[at].role == "user":
        return shape
    return replace(shape, turns=[*turns[:at], Turn("user", ("",)), *turns[at:]])


def calls_as_text(shape: Shape) -> Shape:
    def written(turn: Turn) -> Turn:
        calls = shape.tool_format.write([(call.name, call.as_json()) for call in turn.calls])
        return replace(turn, texts=("\n".join(filter(None, [*(turn.texts or ()), calls])),), calls=())

    return replace(shape, turns=[written(turn) if turn.calls else turn for turn in shape.turns])


def results_as_user(shape: Shape) -> Shape:
    turns: list[Turn] = []
    for are_results, run in groupby(shape.turns, lambda turn: turn.role == "tool"):
        if are_results:  # as one message, since roles may have to alternate
            results = ["\n".join(["<tool_response>", *(one.texts or ()), "</tool_response>"]) for one in run]
            turns.append(Turn("user", ("\n".join(results),)))
        else:
            turns += run
    return replace(shape, turns=turns)


def _without_tool_turns(shape: Shape) -> Shape:
    changed = results_as_user(calls_as_text(shape))
    return shape if changed == shape else _merge_neighbours(changed)


def tools_as_text(shape: Shape) -> Shape:
    if not shape.tools:
        return shape
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in shape.tools)
    example = shape.tool_format.write([("FUNCTION", '{"PARAMETER": "VALUE"}')])
    text = f"These functions are available to you:\n{listing}\n\nTo call one, answer in this form:\n{example}"
    first, *rest = shape.turns
    if first.role not in _SYSTEM_ROLES and shape.takes_system():
        return replace(shape, turns=[Turn("system", (text,)), first, *rest], tools=[])
    first = replace(first, texts=("\n".join([text, "", *(first.texts or ())]),))
    return replace(shape, turns=[first, *rest], tools=[])


Reshaping = Callable[[Shape], Shape]

# From the mildest to the one that departs furthest from what the model was trained on.
RESHAPINGS: tuple[Reshaping, ...] = (
    _join_parts,
    _developer_as_system,
    _plain_ids,
    _name_results,
    _complete_tools,
    _merge_systems,
    _one_call_a_turn,
    _later_systems_as_user,
    _merge_neighbours,
    _user_first,
    _text_before_calls,
    _systems_as_user,
    calls_as_text,
    results_as_user,
    _without_tool_turns,
    tools_as_text,
)
