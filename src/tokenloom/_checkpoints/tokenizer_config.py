"""What a checkpoint says about its tokenizer outside tokenizer.json. Grammars need it too."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tokenloom._files import read_optional_json
from tokenloom._protocol.errors import StartupError

if TYPE_CHECKING:
    import tokenizers

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_NAMED_TOKENS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class AddedToken(msgspec.Struct, frozen=True):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # None: unless it is special
    special: bool = False


class TokenizerConfig:
    """`values` is tokenizer_config.json, with each special token (`eos_token`, ...) as a plain string."""

    def __init__(self, folder: Path) -> None:
        values = self.values = read_optional_json(folder / "special_tokens_map.json")
        for name, value in read_optional_json(folder / "tokenizer_config.json").items():
            if value is not None or name not in values:
                values[name] = value
        for name, value in values.items():
            if name.endswith("_token") and isinstance(value, dict):
                values[name] = value.get("content")
        self._named = [values.get(name) for name in _NAMED_TOKENS]
        listed = values.get("added_tokens_decoder")
        older = read_optional_json(folder / "added_tokens.json") if listed is None else {}
        try:
            self._listed = msgspec.convert(listed or {}, dict[int, AddedToken], str_keys=True)
            self._older_ids = msgspec.convert(older, dict[str, int])
        except msgspec.ValidationError as error:
            file = "added_tokens.json" if listed is None else "tokenizer_config.json"
            raise StartupError(f"{folder / file} has a bad added token: {error}.") from None

    def tokens_to_add(self, present: Mapping[int, object]) -> list[AddedToken]:
        """The listed tokens that `present`, tokenizer.json's added ones by id, lacks or treats otherwise."""
        known = msgspec.convert(present, dict[int, AddedToken], from_attributes=True)
        extra = self.values.get("additional_special_tokens") or self.values.get("extra_special_tokens") or ()
        older = {
            id: AddedToken(text, special=text in (*self._named, *extra))
            for text, id in self._older_ids.items()
            if id not in known
        }
        unchanged = set(known.values())
        return [
            msgspec.structs.replace(token, special=True) if token.content in self._named else token
            for _, token in sorted((self._listed | older).items())
            if token not in unchanged
        ]


def add_tokens(tokenizer: "tokenizers.Tokenizer", tokens: list[AddedToken]) -> None:
    """As in transformers, a new token gets the next free id, whichever id it is listed under."""
    import tokenizers

    def settings(token: AddedToken) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(token).items() if value is not None}

    if tokens:
        tokenizer.add_tokens([tokenizers.AddedToken(**settings(token)) for token in tokens])
