"""What a checkpoint says about sampling and about where a reply ends."""

import logging
from typing import Any

import msgspec

from tokenloom._checkpoints.folder import model_folder
from tokenloom._files import read_optional_json
from tokenloom._frontend.tokenizer import Tokenizer
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.sampling import CHECKPOINT_OPTIONS, SamplerOptions

_NOT_APPLIED = ("suppress_tokens", "mirostat", "xtc_probability", "repetition_penalty_window")


class Defaults(msgspec.Struct, frozen=True, kw_only=True):
    end_tokens: tuple[int, ...] = ()
    sampling: SamplerOptions = msgspec.field(default_factory=SamplerOptions)


def read_defaults(config: EngineConfig, tokenizer: Tokenizer) -> Defaults:
    folder = model_folder(config.model_path)
    path = folder / "generation_config.json"
    generation = read_optional_json(path)
    fields: dict[str, Any] = {}
    if config.sampling_defaults == "model":
        fields = {
            name: generation[name]
            for name, declared in CHECKPOINT_OPTIONS.items()
            if generation.get(name) not in (None, declared.option.off_in_checkpoint)
        }
        if skipped := [f"{name} {generation[name]}" for name in _NOT_APPLIED if generation.get(name)]:
            logging.getLogger("tokenloom").warning(
                "These sampling defaults of the model are not applied: %.500s.", ", ".join(skipped)
            )
    try:
        sampling = msgspec.convert(fields, SamplerOptions, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a bad sampling default: {error}.") from None

    # Checkpoints disagree with themselves about the end token, so each one they name counts.
    settings = read_optional_json(folder / "config.json")
    named = [generation.get("eos_token_id"), settings.get("eos_token_id")]
    if named == [None, None] and isinstance(text := settings.get("text_config"), dict):
        named.append(text.get("eos_token_id"))
    if isinstance(eos_token := tokenizer.config.get("eos_token"), str):
        named.append(tokenizer.token_id(eos_token))
    ids = [id for entry in named for id in (entry if isinstance(entry, list) else [entry])]
    end_tokens = {id for id in ids if isinstance(id, int) and id >= 0}
    return Defaults(end_tokens=tuple(sorted(end_tokens)), sampling=sampling)
