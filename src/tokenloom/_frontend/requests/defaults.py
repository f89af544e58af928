"""What a checkpoint says about sampling and about where a reply ends."""

from pathlib import Path
from typing import Any

import msgspec

from tokenloom._files import read_optional_json
from tokenloom._frontend.tokenizer import Tokenizer
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Defaults(msgspec.Struct, frozen=True, kw_only=True):
    end_tokens: tuple[int, ...] = ()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def read_defaults(config: EngineConfig, tokenizer: Tokenizer) -> Defaults:
    folder = Path(config.model_path)
    path = folder / "generation_config.json"
    generation = read_optional_json(path)
    fields: dict[str, Any] = {}
    if config.sampling_defaults == "model":
        fields = {name: generation[name] for name in _SAMPLING_FIELDS if generation.get(name) is not None}
        if fields.get("top_k") == 0:  # how transformers turns it off
            del fields["top_k"]
    try:
        defaults = msgspec.convert(fields, Defaults, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a bad sampling default: {error}.") from None

    # Checkpoints disagree with themselves about the end token, so each one they name counts.
    named = [generation.get("eos_token_id"), read_optional_json(folder / "config.json").get("eos_token_id")]
    if isinstance(eos_token := tokenizer.config.get("eos_token"), str):
        named.append(tokenizer.token_id(eos_token))
    ids = [id for entry in named for id in (entry if isinstance(entry, list) else [entry])]
    end_tokens = {id for id in ids if isinstance(id, int) and id >= 0}
    return msgspec.structs.replace(defaults, end_tokens=tuple(sorted(end_tokens)))
