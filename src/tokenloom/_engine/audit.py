"""`Engine.audit`."""

import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import msgspec

from tokenloom._engine.arguments import naming
from tokenloom._engine.runtime import Runtime
from tokenloom._frontend.receipts.auditing import Auditor, Verdict
from tokenloom._frontend.receipts.saved_replies import replies_in
from tokenloom._protocol.errors import RequestError


def audit(runtime: Runtime, replies: Any, images: Iterable[Any]) -> Callable[[], Awaitable[list[Verdict]]]:
    try:
        saved = replies_in(msgspec.to_builtins(replies, enc_hook=_as_json))
    except (TypeError, RecursionError) as error:
        raise RequestError(f"replies must be Completions or JSON: {error}.", param="replies") from None
    if not saved:
        raise RequestError("There is no reply to audit.", param="replies")
    is_single = isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable)

    async def check() -> list[Verdict]:
        auditor, verdicts = Auditor(runtime.frontend, runtime.chat), []
        for index, outcome in enumerate(await auditor.check(saved, [images] if is_single else images)):
            if isinstance(outcome, RequestError):
                with naming("Reply", index, len(saved)):
                    raise outcome
            verdicts.append(outcome)
        return verdicts

    return check


def _as_json(value: Any) -> Any:
    if isinstance(value, Iterator):
        return list(value)
    if hasattr(value, "model_dump"):  # a reply of the openai, anthropic or ollama package
        return value.model_dump()
    raise TypeError(f"{type(value).__name__} is neither")
