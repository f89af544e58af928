"""How each family of models writes tool calls and reasoning, under SGLang's parser names."""

import json
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tokenloom._protocol.errors import StartupError

_Format = TypeVar("_Format")

CALL_ID_MARKER = "[CALL_ID]"  # some Mistral models put an id between the name and the arguments


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A run of calls is `opener lead CALL (separator CALL)* trail closer`.

    CALL is a JSON object with a name and arguments or, with `arguments_marker`, the bare name, that
    marker and the arguments.
    """

    opener: str
    lead: str = ""
    separator: str | None = None  # None: each call has its own opener
    trail: str = ""
    closer: str = ""
    between_runs: str = ""
    arguments_key: str = "arguments"
    arguments_marker: str = ""
    opener_is_optional: bool = False  # a reply that starts with a call's object is a call
    id_prefix: str = "call_"
    id_length: int = 24

    @property
    def markers(self) -> list[str]:
        inner = [self.arguments_marker, CALL_ID_MARKER] if self.arguments_marker else []
        return [marker for marker in (self.opener, self.closer, *inner) if marker]

    def call_head(self, name: str) -> str:
        """What stands before the arguments in a call that is a JSON object."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Calls, each a name and JSON arguments, as the model would write them."""
        written = [
            f"{name}{self.arguments_marker}{arguments}"
            if self.arguments_marker
            else f"{self.call_head(name)}{arguments}}}"
            for name, arguments in calls
        ]
        runs = written if self.separator is None else [self.separator.join(written)]
        opener = "" if self.opener_is_optional else self.opener
        return self.between_runs.join(f"{opener}{self.lead}{run}{self.trail}{self.closer}" for run in runs)

    def new_call_id(self) -> str:
        alphabet = string.ascii_letters + string.digits
        return self.id_prefix + "".join(secrets.choice(alphabet) for _ in range(self.id_length))


HERMES = ToolFormat(opener="<tool_call>", lead="\n", trail="\n", closer="</tool_call>", between_runs="\n")
LLAMA3 = ToolFormat(
    opener="<|python_tag|>", separator="; ", arguments_key="parameters", opener_is_optional=True
)
# Mistral's templates refuse any id that is not nine letters and digits.
MISTRAL = ToolFormat(opener="[TOOL_CALLS]", lead="[", separator=", ", trail="]", id_prefix="", id_length=9)
MISTRAL_NAME_FIRST = replace(MISTRAL, lead="", separator=None, trail="", arguments_marker="[ARGS]")

TOOL_FORMATS = {"hermes": HERMES, "qwen": HERMES, "qwen25": HERMES, "llama3": LLAMA3, "mistral": MISTRAL}

# Formats that have no parser, each with the texts by which a template shows it.
_UNREAD_TOOL_FORMATS = {
    "Qwen's XML": ("<function=", "<parameter="),
    "Gemma 4's": ("<|tool_call>",),
    "Harmony": ("<|channel|>", "<|call|>"),
    "LFM's": ("List of tools",),
    "Pythonic": ("<|tool_call_start|>",),
    "Granite 3's": ("<|tool_call|>",),
}
# A release has answered tools for these families whatever their template, so they are never refused.
_ALWAYS_TAKE_TOOLS = (
    "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gemma3", "phi3", "gpt2", "idefics3",
)  # fmt: skip


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str = "<think>"
    closer: str = "</think>"
    always_thinks: bool = False  # the model may leave the opener out
    framing: tuple[str, ...] = ()  # what stands around the answer, and is dropped

    def is_open_after(self, prompt: str) -> bool:
        """Whether the reply to this prompt starts in the middle of reasoning."""
        return prompt.rstrip().endswith(self.opener) or (
            self.always_thinks and not self.is_closed_after(prompt)
        )

    def is_closed_after(self, prompt: str) -> bool:
        """Whether the template has turned reasoning off, by writing its end."""
        return prompt.rstrip().endswith(self.closer)


REASONING_FORMATS = {
    "deepseek-r1": ReasoningFormat(always_thinks=True),
    "deepseek-v3": ReasoningFormat(),
    "glm45": ReasoningFormat(),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "gpt-oss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        framing=("<|start|>assistant", "<|channel|>final<|message|>"),
    ),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "qwen3": ReasoningFormat(),
    "qwen3-thinking": ReasoningFormat(always_thinks=True),
}


def choose_tool_format(name: str | None, template_text: str) -> ToolFormat:
    if name not in (None, "auto"):
        chosen = _named(TOOL_FORMATS, name, "--tool-call-parser")
    elif MISTRAL.opener in template_text:
        chosen = MISTRAL
    elif HERMES.opener not in template_text and "ipython" in template_text:  # Llama's role for results
        chosen = LLAMA3
    else:
        chosen = HERMES
    name_first = chosen is MISTRAL and MISTRAL_NAME_FIRST.arguments_marker in template_text
    return MISTRAL_NAME_FIRST if name_first else chosen


def unread_tool_format(name: str | None, template_text: str, model_type: str) -> str | None:
    """The format that the template asks for, if no parser reads it and the user has named none."""
    formats = _UNREAD_TOOL_FORMATS if name in (None, "auto") and model_type not in _ALWAYS_TAKE_TOOLS else {}
    return next((title for title, signs in formats.items() if all(s in template_text for s in signs)), None)


def choose_reasoning_format(name: str | None, template_text: str) -> ReasoningFormat | None:
    if name not in (None, "auto"):
        return _named(REASONING_FORMATS, name, "--reasoning-parser")
    for known in REASONING_FORMATS.values():
        signs = [known.opener] if known.framing else [known.opener, known.closer]  # <|end|> is common
        if not known.always_thinks and any(sign in template_text for sign in signs):
            return known
    return None


def _named(formats: Mapping[str, _Format], name: str | None, flag: str) -> _Format:
    if name is None or name not in formats:
        raise StartupError(f"{flag} must be one of auto, {', '.join(formats)}, not {name!r}.")
    return formats[name]
