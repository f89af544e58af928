"""What a checkpoint that has passed `check_servable` is served as. Only its own family's file is imported."""

from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.folder import model_folder
from tokenloom._files import read_text
from tokenloom._models.decoder import Decoder
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import DECODERS, ENCODERS

CLASSIFIER = "ForSequenceClassification"


def gives_vectors(config: EngineConfig, settings: dict[str, Any]) -> bool:
    """Whether the checkpoint is served by a `PooledModel`, instead of generating."""
    name = next(iter(msgspec.convert(settings.get("architectures") or [], list[str])), "")
    return (
        config.is_embedding
        or settings["model_type"] in ENCODERS
        or name.endswith(CLASSIFIER)
        or (name.endswith("Model") and "Head" not in name)
        or _has_pooling_modules(model_folder(config.model_path))
    )


def _has_pooling_modules(folder: Path) -> bool:
    """A reranker that ends in LogitScore reads the next token's logits, so it is a model that generates."""
    listing = folder / "modules.json"
    return listing.exists() and '.LogitScore"' not in read_text(listing)


def generating_architecture(settings: dict[str, Any]) -> str:
    """The checkpoint's architecture, which must be one that generates."""
    kind = settings["model_type"]
    expected = DECODERS[kind].architecture
    names = msgspec.convert(settings.get("architectures") or [expected], list[str])
    if names[0] != expected:
        known = ", ".join(family.architecture for family in DECODERS.values())
        raise StartupError(
            f"The architecture {names[0]!r} of model_type {kind!r} is not supported; tokenloom generates "
            f"with {known}."
        )
    return names[0]


def open_decoder(settings: dict[str, Any], checkpoint: Checkpoint) -> Decoder:
    family = DECODERS[settings["model_type"]]
    kind: type[Decoder] = getattr(import_module(f"{__package__}.families.{family.module}"), family.class_name)
    return kind(settings, checkpoint)
