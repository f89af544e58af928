"""Turns a hub id or a path into a local folder or GGUF file, and knows which files a model needs."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenloom._checkpoints.folder import is_gguf
from tokenloom._checkpoints.quantized.config_files import OLDER_FILES, older_weights_name, scheme_in
from tokenloom._files import read_json, read_text
from tokenloom._hub.repository import OpenRepository, Repository, is_settled
from tokenloom._protocol.errors import StartupError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_GGUF_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w.+-]*(?:/\w[\w.+-]*)*)", re.ASCII)
_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_MODULES = "modules.json"
_TOKENIZER = "tokenizer.json"
_WORD_LIST = "vocab.txt"  # all the tokenizer that an old BERT has
_TOKENIZER_EXTRAS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_NAMED_TEMPLATES = "additional_chat_templates"
_TOOL_TEMPLATE = f"{_NAMED_TEMPLATES}/tool_use.jinja"  # asked for by name, since tools choose it unasked


def resolve_model(
    name: str,
    revision: str | None = None,
    is_embedding: bool = False,
    check: Callable[[dict[str, Any]], None] | None = None,
    needs_tokenizer: bool = False,
    open_repository: OpenRepository = Repository,
) -> Path:
    """The GGUF file, or the folder with the model's configuration, weights and, if it has one, tokenizer.

    `check` sees a folder's configuration before any weights are downloaded. A GGUF file is always checked,
    and with `needs_tokenizer` so is its tokenizer.
    """
    if file := _resolve_gguf(name, revision, needs_tokenizer, open_repository):
        return file
    if folder := _local_folder(name, revision, "model"):
        if not (folder / "config.json").exists():
            files = sorted(folder.glob("*.gguf"))
            hint = f" To serve a GGUF file, name it: {files[0]}." if files else ""
            raise StartupError(f"The folder {name!r} is not a checkpoint: it has no config.json.{hint}")
        return folder
    repository = open_repository(name, revision, "model")
    cached = repository.cached_folder()
    if cached is None or not has_weights(cached):
        return _download_model(repository, check)
    # Another program may have filled the cache with only the files that it needs.
    wanted = _side_files(cached, is_embedding or not _generates(cached))
    if not (_has_whole_tokenizer(cached) and all(is_settled(cached, filename) for filename in wanted)):
        repository.pin(cached)
        try:
            return _download_model(repository)
        except StartupError:  # without the hub, what is here may still do
            if _MODULES in wanted and not is_settled(cached, _MODULES):
                print(f"Cannot ask the hub for {_MODULES}, so pooling takes its defaults.", file=sys.stderr)
    return cached


def is_hub_id(name: str) -> bool:
    """Whether it names a whole repository."""
    return bool(_HUB_ID.fullmatch(name)) and not name.endswith(".gguf") and not os.path.exists(name)


def resolve_copy(folder: str, is_embedding: bool = False, tokenizer_only: bool = False) -> Path:
    """This machine's copy of another's model: the same path, or else the same commit from the hub."""
    if os.path.isdir(folder) or is_gguf(folder):
        return Path(folder)
    if not (cached := re.search(r"/models--([^/]+)/snapshots/(\w+)(?:/(.+\.gguf))?$", folder)):
        kind = "file" if folder.endswith(".gguf") else "folder"
        raise StartupError(f"The {kind} {folder!r} does not exist on the worker's machine.")
    hub_id, commit = cached[1].replace("--", "/") + (f":{cached[3]}" if cached[3] else ""), cached[2]
    if tokenizer_only:
        return resolve_tokenizer(hub_id, commit)
    return resolve_model(hub_id, commit, is_embedding)


def resolve_adapter(name: str) -> Path:
    """The folder of a PEFT adapter."""
    if folder := _local_folder(name, None, "adapter"):
        return folder
    repository = Repository(name, None, "adapter")
    folder = repository.cached_folder()
    if folder and all((folder / filename).exists() for filename in _ADAPTER):
        return folder
    return [repository.fetch_required(filename) for filename in _ADAPTER][-1].parent


def resolve_tokenizer(name: str, revision: str | None = None) -> Path:
    if folder := _resolve_gguf(name, revision, needs_tokenizer=True) or _local_folder(
        name, None, "tokenizer"
    ):
        return folder
    repository = Repository(name, revision, "tokenizer")
    if (folder := repository.cached_folder()) and _has_tokenizer(folder):
        repository.pin(folder)
        with contextlib.suppress(StartupError):  # without the hub, what is here may still do
            _download_tokenizer(repository, folder)
        return folder
    found = repository.fetch(_TOKENIZER) or repository.fetch(_WORD_LIST)
    folder = (found or repository.fetch_required(_TOKENIZER)).parent
    _download_tokenizer(repository, folder)
    return folder


def _resolve_gguf(
    name: str, revision: str | None, needs_tokenizer: bool, open_repository: OpenRepository = Repository
) -> Path | None:
    """None if the name is not that of a GGUF file."""
    path = os.path.expanduser(name)
    on_hub = None if os.path.exists(path) else _GGUF_ID.fullmatch(name)
    if not (on_hub or is_gguf(path) or (path.endswith(".gguf") and not os.path.isdir(path))):
        return None
    from tokenloom._hub import gguf

    if on_hub:
        file = gguf.download_gguf(
            open_repository(on_hub[1], revision, "model"), on_hub[1], on_hub[2], needs_tokenizer
        )
    elif revision is not None:
        raise StartupError(f"--revision applies to a hub id, but {name!r} is a file.")
    else:
        file = gguf.check_gguf(Path(path).absolute(), needs_tokenizer)
    gguf.report_widening(file)
    return file


def _download_model(repository: Repository, check: Callable[[dict[str, Any]], None] | None = None) -> Path:
    # The weights come last, so a folder that has them has everything.
    hint = " If it has GGUF files, name one of them, as in OWNER/NAME:Q4_K_M."
    folder = repository.fetch_required("config.json", hint).parent
    if check:
        check(read_json(folder / "config.json"))
    repository.settle(folder, OLDER_FILES)
    if check:
        scheme_in(folder)  # which refuses what they may hold
    _download_tokenizer(repository, folder)
    repository.settle(folder, [_MODULES])  # which names further files
    repository.settle(folder, _side_files(folder, may_pool=True))
    index = repository.fetch(_WEIGHT_INDEX)
    names = _shard_names(index) if index else [_WEIGHTS]
    if not index and (older := older_weights_name(folder)) and not repository.fetch(_WEIGHTS):
        names = [older]
    for number, name in enumerate(names, 1):
        if not (folder / name).exists():
            repository.announce(name, number, len(names))
            repository.fetch_required(name, hint)  # a repository of GGUF files may have a config too
    return folder


def _download_tokenizer(repository: Repository, folder: Path) -> None:
    repository.settle(folder, [_TOKENIZER, *_TOKENIZER_EXTRAS])
    if not (folder / _TOKENIZER).exists():
        repository.settle(folder, [_WORD_LIST, "added_tokens.json"])
    if not is_settled(folder, _TOOL_TEMPLATE):  # which comes last, and so stands for them all
        listed = {name for name in repository.list_files(_NAMED_TEMPLATES) if name.endswith(".jinja")}
        repository.settle(folder, [*sorted(listed - {_TOOL_TEMPLATE}), _TOOL_TEMPLATE])


def _generates(folder: Path) -> bool:
    names = str(read_json(folder / "config.json").get("architectures"))
    return any(ending in names for ending in ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))


def _side_files(folder: Path, may_pool: bool) -> list[str]:
    """What the model may have beside its weights and tokenizer, as far as the files at hand tell."""
    names = ["generation_config.json"]
    if "vision_config" in read_json(folder / "config.json"):
        names += ["preprocessor_config.json", "processor_config.json", "chat_template.json"]
    if (folder / _MODULES).exists():
        names += ["sentence_bert_config.json", "config_sentence_transformers.json", *_module_files(folder)]
    return [*names, _MODULES] if may_pool else names


def _module_files(folder: Path) -> list[str]:
    """The files of a sentence-transformers model's later stages. The loader reports a damaged list."""
    names = []
    with contextlib.suppress(ValueError, KeyError, TypeError):
        for module in json.loads(read_text(folder / _MODULES)):
            if re.fullmatch(r"\w[\w.-]*", module["path"]):
                names.append(f"{module['path']}/config.json")
                if str(module["type"]).endswith(".Dense"):
                    names.append(f"{module['path']}/{_WEIGHTS}")
    return names


def _local_folder(name: str, revision: str | None, what: str) -> Path | None:
    """None for a hub id."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if revision is not None:
            raise StartupError(f"--revision applies to a hub id, but {name!r} is a folder.")
        return Path(path).absolute()
    if os.path.exists(path):
        other = "" if what == "adapter" else ", or a GGUF file"
        raise StartupError(
            f"The {what} {name!r} is a file; give the folder of a safetensors checkpoint{other}."
        )
    if not _HUB_ID.fullmatch(name):
        raise StartupError(f"The {what} {name!r} is neither a folder nor a hub id such as owner/name.")
    return None


def _has_tokenizer(folder: Path) -> bool:
    has_words = (folder / _WORD_LIST).exists() and is_settled(folder, _TOKENIZER)
    return ((folder / _TOKENIZER).exists() or has_words) and is_settled(folder, "tokenizer_config.json")


def _has_whole_tokenizer(folder: Path) -> bool:
    extras = (*_TOKENIZER_EXTRAS, _TOOL_TEMPLATE)
    return _has_tokenizer(folder) and all(is_settled(folder, filename) for filename in extras)


def has_weights(folder: Path) -> bool:
    index = folder / _WEIGHT_INDEX
    weights = _shard_names(index) if index.exists() else [_WEIGHTS]
    if (older := older_weights_name(folder)) and (folder / older).exists():
        weights = [older]
    return all((folder / name).exists() for name in ("config.json", *weights))


def _shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(read_json(index)["weight_map"].values()))
        if all(Path(name).name == name for name in names):
            return names
    except (KeyError, TypeError, AttributeError):
        pass
    raise StartupError(f"{index} does not list the checkpoint's shards by file name.")
