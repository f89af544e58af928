"""The tokenizer's files as a flat ZIP, for a router that cannot reach the checkpoint."""

import io
import zipfile
from pathlib import Path

_FILES = (
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def read_files(*folders: Path) -> dict[str, bytes]:
    """Takes each file from the first folder that has it."""
    paths = {name: folder / name for name in _FILES for folder in folders[::-1] if (folder / name).is_file()}
    return {name: path.read_bytes() for name, path in paths.items()}


def bundle(files: dict[str, bytes]) -> bytes:
    """The same files always give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()
