"""How a model writes tool calls and reasoning, and the formats that have names, which are SGLang's."""

import json
import re
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from tokenloom._frontend.chat.markup import ID, INDEX, KEY, NAME, TAG, TYPE, WORD, before_slots, fill
from tokenloom._frontend.chat.values import type_of, write_literal
from tokenloom._frontend.requests.limits import load_shallow
from tokenloom._protocol.errors import StartupError

_Format = TypeVar("_Format")

CDATA = ("<![CDATA[", "]]>")
OBJECT_HEAD = re.compile(rf'\{{[^{{}}]*?"(\w+)"\s*:\s*"{NAME}"[^{{}}]*"(\w+)"\s*:\s*$')


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """Arguments that are not a JSON object. Each is `head VALUE tail`, with `separator` between them."""

    head: str  # holds KEY, and may hold TYPE
    tail: str = ""
    separator: str = ""
    quote: str = ""  # around a string. Without one, only the schema tells a string from a number
    type_words: Mapping[str, str] = field(default_factory=dict)  # what TYPE is for each JSON type
    takes_cdata: bool = False
    escapes_quote: bool = True
    strips_values: bool = False  # of the white space around them
    are_sorted: bool = False

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = []
        for key in sorted(arguments) if self.are_sorted else arguments:
            value = arguments[key]
            slots = {KEY: key, TYPE: self.type_words.get(type_of(value), "")}
            text = value if isinstance(value, str) and not self.quote else write_literal(value, self.quote)
            written.append(fill(self.head, slots) + text + fill(self.tail, slots))
        return self.separator.join(written)


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are `head ARGUMENTS tail (next_head ARGUMENTS tail)* closer`, and each head holds NAME."""

    head: str
    tail: str = ""
    next_head: str | None = None  # None: a reply has one call
    closer: str = ""
    parameters: Parameters | None = None  # None: the arguments are a JSON object
    head_after_text: str | None = None  # if it is not `head`
    other_heads: tuple[str, ...] = ()  # are read, and never written
    turn_end: str = ""  # what may follow the closer, and is dropped
    takes_python: bool = False  # arguments may be an object as Python prints it
    first_index: int = 0
    id_prefix: str = "call_"
    id_length: int = 24

    @property
    def heads(self) -> list[str]:
        return [self.head, *filter(None, [self.head_after_text]), *self.other_heads]

    @cached_property
    def opener(self) -> str:
        """The marker that announces a call in the middle of text."""
        starts = filter(None, (before_slots(head).partition("{")[0].strip() for head in self.heads))
        start = next(starts, "")
        return start[: tag.end()] if (tag := TAG.search(start)) else start

    @property
    def opener_is_optional(self) -> bool:
        return self.head.startswith("{")

    @cached_property
    def markers(self) -> list[str]:
        """All the markup, in which a special token must survive decoding."""
        form = self.parameters
        inner = [form.head, form.tail, form.separator, form.quote] if form else []
        return list(filter(None, [*self.heads, self.tail, self.next_head, self.closer, *inner]))

    def name_in(self, head: str, name: str) -> str:
        return head.replace(NAME, json.dumps(name, ensure_ascii=False)[1:-1] if "{" in head else name)

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Calls, each a name and JSON arguments, as the model would write them."""
        written = []
        for index, (name, arguments) in enumerate(calls):
            head = self.name_in(self.next_head if index and self.next_head else self.head, name)
            slots = {NAME: name, INDEX: str(self.first_index + index), ID: f"call{index:05}"}
            if self.parameters and isinstance(value := load_shallow(arguments), dict):
                arguments = self.parameters.write(value)
            written += [fill(head, slots), arguments, fill(self.tail, slots)]
        return "".join(written) + fill(self.closer, {})

    def new_call_id(self) -> str:
        alphabet = string.ascii_letters + string.digits
        return self.id_prefix + "".join(secrets.choice(alphabet) for _ in range(self.id_length))


_CALL = f'{{"name": "{NAME}", "arguments": '
_LLAMA_CALL = _CALL.replace("arguments", "parameters")

HERMES = ToolFormat(head=f"<tool_call>\n{_CALL}", tail="}\n</tool_call>", next_head=f"\n<tool_call>\n{_CALL}")
LLAMA3 = ToolFormat(
    head=_LLAMA_CALL, tail="}", next_head=f"; {_LLAMA_CALL}", other_heads=(f"<|python_tag|>{_LLAMA_CALL}",)
)
# Mistral's templates refuse any id that is not nine letters and digits.
MISTRAL = ToolFormat(
    head=f"[TOOL_CALLS][{_CALL}", tail="}", next_head=f", {_CALL}", closer="]", id_prefix="", id_length=9
)
MISTRAL_NAME_FIRST = ToolFormat(
    head=f"[TOOL_CALLS]{NAME}[ARGS]",
    next_head=f"[TOOL_CALLS]{NAME}[ARGS]",
    other_heads=(f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]", MISTRAL.head),
    id_prefix="",
    id_length=9,
)
_QWEN_CALL = f"<tool_call>\n<function={NAME}>"
QWEN_XML = ToolFormat(
    head=_QWEN_CALL,
    tail="\n</function>\n</tool_call>",
    next_head=f"\n{_QWEN_CALL}",
    parameters=Parameters(head=f"\n<parameter={KEY}>\n", tail="\n</parameter>"),
    other_heads=(f"<function={NAME}>",),
)
PYTHONIC = ToolFormat(
    head=f"<|tool_call_start|>[{NAME}(",
    tail=")",
    next_head=f", {NAME}(",
    closer="]<|tool_call_end|>",
    parameters=Parameters(head=f"{KEY}=", separator=", ", quote='"'),
)
GRANITE3 = ToolFormat(head=f"<|tool_call|>[{_CALL}", tail="}", next_head=f", {_CALL}", closer="]")
# The model puts the recipient after the channel, though its template puts it before.
HARMONY = ToolFormat(
    head=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    turn_end="<|call|>",
    other_heads=tuple(
        f"{start} {constraint}{WORD}<|message|>"
        for start in (f"<|channel|>{WORD} to=functions.{NAME}", f"to=functions.{NAME}<|channel|>{WORD}")
        for constraint in ("<|constrain|>", "")
    ),
)

TOOL_FORMATS = {
    "gpt-oss": HARMONY,
    "hermes": HERMES,
    "lfm2": PYTHONIC,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "qwen": HERMES,
    "qwen25": HERMES,
    "qwen3_coder": QWEN_XML,
}


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str = "<think>"
    closer: str = "</think>"
    always_thinks: bool = False  # the model may leave the opener out
    bridge: str = ""  # from the closer to where a reply without a thought would begin

    def is_open_after(self, prompt: str) -> bool:
        """Whether the reply to this prompt starts in the middle of reasoning."""
        return prompt.rstrip().endswith(self.opener) or (
            self.always_thinks and not self.is_closed_after(prompt)
        )

    def is_closed_after(self, prompt: str) -> bool:
        """Whether the template has turned reasoning off, by writing its end."""
        return prompt.rstrip().endswith(self.closer) and not self.bridge


@dataclass(frozen=True)
class TextFormat:
    """What stands around the answer, and is dropped."""

    opener: str = ""
    closer: str = ""
    others: tuple[str, ...] = ()


HARMONY_REASONING = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>", bridge="<|start|>assistant")
HARMONY_TEXT = TextFormat(
    "<|channel|>final<|message|>",
    others=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
)

REASONING_FORMATS = {
    "deepseek-r1": ReasoningFormat(always_thinks=True),
    "deepseek-v3": ReasoningFormat(),
    "glm45": ReasoningFormat(),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "gpt-oss": HARMONY_REASONING,
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "qwen3": ReasoningFormat(),
    "qwen3-thinking": ReasoningFormat(always_thinks=True),
}


def named_tool_format(name: str | None, template_text: str) -> ToolFormat | None:
    if name is None or name == "auto":
        return None
    chosen = _named(TOOL_FORMATS, name, "--tool-call-parser")
    return _mistral(template_text) if chosen is MISTRAL else chosen


def common_tool_format(template_text: str) -> ToolFormat:
    """The likeliest of the JSON formats that many families share."""
    if MISTRAL.opener in template_text:
        return _mistral(template_text)
    is_llama = HERMES.opener not in template_text and "ipython" in template_text  # Llama's role for results
    return LLAMA3 if is_llama else HERMES


def hinted_tool_format(template_text: str) -> ToolFormat | None:
    """For a template that renders no call, but names its format in prose or lists tools in a known way."""
    hints = [
        (QWEN_XML, ("<function=", "<parameter=")),
        (PYTHONIC, (PYTHONIC.opener,)),
        (PYTHONIC, ("List of tools: ",)),
        (GRANITE3, (GRANITE3.opener,)),
    ]
    return next((form for form, signs in hints if all(sign in template_text for sign in signs)), None)


def _mistral(template_text: str) -> ToolFormat:
    return MISTRAL_NAME_FIRST if "[ARGS]" in template_text else MISTRAL


def known_reasoning_format(name: str | None, template_text: str) -> ReasoningFormat | None:
    if name is not None and name != "auto":
        return _named(REASONING_FORMATS, name, "--reasoning-parser")
    for known in REASONING_FORMATS.values():
        signs = [known.opener] if known.bridge else [known.opener, known.closer]  # <|end|> is common
        if not known.always_thinks and any(sign in template_text for sign in signs):
            return known
    return None


def _named(formats: Mapping[str, _Format], name: str, flag: str) -> _Format:
    if name not in formats:
        raise StartupError(f"{flag} must be one of auto, {', '.join(formats)}, not {name!r}.")
    return formats[name]
