"""Finds a GGUF model, on disk or as `owner/name:Q4_K_M` on the hub, and checks it before any download."""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path, PurePosixPath

from tokenloom._checkpoints.gguf.architectures import architecture_of, tensor_names
from tokenloom._checkpoints.gguf.header import MAX_HEADER_BYTES, WIDENED_BITS, parse_header
from tokenloom._checkpoints.gguf.model import GgufModel, Part, open_gguf, part_names
from tokenloom._checkpoints.gguf.projector import may_see, projector_name
from tokenloom._checkpoints.gguf.tokenizer import Vocabulary
from tokenloom._checkpoints.gguf.towers import USUAL_NAMES, may_have_tower, tower_name
from tokenloom._hub.repository import Repository
from tokenloom._hub.store import file_stem, is_model_file
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import check_servable

_MAX_NAMES_SHOWN = 40
_TYPE = re.compile(r"(UD-)?([IT]?Q|B?F|MXFP|NVFP)\d", re.IGNORECASE)


def check_gguf(path: Path, needs_tokenizer: bool) -> Path:
    """Returns the first file of its split set."""
    model = open_gguf(path)
    _check(model, needs_tokenizer)
    return model.path


def download_gguf(repository: Repository, hub_id: str, label: str, needs_tokenizer: bool) -> Path:
    """`label` is how the file's name ends, such as Q4_K_M, or else its whole path in the repository."""
    folder = repository.cached_folder(label)
    cached = folder and _choose((str(path.relative_to(folder)) for path in folder.rglob("*.gguf")), label)
    if not (folder and cached):
        path = _download(repository, hub_id, _find(repository, hub_id, label), needs_tokenizer)
        repository.note_commit(label)
        return path
    repository.pin(folder)
    name = cached
    if file_stem(cached).upper().endswith(f"UD-{label.upper()}"):  # the hub may have the plain recipe too
        name = _choose(repository.list_files(), label) or cached
    if all((folder / part).exists() for part in part_names(name)):
        return check_gguf(folder / name, needs_tokenizer)
    return _download(repository, hub_id, name, needs_tokenizer)


def _download(repository: Repository, hub_id: str, name: str, needs_tokenizer: bool) -> Path:
    parts = part_names(name)
    model = GgufModel(_remote_part(repository, hub_id, part) for part in parts)
    _check(model, needs_tokenizer)
    # A projector comes first, so that a cache which has the model has it too.
    names = [*_projector(repository, name, model), *parts]
    paths = {}
    for number, each in enumerate(names, 1):
        repository.announce(each, number, len(names))
        paths[each] = repository.fetch_required(each)
    return paths[parts[0]]


def report_widening(path: Path) -> None:
    stored, widened = Counter[str](), 0.0
    for entry in open_gguf(path).tensors.values():
        if bits := WIDENED_BITS.get(entry.type.name):
            stored[entry.type.name] += entry.size
            widened += entry.size // entry.type.size * entry.type.weights * bits / 8
    if stored:
        print(
            f"{path.name} has tensors of {', '.join(sorted(stored))}, which are widened without rounding: "
            f"their {stored.total() / 1e6:,.0f} MB take {widened / 1e6:,.0f} MB of memory, and loading and "
            "decoding are slower for it.",
            file=sys.stderr,
            flush=True,
        )


def _check(model: GgufModel, needs_tokenizer: bool) -> None:
    check_servable({"model_type": architecture_of(model).model_type})
    tensor_names(model)
    if needs_tokenizer:
        Vocabulary(model).check()


def _remote_part(repository: Repository, hub_id: str, name: str) -> Part:
    with repository.open_start(name, MAX_HEADER_BYTES) as (read, size):
        return Part(Path(hub_id, name), parse_header(read, size, f"{hub_id}/{name}"))


def _projector(repository: Repository, name: str, model: GgufModel) -> list[str]:
    if not ((has_tower := may_have_tower(model)) or may_see(model)):
        return []
    path, listed = PurePosixPath(name), list(map(PurePosixPath, repository.list_files()))
    beside = [each.name for each in listed if each.parent == path.parent]
    guesses = [
        (tower_name if has_tower else projector_name)(name, beside) or f"mmproj-{file_stem(name)}.gguf"
    ]
    guesses += USUAL_NAMES if has_tower and not listed else ()
    return list(islice(filter(repository.has, (str(path.with_name(guess)) for guess in guesses)), 1))


def _find(repository: Repository, hub_id: str, label: str) -> str:
    if label.endswith(".gguf"):
        return label
    if listed := repository.list_files():
        if name := _choose(listed, label):
            return name
        models = ", ".join(
            sorted({file_stem(name) for name in listed if is_model_file(name)})[:_MAX_NAMES_SHOWN]
        )
        raise StartupError(
            f"{hub_id!r} has no GGUF file whose name ends in {label}; it has {models or 'none'}."
        )
    # Without a listing, there are the few ways in which publishers name a file after its repository.
    base = re.sub(r"[-_.]gguf$", "", hub_id.rpartition("/")[2], flags=re.IGNORECASE)
    usual = [f"{base}-{label.upper()}.gguf", f"{base}.{label.upper()}.gguf", f"{base}-{label}.gguf"]
    usual = list(dict.fromkeys([*usual, usual[0].lower()]))
    if name := next(filter(repository.has, usual), None):
        return name
    raise StartupError(
        f"The hub does not list the files of {hub_id!r}, and has no {usual[0]}; name the file, as in "
        f"{hub_id}:FILE.gguf."
    )


def _choose(names: Iterable[str], label: str) -> str | None:
    """The shortest name that fits, so that Q2_K is not taken for UD-Q2_K where there are both."""
    if label.endswith(".gguf"):
        return label if label in names else None
    ending = re.compile(rf"(^|[-._]){re.escape(label)}$", re.IGNORECASE)
    inside = re.compile(rf"(^|[-.]){re.escape(label)}[-.]", re.IGNORECASE)  # as in NAME-Q4_K_M-imat
    models = list(filter(is_model_file, names))
    fitting = [name for name in models if ending.search(file_stem(name))]
    fitting = fitting or [name for name in models if _TYPE.match(label) and inside.search(file_stem(name))]
    return min(fitting, key=lambda name: (len(file_stem(name)), len(name), name), default=None)
