"""What a checkpoint and the operator say about sampling, and about where a reply ends."""

import logging
from typing import Any

import msgspec

from tokenloom._checkpoints.folder import model_folder
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._files import read_optional_json
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams
from tokenloom._protocol.sampling import CHECKPOINT_OPTIONS, OPTIONS, SamplerOptions, checked_options

_NOT_APPLIED = ("suppress_tokens", "mirostat", "xtc_probability", "repetition_penalty_window")
# Those of which a request can be seen to say nothing, and that leave the form of its reply alone.
_PREFERABLE = (
    *CHECKPOINT_OPTIONS,
    *(name for name, declared in OPTIONS.items() if declared.option.from_operator),
    "logit_bias",
    "custom_params",
    "max_new_tokens",
    "sampling_seed",
    "stop",
    "stop_token_ids",
)
_OPENAI_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}


class Defaults(msgspec.Struct, frozen=True, kw_only=True):
    end_tokens: tuple[int, ...] = ()
    sampling: SamplerOptions = msgspec.field(default_factory=SamplerOptions)
    preferred: dict[str, Any] = {}  # the operator's options
    logit_processor: str | None = None  # the operator's too

    def fill(self, request: GenerationRequest) -> GenerationRequest:
        """With the operator's value for each option that is left out."""
        if request.pooling or not (self.preferred or self.logit_processor):
            return request
        params = request.sampling
        missing = {name: value for name, value in self.preferred.items() if getattr(params, name) is None}
        if "max_new_tokens" in missing:
            missing["max_new_tokens"] = max(missing["max_new_tokens"], params.min_new_tokens)
        return msgspec.structs.replace(
            request,
            sampling=msgspec.structs.replace(params, **missing),
            logit_processor=request.logit_processor or self.logit_processor,
        )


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
    given = dict(config.preferred_sampling_params or {})
    processor = given.pop("custom_logit_processor", None)
    if processor not in (None, *(entry.partition("=")[0] for entry in config.logit_processors)):
        raise StartupError(
            f"--preferred-sampling-params names {processor!r}, which --logit-processors lacks."
        )
    preferred = _preferred(given)
    own = {name: value for name, value in preferred.items() if name in CHECKPOINT_OPTIONS}
    sampling = msgspec.structs.replace(sampling, **own)

    # Checkpoints disagree with themselves about the end token, so each one they name counts.
    settings = read_optional_json(folder / "config.json")
    named = [generation.get("eos_token_id"), settings.get("eos_token_id")]
    if named == [None, None] and isinstance(text := settings.get("text_config"), dict):
        named.append(text.get("eos_token_id"))
    if isinstance(eos_token := tokenizer.config.get("eos_token"), str):
        named.append(tokenizer.token_id(eos_token))
    ids = [id for entry in named for id in (entry if isinstance(entry, list) else [entry])]
    end_tokens = {id for id in ids if isinstance(id, int) and id >= 0}
    return Defaults(
        end_tokens=tuple(sorted(end_tokens)),
        sampling=sampling,
        preferred=preferred,
        logit_processor=processor,
    )


def _preferred(given: dict[str, Any]) -> dict[str, Any]:
    fields = {_OPENAI_NAMES.get(name, name): value for name, value in given.items() if value is not None}
    for name in fields:
        if name not in _PREFERABLE:
            raise StartupError(
                f"--preferred-sampling-params cannot set {name!r}; it takes {', '.join(_PREFERABLE)}."
            )
    try:
        params = msgspec.convert(fields, SamplingParams, str_keys=True)
        checked_options(params, SamplerOptions())
        if "max_new_tokens" in fields and fields["max_new_tokens"] < 1:
            raise RequestError("max_new_tokens must be at least 1")
    except (msgspec.ValidationError, RequestError) as error:
        raise StartupError(f"--preferred-sampling-params is not valid: {str(error).rstrip('.')}.") from None
    return {name: getattr(params, name) for name in fields}
