"""The models that lie on this machine: in the hub's cache, or in a folder."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tokenloom._checkpoints.gguf.model import SPLIT_ENDING, part_names
from tokenloom._hub import has_weights
from tokenloom._hub.repository import PARTIAL
from tokenloom._protocol.errors import StartupError

_DEEPEST = 4  # as in PUBLISHER/REPOSITORY/PRECISION/FILE.gguf
_LABEL = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q|B?F|MXFP|NVFP)\d\w*)$", re.IGNORECASE)
_NO_MODEL = re.compile(r"(?i:mmproj)|imatrix|(?i:^(mtp|eagle3|dflash|dspark)-)")
_CACHED = "models--"


class Stored(NamedTuple):
    name: str
    path: Path  # a checkpoint's folder, or the first file of a GGUF model


def models_in(folder: Path, prefix: str = "", depth: int = _DEEPEST) -> Iterator[Stored]:
    """In the order of their names, which are their paths below the folder, or hub ids in a hub's cache."""
    try:
        names = sorted(name for name in os.listdir(folder) if name.isprintable() and not name.startswith("."))
    except OSError:
        return
    for name in names:
        path = folder / name
        if not os.path.isdir(path):
            if _starts_gguf(name) and os.path.isfile(path):
                is_taken = _is_checkpoint(folder / file_stem(name))  # as when it was converted from that
                yield Stored(prefix + (name if is_taken else file_stem(name)), path)
        elif name.startswith(_CACHED):
            yield from cached_models(path)
        elif _is_checkpoint(path):
            yield Stored(prefix + name, path)
        elif depth > 1:
            yield from models_in(path, f"{prefix}{name}/", depth - 1)


def cached_models(repository: Path) -> list[Stored]:
    """Those of one repository in a hub's cache, each from the main branch or else its newest commit."""
    hub_id, found = hub_id_of(repository), dict[str, Path]()
    with contextlib.suppress(OSError):
        branch = repository / "refs/main"
        main = branch.read_text(errors="replace").strip() if branch.exists() else ""
        snapshots = sorted(repository.glob("snapshots/*"), key=lambda one: (one.name == main, _modified(one)))
        for snapshot in snapshots:
            if _is_whole(snapshot):
                found[hub_id] = snapshot
            files = [str(path.relative_to(snapshot)) for path in sorted(snapshot.rglob("*.gguf"))]
            found |= {f"{hub_id}:{label}": snapshot / name for label, name in gguf_labels(files).items()}
    return [Stored(name, path) for name, path in sorted(found.items())]


def gguf_labels(files: Iterable[str]) -> dict[str, str]:
    """The models among a repository's files, each under what follows the colon in its name."""
    labels: dict[str, str] = {}
    for name in sorted(filter(_starts_gguf, files), key=lambda name: len(file_stem(name))):
        short = _LABEL.search(file_stem(name))
        labels[short[1] if short and short[1] not in labels else name] = name
    return labels


def is_model_file(name: str) -> bool:
    return name.endswith(".gguf") and not _NO_MODEL.search(file_stem(name))


def file_stem(name: str) -> str:
    return PurePosixPath(SPLIT_ENDING.sub("", name)).stem


def hub_id_of(repository: Path) -> str:
    return repository.name.removeprefix(_CACHED).replace("--", "/")


def repositories_in(cache: Path) -> list[Path]:
    return sorted(cache.glob(f"{_CACHED}*"))


def files_of(model: Path) -> list[Path]:
    if not model.is_dir():
        return list(map(Path, part_names(str(model))))
    return sorted(Path(folder, name) for folder, _, names in os.walk(model) for name in names)


def size_on_disk(model: Path) -> int:
    """A file that several links lead to counts once."""
    return sum({(status.st_dev, status.st_ino): status.st_size for status in _statuses(model)}.values())


def stamp_of(model: Path) -> list[tuple[int, int]]:
    """It changes when the model's files do."""
    return [(status.st_size, status.st_mtime_ns) for status in _statuses(model)]


def remove(repository: Path, gguf: Path | None = None) -> int:
    """Removes one GGUF model at every commit, or else the whole repository. Returns the bytes that go."""
    before, blobs = size_on_disk(repository), {file.resolve() for file in files_of(repository / "blobs")}
    if gguf is not None:
        inside = gguf.relative_to(repository).parts[2:]
        links = [file for one in repository.glob("snapshots/*") for file in files_of(one.joinpath(*inside))]
        targets = {link.resolve() for link in links}
        for link in links:
            link.unlink(missing_ok=True)
        targets -= {file.resolve() for file in files_of(repository / "snapshots")}
        for blob in files_of(repository / "blobs"):
            if blob.resolve() in targets:
                blob.unlink()
    if gguf is None or not (cached_models(repository) or any(repository.glob(f"blobs/*{PARTIAL}"))):
        shutil.rmtree(repository)
    # The library may keep a blob in a store that all repositories share.
    cache = repository.parent.resolve()
    for blob in blobs - {file.resolve() for file in cache.glob("*--*/blobs/*")}:
        if blob.is_relative_to(cache / "blobs"):
            blob.unlink(missing_ok=True)
    return before - size_on_disk(repository)


def _statuses(model: Path) -> Iterator[os.stat_result]:
    for file in files_of(model):
        with contextlib.suppress(OSError):
            yield file.stat()


def _modified(snapshot: Path) -> float:
    return snapshot.stat().st_mtime


def _starts_gguf(name: str) -> bool:
    return is_model_file(name) and part_names(name)[0] == name


def _is_checkpoint(folder: Path) -> bool:
    return os.path.exists(folder / "config.json") and any(folder.glob("*.safetensors"))


def _is_whole(snapshot: Path) -> bool:
    try:
        return has_weights(snapshot)
    except StartupError:
        return False
