"""What chat needs to know of a checkpoint's special and added tokens."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokenloom._frontend.tokenizer import Tokenizer


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


def added_tokens(tokenizer: Tokenizer) -> list[AddedToken]:
    return [AddedToken(id, each.content, each.special) for id, each in sorted(tokenizer.added_tokens.items())]


def named_tokens(tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which templates use as variables."""
    extra = tokenizer_config.get("extra_special_tokens")
    entries = {**tokenizer_config, **(extra if isinstance(extra, dict) else {})}
    return {name: text for name, text in entries.items() if name.endswith("_token") and isinstance(text, str)}
