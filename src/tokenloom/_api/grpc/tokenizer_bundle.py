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


def bundle(*folders: Path) -> bytes:
    """Takes each file from the first folder that has it. The same files always give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in _FILES:
            if path := next((folder / name for folder in folders if (folder / name).is_file()), None):
                archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()
