"""The families, and which a checkpoint is served as. Only the file of the one in use is imported."""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokenloom._files import read_text
from tokenloom._models.checkpoint import Checkpoint
from tokenloom._models.decoder import Decoder
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError


class Family(NamedTuple):
    architecture: str  # of the checkpoints that generate
    module: str
    class_name: str


DECODERS = {
    "llama": Family("LlamaForCausalLM", "llama", "Llama"),
    "mistral": Family("MistralForCausalLM", "mistral", "Mistral"),
    "qwen2": Family("Qwen2ForCausalLM", "qwen2", "Qwen2"),
    "qwen3": Family("Qwen3ForCausalLM", "qwen3", "Qwen3"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", "qwen3_moe", "Qwen3Moe"),
    "gemma3_text": Family("Gemma3ForCausalLM", "gemma3", "Gemma3"),
    "gemma3": Family("Gemma3ForConditionalGeneration", "gemma3", "Gemma3WithoutVision"),
    "phi3": Family("Phi3ForCausalLM", "phi3", "Phi3"),
    "gpt2": Family("GPT2LMHeadModel", "gpt2", "Gpt2"),
    "idefics3": Family("Idefics3ForConditionalGeneration", "idefics3", "Idefics3"),
}
"""By `model_type`, which a family's embedding and reward models share with it."""

ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert")
CLASSIFIER = "ForSequenceClassification"


def gives_vectors(config: EngineConfig, settings: dict[str, Any]) -> bool:
    """Whether the checkpoint is served by a `PooledModel`, instead of generating."""
    name = next(iter(msgspec.convert(settings.get("architectures") or [], list[str])), "")
    return (
        config.is_embedding
        or str(settings.get("model_type")) in ENCODERS
        or name.endswith(CLASSIFIER)
        or (name.endswith("Model") and "Head" not in name)
        or _has_pooling_modules(Path(config.model_path))
    )


def _has_pooling_modules(folder: Path) -> bool:
    """A reranker that ends in LogitScore reads the next token's logits, so it is a model that generates."""
    listing = folder / "modules.json"
    return listing.exists() and '.LogitScore"' not in read_text(listing)


def generating_architecture(settings: dict[str, Any]) -> str:
    """The checkpoint's architecture, which must be one that generates."""
    kind = str(settings.get("model_type"))
    expected = DECODERS[kind].architecture if kind in DECODERS else None
    names = msgspec.convert(settings.get("architectures") or [expected or kind], list[str])
    if names[0] != expected:
        known = ", ".join(family.architecture for family in DECODERS.values())
        raise StartupError(
            f"The architecture {names[0]!r} of model_type {kind!r} is not supported; tokenloom generates "
            f"with {known}."
        )
    return names[0]


def open_decoder(settings: dict[str, Any], checkpoint: Checkpoint) -> Decoder:
    family = DECODERS.get(str(settings.get("model_type")))
    if family is None:
        raise StartupError(
            f"The model_type {settings.get('model_type')!r} is not supported; "
            f"the decoders that tokenloom runs are {', '.join(DECODERS)}."
        )
    kind: type[Decoder] = getattr(import_module(f"{__package__}.{family.module}"), family.class_name)
    return kind(settings, checkpoint)
