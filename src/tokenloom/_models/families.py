"""The table of decoder families. Only the file of the family in use is imported."""

from importlib import import_module
from typing import Any, NamedTuple

from tokenloom._models.checkpoint import Checkpoint
from tokenloom._models.decoder import Decoder
from tokenloom._protocol.errors import StartupError


class Family(NamedTuple):
    architecture: str  # of the checkpoints that generate
    module: str
    class_name: str


DECODERS = {
    "llama": Family("LlamaForCausalLM", "llama", "Llama"),
}
"""By `model_type`, which a family's embedding and reward models share with it."""


def open_decoder(settings: dict[str, Any], checkpoint: Checkpoint) -> Decoder:
    family = DECODERS.get(str(settings.get("model_type")))
    if family is None:
        raise StartupError(
            f"The model_type {settings.get('model_type')!r} is not supported; "
            f"the decoders that tokenloom runs are {', '.join(DECODERS)}."
        )
    kind: type[Decoder] = getattr(import_module(f"{__package__}.{family.module}"), family.class_name)
    return kind(settings, checkpoint)
