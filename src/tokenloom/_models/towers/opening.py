"""Finds a model's tower and opens it, or tells why the model takes no images."""

import json
from pathlib import Path

import msgspec

from tokenloom._backends.backend import Backend
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.folder import is_gguf, model_folder
from tokenloom._models.model import Model, Settings, TowerSource
from tokenloom._models.towers.tower import Tower
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError, log_warning
from tokenloom._protocol.images import ImageFormat, Scaling

_NO_PROJECTOR = "No mmproj file lies beside its GGUF file; if it has one, name that with --mmproj."


def open_tower(
    config: EngineConfig,
    settings: Settings,
    checkpoint: Checkpoint | None,
    model: Model | None,
    decoder: Backend,
    earlier: ImageFormat | None,
) -> tuple[Tower | None, str]:
    """The tower, or else what to tell a caller who sends an image. `model` is None unless it generates.

    A tower that cannot be served stops the start only if a flag has asked for it. If this model replaces one
    that took images in the `earlier` format, it may lack a tower, but can have none of another format.
    """
    flag = tower_flag(config)
    is_file = is_gguf(config.model_path)
    if config.mmproj and not is_file:
        raise StartupError(f"--mmproj goes with a GGUF file, and {config.model_path} is a folder.")
    tower, reason = None, ""
    if config.image_max_tokens == 0:
        reason = "The server was started with --image-max-tokens 0."
    elif model and model.vision:
        if flag:
            raise StartupError(f"{flag} is not supported for SmolVLM and Idefics3.")
        tower = model.vision(decoder, model_folder(config.model_path))
        if earlier and tower.tiling != earlier:
            message = f"image_tiling is {tower.tiling}, not {earlier}"
            raise StartupError(f"The new weights are of another model: {message}.")
    elif model and model.optional_tower and (is_file or settings.get("vision_config")):
        if config.device == "cuda":
            reason = "Images for this model do not work with --device cuda."
        else:
            checkpoint = checkpoint or Checkpoint(Path(config.model_path))
            try:
                with checkpoint.optional_part():
                    tower = _open_optional(config, settings, checkpoint, model, decoder, earlier)
                reason = "" if tower else _NO_PROJECTOR
            except (StartupError, msgspec.ValidationError) as error:
                reason = f"Its vision tower cannot be served: {str(error).rstrip('.')}."
                if not (flag or earlier):
                    log_no_images(reason)
    if earlier and not tower:
        reason = reason or "Its config.json describes no vision tower."
        log_no_images(reason)
    elif flag and not tower:
        raise StartupError(f"{flag} needs a model that takes images. {reason}".rstrip())
    return tower, reason


def tower_flag(config: EngineConfig) -> str:
    """The flag that asks for a tower, if one does."""
    return "--mmproj" if config.mmproj else "--image-max-tokens" if config.image_max_tokens else ""


def log_no_images(reason: str) -> None:
    log_warning("The model will take no images. %s", reason)


def _open_optional(
    config: EngineConfig,
    settings: Settings,
    checkpoint: Checkpoint,
    model: Model,
    decoder: Backend,
    earlier: ImageFormat | None,
) -> Tower | None:
    """None for a GGUF file that has no projector."""
    assert model.optional_tower is not None
    path = Path(config.model_path)
    if is_gguf(path):
        from tokenloom._checkpoints.gguf.towers import find_tower

        if not (found := find_tower(path, config.mmproj)):
            return None
        settings, processor, tensors = found
        checkpoint.add_tensors(tensors)
    elif isinstance(earlier, Scaling):  # a trainer's checkpoint seldom has a processor
        processor = json.loads(earlier.processor)
    else:
        from tokenloom._models.image_settings import read_processor

        processor = read_processor(path)[1]
    source = TowerSource(settings, processor, checkpoint, model, decoder, config.image_max_tokens)
    tower = model.optional_tower(source)
    tower.tiling = msgspec.structs.replace(tower.tiling, processor=json.dumps(processor, sort_keys=True))
    for token in tower.tiling.token_id, tower.filler_id:
        if not 0 <= token < model.settings["vocab_size"]:
            raise StartupError(f"The token {token}, which stands for images, is outside the vocabulary.")
    if earlier and tower.tiling != earlier:
        raise StartupError("It takes images in another form than the one that the server started with.")
    return tower
