"""`tokenloom fit`: whether a model suits this machine, and in which precision, from its headers alone."""

import argparse
import json
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from tokenloom._checkpoints.folder import is_gguf
from tokenloom._checkpoints.quantized.config_files import scheme_in
from tokenloom._cli.engine_flags import add_settings, engine_settings
from tokenloom._cli.flag_types import positive
from tokenloom._cli.terminal import as_table, printable, size_text
from tokenloom._hub import is_hub_id, resolve_model, store
from tokenloom._hub.headers import HeaderRepository
from tokenloom._hub.repository import Repository, cache_root
from tokenloom._protocol.config import EngineConfig, Quantization
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import check_servable
from tokenloom._serving.launch import checked_config

if TYPE_CHECKING:
    from tokenloom._bench.fit import Estimate


class _Choice(NamedTuple):
    label: str
    name: str  # for `serve`
    locate: Callable[[], Path]
    quantization: Quantization | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, a checkpoint's folder, a GGUF file or a folder of them")
    add("--max-memory", type=positive, default=None, metavar="GB", help="(default: the memory that is free)")
    add("--json", action="store_true", default=False, help="print JSON, with sizes in bytes")
    add_settings(parser, ["revision", "is_embedding", "kv_cache_dtype", "threads", "image_max_tokens"])


def run(arguments: argparse.Namespace) -> int:
    from tokenloom._backends.registry import available_bytes
    from tokenloom._bench.fit import Machine, estimate, recommend

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    config = checked_config(engine_settings(arguments))
    free = available_bytes(config)
    room = int(arguments.max_memory * 1e9) if arguments.max_memory else free
    found: dict[Estimate, _Choice] = {}
    refused = {}
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as headers:
        choices = list(_choices(config, Path(headers)))
        machine = Machine(config.threads, free)
        for choice in choices:
            try:
                own = replace(config, model_path=str(choice.locate()), quantization=choice.quantization)
                found[estimate(choice.label, own, machine, room)] = choice
            except StartupError as error:
                refused[choice.label] = str(error)
    if not found:
        raise StartupError(next(iter(refused.values())))
    estimates = sorted(found, key=lambda each: -each.weight_bytes)
    best, reason = recommend(estimates) or (None, "")
    command = _command(found[best], arguments) if best else None
    if arguments.json:
        figures: dict[str, object] = {
            "room_bytes": room,
            "threads": machine.device.threads,
            "bytes_per_second": machine.bytes_per_second,
        }
        figures |= {"choices": list(map(asdict, estimates)), "refused": refused}
        figures |= {"recommended": best and best.choice, "command": command}
        print(json.dumps({"format": "tokenloom-fit", "version": 1, **figures}, indent=2))
        return 0
    bandwidth = f"{machine.bytes_per_second / 1e9:.0f} GB/s"
    facts = f"{size_text(room)} of memory, {machine.device.threads} threads, {bandwidth}"
    lines = [f"Estimates for {config.model_path} on this machine ({facts}):", "", _table(estimates), ""]
    lines += [f"{label} cannot be served. {cause}" for label, cause in refused.items()]
    lines += [f"Recommended: {best.choice}, {reason}.", f"  {command}"] if best else ["Nothing fits."]
    print(printable("\n".join(lines)))
    return 0


def _choices(config: EngineConfig, headers: Path) -> Iterator[_Choice]:
    name, revision = config.model_path, config.revision

    def locate(name: str) -> Path:
        """What the hub's cache has needs no hub."""
        wanted = name.lower() if revision is None else None
        cached = [path for own, path in store.models_in(cache_root()) if own.lower() == wanted]
        if cached and not os.path.exists(name):
            return cached[0]
        repository = partial(HeaderRepository, cache=headers)
        return resolve_model(name, revision, config.is_embedding, check_servable, open_repository=repository)

    folder = Path(name).expanduser()
    if folder.is_dir() and not (folder / "config.json").exists():
        labels = store.gguf_labels(str(path.relative_to(folder)) for path in sorted(folder.rglob("*.gguf")))
        files = {label: str(folder / file) for label, file in labels.items()}
    elif is_hub_id(name):
        files = _gguf_names(name, revision)
    else:
        files = {}
    if files:
        yield from (_Choice(label, file, partial(locate, file)) for label, file in files.items())
        return
    path = locate(name)
    if is_gguf(path):
        yield _Choice(next(iter(store.gguf_labels([path.name])), path.name), name, lambda: path)
        return
    yield _Choice("as stored", name, lambda: path)
    if scheme_in(path) is None:
        yield from (_Choice("int8", name, lambda: path, "int8"), _Choice("int4", name, lambda: path, "int4"))


def _gguf_names(hub_id: str, revision: str | None) -> dict[str, str]:
    """Those of a repository that has no checkpoint. Without the hub, those that are here."""
    here = [own for own, _ in store.models_in(cache_root()) if own.partition(":")[0] == hub_id]
    if hub_id in here:
        return {}
    listed = Repository(hub_id, revision, "model").list_files()
    if any(name.endswith(".safetensors") for name in listed):
        return {}
    labels = store.gguf_labels(listed) or [own.partition(":")[2] for own in here]
    return {label: f"{hub_id}:{label}" for label in labels}


def _command(choice: _Choice, arguments: argparse.Namespace) -> str:
    words = ["tokenloom", "serve", choice.name]
    given = engine_settings(arguments) | {
        "quantization": choice.quantization,
        "max_memory": arguments.max_memory,
    }
    for name, value in given.items():
        if value is not None and name != "model_path":
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def _table(estimates: "list[Estimate]") -> str:
    speed = "tokens/s" if estimates[0].task == "generate" else "input tokens/s"
    rows = [["", "weights", "memory", "1,000 tokens", "context that fits", speed]]
    for each in estimates:
        context = f"{each.context:,} of {each.full_context:,}" if each.context else "does not fit"
        sizes = (each.weight_bytes, each.memory_bytes, each.bytes_per_token * 1000)
        digits = int(each.tokens_per_second < 10)
        rows.append([each.choice, *map(size_text, sizes), context, f"{each.tokens_per_second:,.{digits}f}"])
    return as_table(rows)
