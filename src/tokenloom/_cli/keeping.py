"""`tokenloom pull`, `list` and `remove`: the models on this machine's disk, and their converted weights."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tokenloom._backends.cpu.weight_cache import WeightCache
from tokenloom._cli.engine_flags import add_settings, engine_settings
from tokenloom._cli.terminal import LoadProgress, ProgressBar, as_table, printable, size_text
from tokenloom._hub import resolve_model, store
from tokenloom._hub.repository import PARTIAL, Repository, cache_root
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import check_servable
from tokenloom._serving.launch import checked_config


def add_pull(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_pull)
    parser.add_argument(
        "names", nargs="+", metavar="MODEL", help="a hub id, or OWNER/NAME:Q4_K_M for a GGUF file"
    )
    add_settings(parser, ["revision", "quantization", "is_embedding"])


def add_list(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_list)
    parser.add_argument(
        "--models-dir", default=None, metavar="FOLDER", help="list this folder's models instead"
    )
    parser.add_argument("--json", action="store_true", default=False, help="print JSON, with sizes in bytes")


def add_remove(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_remove)
    parser.add_argument("names", nargs="*", default=[], metavar="MODEL", help="a name that list shows")
    parser.add_argument(
        "--converted",
        action="store_true",
        default=False,
        help="remove only converted weights; without a MODEL, all of them",
    )


def _pull(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # the files that take long have ours
    for name in arguments.names:
        config = checked_config(engine_settings(arguments) | {"model_path": name})
        with closing(ProgressBar(sys.stderr, "Downloaded")) as bar:

            def show(done: int, total: int, bar: ProgressBar = bar) -> None:
                bar.draw(done / max(total, 1), f"{size_text(done)} of {size_text(total)}")
                if done == total:
                    bar.close()

            pulling = partial(_Pulling, on_progress=show)
            path = resolve_model(name, config.revision, config.is_embedding, check_servable, True, pulling)
        if config.quantization:
            _convert(replace(config, model_path=str(path), max_total_tokens=PAGE_TOKENS))
        converted = _size_of(_converted(WeightCache.from_environment().owners(), path))
        extra = f", and {size_text(converted)} converted" if converted else ""
        print(printable(f"{name} is here: {size_text(store.size_on_disk(path))}{extra}."))
    return 0


class _Pulling(Repository):
    def cached_folder(self, label: str | None = None) -> Path | None:
        """So that the hub is asked for its latest commit. No file that is here is downloaded again."""
        return None


def _convert(config: EngineConfig) -> None:
    from tokenloom._models.loader import load_model
    from tokenloom._protocol.worker import Loading

    with closing(LoadProgress(sys.stderr)) as progress:
        load_model(config, lambda done, total: progress.show(Loading(done, total)))
    if not _converted(WeightCache.from_environment().owners(), Path(config.model_path)):
        print(
            "Nothing was converted: the model is quantized already, or the cache is off or its disk is full.",
            file=sys.stderr,
        )


def _list(arguments: argparse.Namespace) -> int:
    owners, folder = WeightCache.from_environment().owners(), arguments.models_dir
    if folder is not None and not os.path.isdir(folder := os.path.expanduser(folder)):
        raise StartupError(f"--models-dir names {folder!r}, which is not a folder.")
    rows = []
    for name, path in store.models_in(Path(folder).absolute() if folder else cache_root()):
        entries = _converted(owners, path)
        owners = {owner: each for owner, each in owners.items() if not _is_same(owner, path)}
        rows.append((name, str(path), store.size_on_disk(path), _size_of(entries), ""))
    if folder is None:
        for repository in store.repositories_in(cache_root()):
            if unfinished := list(repository.glob(f"blobs/*{PARTIAL}")):
                rows.append(
                    (store.hub_id_of(repository), str(repository), _size_of(unfinished), 0, "unfinished")
                )
        for owner, files in owners.items():
            is_here = os.path.exists(owner)
            size, note = store.size_on_disk(Path(owner)) if is_here else 0, "" if is_here else "no source"
            rows.append((owner or "(unknown)", owner, size, _size_of(files), note))
    if arguments.json:
        keys = ("name", "path", "bytes", "converted_bytes", "note")
        models = [dict(zip(keys, row, strict=True)) for row in rows]
        print(json.dumps({"format": "tokenloom-list", "version": 1, "models": models}, indent=2))
    elif rows:
        rows.append(("in all", "", sum(row[2] for row in rows), sum(row[3] for row in rows), ""))
        cells = [
            [name, size_text(size), size_text(converted), note] for name, _, size, converted, note in rows
        ]
        print(as_table([["model", "size", "converted", ""], *cells]))
    else:
        print("There is no model here: tokenloom pull MODEL gets one.")
    return 0


def _remove(arguments: argparse.Namespace) -> int:
    cache = WeightCache.from_environment()
    if not (arguments.names or arguments.converted):
        raise StartupError("Name the models to remove, or give --converted.")
    try:
        if not arguments.names:
            print(f"Removed {size_text(_remove_converted(cache, cache.owners()))} of converted weights.")
        for name in arguments.names:
            print(printable(_remove_one(cache, name, arguments.converted)))
    except OSError as error:
        raise StartupError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    return 0


def _remove_one(cache: WeightCache, name: str, only_converted: bool) -> str:
    """Only the hub's cache loses files. A model that lies anywhere else loses its converted weights alone."""
    hub_id, has_label, _ = name.partition(":")
    repository = next(
        (one for one in store.repositories_in(cache_root()) if store.hub_id_of(one) == hub_id), None
    )
    if repository is None or os.path.exists(name):
        path = Path(name).expanduser().absolute()
        if not (owners := [owner for owner in cache.owners() if _is_same(owner, path)]):
            where = "is your own file, and has no converted weights" if path.exists() else "is not here"
            raise StartupError(f"{name!r} {where}; see tokenloom list.")
        converted = size_text(_remove_converted(cache, owners))
        return f"Removed {converted} converted from {name}. Its own files stay."
    file = next((path for own, path in store.cached_models(repository) if own.lower() == name.lower()), None)
    if has_label and file is None:
        raise StartupError(f"{name!r} is not here; see tokenloom list.")
    part = file if file and has_label else None
    owners = [
        owner
        for owner in cache.owners()
        if (_is_same(owner, part) if part else Path(owner).is_relative_to(repository))
    ]
    converted = size_text(_remove_converted(cache, owners))
    if only_converted:
        return f"Removed {converted} converted from {name}."
    return f"Removed {name}: {size_text(store.remove(repository, part))}, and {converted} converted."


def _remove_converted(cache: WeightCache, owners: Iterable[str]) -> int:
    size = 0
    for owner in owners:
        size += _size_of(cache.owners().get(owner, ()))
        cache.remove(owner)
    return size


def _converted(owners: dict[str, list[Path]], model: Path) -> set[Path]:
    return {entry for owner, entries in owners.items() if _is_same(owner, model) for entry in entries}


def _is_same(owner: str, model: Path) -> bool:
    """A hub's model is the same at every commit."""

    def place(path: Path) -> str:
        real = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        return re.sub(r"(/models--[^/]+)/snapshots/[^/]+", r"\1", str(real))

    return bool(owner) and place(Path(owner)) == place(model)


def _size_of(files: Iterable[Path]) -> int:
    return sum(map(store.size_on_disk, files))
