"""Finds the text of chat templates: in the checkpoint, or in the operator's file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenloom._files import read_optional_json, read_text
from tokenloom._protocol.errors import StartupError


def checkpoint_templates(
    folder: Path, tokenizer_config: Mapping[str, Any], takes_images: bool
) -> dict[str, str]:
    """Templates by name. As in transformers, files win over `tokenizer_config.json`."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path, "chat template") for name, path in files.items()}
    processor = read_optional_json(folder / "chat_template.json") if takes_images else {}
    return _by_name(processor.get("chat_template") or tokenizer_config.get("chat_template"))


def override_templates(choice: str, checkpoint: Mapping[str, str]) -> dict[str, str]:
    """What `--chat-template` means: a Jinja file, a JSON file, or one of the checkpoint's names."""
    if choice in checkpoint:
        return {"default": checkpoint[choice]}
    path = Path(choice)
    text = read_text(path, "chat template")
    if path.suffix != ".json":
        templates = _by_name(text)
    else:
        try:
            templates = _by_name(json.loads(text)["chat_template"])
        except (ValueError, KeyError, TypeError):
            raise StartupError(f"{path} is not a JSON object with a 'chat_template' key.") from None
    if not templates:
        raise StartupError(f"The chat template {path} is empty.")
    return templates


def _by_name(entry: object) -> dict[str, str]:
    if not entry:
        return {}
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {item.get("name"): item.get("template") for item in entry}
    if isinstance(entry, dict) and all(isinstance(text, str) for text in (*entry, *entry.values())):
        return entry
    raise StartupError("'chat_template' must be a string or a list of objects with a name and a template.")
