"""Where a model's small files are, whether it is a folder or a GGUF file."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path


def is_gguf(path: str | Path) -> bool:
    """By its first bytes too, since Ollama keeps its files under their digests."""
    if not os.path.isfile(path):
        return False
    if str(path).lower().endswith(".gguf"):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def file_stamp(path: Path) -> str:
    """Differs whenever the file's bytes may."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def model_folder(path: str | Path) -> Path:
    """The path under which config.json, tokenizer.json and the like are read."""
    if not is_gguf(path):
        return Path(path)
    from tokenloom._checkpoints.gguf.folder import GgufPath

    return GgufPath(path)


def keep_file(folder: str | Path, name: str) -> Callable[[], bytes]:
    """Gives the file as it is now, or no bytes, whatever becomes of the folder. Work is left for the call."""
    if is_gguf(folder):
        from tokenloom._checkpoints.gguf.folder import GgufPath

        return GgufPath(folder, name).reader() or bytes
    path = Path(folder, name)
    content = path.read_bytes() if path.is_file() else b""
    return lambda: content


class KeptFiles:
    def __init__(self, folder: str | Path, names: Iterable[str]) -> None:
        self._readers = {name: keep_file(folder, name) for name in names}

    def contents(self) -> dict[str, bytes]:
        """Of those that were there."""
        return {name: content for name, read in self._readers.items() if (content := read())}
