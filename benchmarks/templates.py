"""Checks a folder of chat templates, such as llama.cpp's models/templates.

    python benchmarks/templates.py FOLDER [--verbose]

No text may be lost: each of several awkward conversations must reach the prompt whole, or be refused. And
the calls that a template renders must be read back, with their types, whole and a character at a time.
It exits with 1 if text is lost, or if fewer than 90% of the templates that write calls are read back.
"""

import argparse
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from tokenloom._frontend.chat import Chat, Conversation
from tokenloom._frontend.chat.template import Template
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.generation import GenerationRequest

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TYPES = {"city": "string", "code": "string", "days": "integer", "exact": "boolean", "hours": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A value."} for key, kind in TYPES.items()},
    "required": ["city"],
}
PARAMETERS["properties"]["hours"]["items"] = {"type": "string"}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks up.", "parameters": PARAMETERS}}
    for name in ("get_weather", "get_weather_map")
]
CALLS = [
    (
        "get_weather",
        {"city": 'Łódź, "PL"\n<old> & new', "code": "42", "days": 3, "exact": True, "hours": ["a"]},
    ),
    ("get_weather_map", {"city": "Oslo"}),
]


def say(role: str, content: Any, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def call(id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_turns(content: Any, count: int, result: Any = "KEEPr") -> list[dict[str, Any]]:
    calls = [call(f"call_{n}", "get_weather", json.dumps({"city": f"KEEPc{n}"})) for n in range(count)]
    results = [say("tool", f"KEEPs{n}" if n else result, tool_call_id=f"call_{n}") for n in range(count)]
    return [say("user", "KEEPq"), say("assistant", content, tool_calls=calls), *results]


SYSTEM, ASK, LATER = (
    say("system", "KEEPa"),
    say("user", "KEEPu"),
    [say("assistant", "KEEPy"), say("user", "KEEPz")],
)
BARE_TOOL = [{"type": "function", "function": {"name": "KEEPtool"}}]
CONVERSATIONS = {
    "two systems": ([SYSTEM, say("system", "KEEPb"), ASK], []),
    "a later system": ([SYSTEM, ASK, LATER[0], say("system", "KEEPb"), LATER[1]], []),
    "developer": ([SYSTEM, say("developer", "KEEPb"), ASK], []),
    "parts": ([say("system", parts("KEEPa", "KEEPb")), say("user", parts("KEEPu", "KEEPv")), *LATER], []),
    "two users": ([ASK, say("user", "KEEPv")], []),
    "assistant first": ([SYSTEM, *LATER], []),
    "a bare tool": ([SYSTEM, ASK], BARE_TOOL),
    "a call": ([SYSTEM, *tool_turns(None, 1)], TOOLS),
    "a result in parts": (tool_turns("", 1, parts("KEEPr", "KEEPt")), TOOLS),
    "two calls": (tool_turns(None, 2), TOOLS),
    "text and calls": ([SYSTEM, *tool_turns("KEEPw", 2), *LATER], TOOLS),
}


@dataclass
class Result:
    lost: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    written: str | None = None  # the calls, as the template renders them
    read_back: bool = False


def open_chat(path: Path) -> Chat:
    """With no model: the template is all that is tested."""
    tokenizer = SimpleNamespace(folder=path, config={}, added_tokens={}, named_tokens=lambda: TOKENS)
    frontend: Any = SimpleNamespace(
        config=EngineConfig(model_path=str(path), chat_template=str(path)),
        info=SimpleNamespace(context_length=4096, image_tiling=None, image_refusal="", model_type=""),
        tokenizer=tokenizer,
        require_generation=lambda: None,
    )
    return Chat(frontend)


def written_calls(template: Template) -> tuple[str, list[tuple[str, Any]]] | None:
    """What follows the generation prompt when the template renders two calls, or else one."""

    def render(*messages: dict[str, Any]) -> str:
        variables = {"tools": TOOLS, "add_generation_prompt": not messages}
        return template.render([say("user", "QUESTION"), *messages], variables).rpartition("QUESTION")[2]

    for calls in CALLS, CALLS[:1]:
        for spell, content in (dict, ""), (dict, None), (json.dumps, ""):
            made = [call(f"abcdefgh{n}", name, spell(values)) for n, (name, values) in enumerate(calls)]
            try:
                text, opening = render(say("assistant", content, tool_calls=made)), render()
            except RequestError:
                continue
            if calls[-1][0] in text:
                shared = os.path.commonprefix([text, opening])  # noqa: RUF071
                if shared != opening and shared.count("<") > shared.count(">"):  # not inside a tag
                    shared = shared.rpartition("<")[0]
                return text[len(shared) :], calls
    return None


def check(path: Path) -> Result:
    chat, result = open_chat(path), Result()
    for title, (messages, tools) in CONVERSATIONS.items():
        fields = {"messages": messages, "tools": tools}
        try:
            prompt = chat.render(msgspec.convert(fields, Conversation))
        except RequestError as error:
            result.refused.append(f"{title} ({error})")
            continue
        words = [
            "KEEP" + rest.partition("\\")[0].partition('"')[0] for rest in json.dumps(fields).split("KEEP")
        ]
        if any(word not in prompt for word in words[1:]):
            result.lost.append(title)
    if found := written_calls(Template(chat.template_source, TOKENS)):
        result.written, calls = found
        asked = msgspec.convert({"messages": [ASK], "tools": TOOLS}, Conversation)
        prepared = chat.prepare(asked, GenerationRequest())
        result.read_back = all(
            read(prepared.new_parser(), pieces) == calls
            for pieces in ([result.written], list(result.written))
        )
    return result


def read(parser: Any, pieces: list[str]) -> list[tuple[str, Any]] | None:
    calls: list[list[str]] = []
    for number, text in enumerate(pieces, 1):
        for piece in parser.feed(text, number == len(pieces)).tool_calls:
            calls += [[piece.name, ""]] if piece.name else []
            calls[-1][1] += piece.arguments
    try:
        return [(name, json.loads(arguments, strict=False)) for name, arguments in calls]
    except ValueError:
        return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verbose", action="store_true", help="also print the calls that were not read back")
    arguments = parser.parse_args()
    results = []
    for path in sorted(arguments.folder.glob("*.jinja")):
        try:
            results.append(result := check(path))
        except (StartupError, RequestError) as error:
            print(f"{path.stem}: {error}")
            continue
        for word, titles in ("LOST", result.lost), ("refused", result.refused):
            if titles:
                print(f"{path.stem}: {word} {len(titles)}: {'; '.join(titles[:3])}")
        if result.written and not result.read_back:
            print(f"{path.stem}: calls NOT read back", repr(result.written) if arguments.verbose else "")
    writers = [result.read_back for result in results if result.written]
    losers = sum(bool(result.lost) for result in results)
    refusers = sum(bool(result.refused) for result in results)
    print(f"{len(results)} templates: {losers} lose text, and {refusers} refuse a conversation.")
    print(f"The calls of {sum(writers)} of the {len(writers)} that write any are read back.")
    return int(not results or losers > 0 or sum(writers) < 0.9 * len(writers))


if __name__ == "__main__":
    sys.exit(main())
