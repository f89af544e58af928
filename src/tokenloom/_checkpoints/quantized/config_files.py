"""Finds a folder's quantization_config, in config.json or where the first tools kept it."""

import re
from pathlib import Path

from tokenloom._files import read_optional_json
from tokenloom._protocol.quantization_config import Scheme, quantization_config, read_scheme

OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # each with the method it implies


def scheme_in(folder: Path) -> Scheme | None:
    """None for a checkpoint of floats."""
    if config := quantization_config(read_optional_json(folder / "config.json")):
        return read_scheme(config)
    for name, method in OLDER_FILES.items():
        if (config := read_optional_json(folder / name)).keys() & {
            "bits",
            "w_bit",
        }:  # others use the names too
            return read_scheme(config, method)
    return None


def older_weights_name(folder: Path) -> str | None:
    """What AutoGPTQ called the file that is now model.safetensors."""
    config = read_optional_json(folder / "quantize_config.json")
    stem = (
        config.get("model_file_base_name")
        or f"gptq_model-{config.get('bits')}bit-{config.get('group_size')}g"
    )
    return f"{stem}.safetensors" if config and re.fullmatch(r"\w[\w.-]*", str(stem)) else None
