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


def named_tokens(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which templates use as variables."""
    entries = dict(tokenizer_config)
    older_file = folder / "special_tokens_map.json"
    if "added_tokens_decoder" not in entries and older_file.is_file():
        entries |= msgspec.json.decode(older_file.read_bytes())
    if isinstance(extra := entries.get("extra_special_tokens"), dict):
        entries |= extra
    texts = {
        name: token.get("content") if isinstance(token, dict) else token for name, token in entries.items()
    }
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}
