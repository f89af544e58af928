"""What chat needs to know of a checkpoint's special and added tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[AddedToken] = []


def added_tokens(folder: Path) -> list[AddedToken]:
    return msgspec.json.decode((folder / "tokenizer.json").read_bytes(), type=_TokenizerFile).added_tokens


def named_tokens(tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which templates use as variables."""
    extra = tokenizer_config.get("extra_special_tokens")
    entries = {**tokenizer_config, **(extra if isinstance(extra, dict) else {})}
    return {name: text for name, text in entries.items() if name.endswith("_token") and isinstance(text, str)}
