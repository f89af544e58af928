"""Chat templates: where their text is found, how one renders, and which shapes of message it takes."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenloom._files import read_optional_json, read_text
from tokenloom._frontend.chat.render_limits import Runaway, limited
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.images import ImageFormat, Tiling

if TYPE_CHECKING:
    import jinja2

PlainMessage = dict[str, Any]

_PROBE = "tokenloom0probe"


class RunawayTemplate(RequestError):
    """It took too much time or memory, so there is no use in trying it on a variant of the input."""


class CallSpelling(NamedTuple):
    """How a template wants a message with calls, where that is not as in transformers."""

    null_content: bool = False
    text_arguments: bool = False


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self.end_token = special_tokens.get("eos_token")
        self._probed: dict[tuple[str, bool], bool] = {}

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from tokenloom._frontend.chat.sandbox import compile_template

        return compile_template(self.source)

    def check(self) -> None:
        """Raises ValueError unless the source parses."""
        _ = self._compiled

    def render(self, messages: list[PlainMessage], variables: Mapping[str, Any]) -> str:
        attempts = [(messages, variables)]
        if not all("content" in message for message in messages):
            # Templates older than tool calls join `content` to a string without looking.
            attempts.append(([{"content": "", **message} for message in messages], variables))
        if not variables.get("tools"):  # and those that were written for tools loop over them
            attempts.append((attempts[-1][0], {**variables, "tools": []}))
        for attempt in attempts:
            try:
                return self._render(*attempt)
            except RunawayTemplate:
                raise
            except Exception as error:  # a template is a program, and can raise anything
                reason = str(error).rstrip(".")
        raise RequestError(f"The chat template failed: {reason}.", param="messages")

    def prints(self, role: str, *, as_parts: bool) -> bool:
        """Whether this role's text reaches the prompt when given as a list of parts, or as a string."""
        if (role, as_parts) not in self._probed:
            self._probed[role, as_parts] = self._probe(role, as_parts)
        return self._probed[role, as_parts]

    def _probe(self, role: str, as_parts: bool) -> bool:
        probe: PlainMessage = {
            "role": role,
            "content": [{"type": "text", "text": _PROBE}] if as_parts else _PROBE,
        }
        user: PlainMessage = {"role": "user", "content": "Hi"}
        messages = {"user": [probe], "system": [probe, user]}.get(role, [user, probe])
        try:
            prompt = self._render(messages, {})
        except RunawayTemplate:
            raise
        except Exception:
            return False
        printed_the_list = f"{_PROBE}'}}" in prompt or f'{_PROBE}"}}' in prompt
        return _PROBE in prompt and not (as_parts and printed_the_list)

    def _render(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        given, compiled = (
            {**self._special_tokens, **defaults, **variables, "messages": messages},
            self._compiled,
        )
        try:
            with limited(given):
                return compiled.render(given)
        except Runaway as error:
            raise RunawayTemplate(f"The chat template {error}.", error.status, "messages") from None


def checkpoint_templates(
    folder: Path, tokenizer_config: Mapping[str, Any], tiling: ImageFormat | None = None
) -> dict[str, str]:
    """Templates by name. As in transformers, files win over `tokenizer_config.json`."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path, "chat template") for name, path in files.items()}
    own = tokenizer_config.get("chat_template")
    # A model with a `Scaling` is also served without its tower, which must not change a prompt of text.
    if isinstance(tiling, Tiling) or (tiling and not own):
        return _by_name(read_optional_json(folder / "chat_template.json").get("chat_template") or own)
    return _by_name(own)


def override_templates(choice: str, checkpoint: Mapping[str, str]) -> dict[str, str]:
    """What `--chat-template` means: a Jinja file, a JSON file, or one of the checkpoint's names."""
    if choice in checkpoint:
        return {"default": checkpoint[choice]}
    path = Path(choice)
    text = read_text(path, "chat template")
    if path.suffix != ".json":
        templates = _by_name(text)
    else:
        try:
            templates = _by_name(json.loads(text)["chat_template"])
        except (ValueError, KeyError, TypeError):
            raise StartupError(f"{path} is not a JSON object with a 'chat_template' key.") from None
    if not templates:
        raise StartupError(f"The chat template {path} is empty.")
    return templates


def _by_name(entry: object) -> dict[str, str]:
    if not entry:
        return {}
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {item.get("name"): item.get("template") for item in entry}
    if isinstance(entry, dict) and all(isinstance(text, str) for text in (*entry, *entry.values())):
        return entry
    raise StartupError("'chat_template' must be a string or a list of objects with a name and a template.")
