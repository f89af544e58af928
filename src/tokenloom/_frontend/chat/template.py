"""One chat template: renders messages, and finds out by trial which shapes of message it understands."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenloom._protocol.errors import RequestError

if TYPE_CHECKING:
    import jinja2

PlainMessage = dict[str, Any]

_PROBE = "tokenloom0probe"


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._probed: dict[tuple[str, bool], bool] = {}

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from tokenloom._frontend.chat.sandbox import compile_template

        return compile_template(self.source)

    def check(self) -> None:
        """Raises ValueError unless the source parses."""
        _ = self._compiled

    def render(self, messages: list[PlainMessage], variables: Mapping[str, Any]) -> str:
        try:
            try:
                return self._render(messages, variables)
            except Exception:
                if all("content" in message for message in messages):
                    raise
                # Templates older than tool calls join `content` to a string without looking.
                return self._render([{"content": "", **message} for message in messages], variables)
        except Exception as error:  # a template is a program, and can raise anything
            reason = str(error).rstrip(".")
            raise RequestError(f"The chat template failed: {reason}.", param="messages") from None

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
        except Exception:
            return False
        printed_the_list = f"{_PROBE}'}}" in prompt or f'{_PROBE}"}}' in prompt
        return _PROBE in prompt and not (as_parts and printed_the_list)

    def _render(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        return self._compiled.render({**self._special_tokens, **defaults, **variables, "messages": messages})
