"""Works out from `serve`'s flags which models are named, and which settings are each one's own."""

import argparse
from typing import Any

from tokenloom._cli.engine_flags import engine_settings

# They cannot be meant for several models at once.
_OF_ONE_MODEL = (
    "served_model_name",
    "model_aliases",
    "revision",
    "tokenizer_path",
    "mmproj",
    "lora_paths",
    "speculative_draft_model_path",
)


def settle_models(parser: argparse.ArgumentParser, arguments: argparse.Namespace, further: list[str]) -> None:
    """Sets `named_models` and leaves the shared settings, unless one model is to stay loaded alone."""
    given = vars(arguments)
    names = [given.pop(name) for name in ("model", "model_path") if name in given]
    if len(names) > 1 or (names and "models" in given):
        parser.error("name the models once: as MODEL, with --model-path, or under models in the config file")
    named: list[dict[str, Any]] = given.pop("models", None) or [
        {"model_path": name} for name in names + further
    ]
    if not named and "models_dir" not in given:
        parser.error("name a MODEL, or a folder of them with --models-dir")
    own = {name: value for name, value in engine_settings(arguments).items() if name in _OF_ONE_MODEL}
    if len(named) == 1:
        named = [own | named[0]]
        if not any(name in given for name in ("models_dir", "keep_alive", "max_memory")):
            given |= named[0]
            return
    for name, value in own.items():
        if value == ["*"]:  # every model may answer to any name
            continue
        if len(named) != 1:
            parser.error(
                f"--{name.replace('_', '-')} is for one model: set it under models in a --config file"
            )
        del given[name]
    arguments.named_models = named
