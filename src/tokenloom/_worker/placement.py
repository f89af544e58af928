"""Takes this worker's part of the machine, before any compute thread starts."""

import os
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenloom._backends.cpu import machine
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.placement import Placement


def take_placement(line: bytes) -> tuple[EngineConfig, Placement]:
    """`line` is the settings as JSON, and then perhaps a tab and a `Placement`."""
    config_json, _, placement_json = line.partition(b"\t")
    try:
        config = msgspec.json.decode(config_json, type=EngineConfig)
        placement = msgspec.json.decode(placement_json or b"{}", type=Placement)
    except msgspec.DecodeError as error:
        raise StartupError(f"The engine's configuration is not valid: {error}.") from error
    if placement.most_threads and not config.threads:
        config = replace(config, threads=min(placement.most_threads, machine.usable_threads()))
    if placement.replicas_here > 1:
        config = replace(config, threads=_take_cores(placement, config.threads))
        if config.device != "cpu":
            _take_gpus(placement.replica, config.tp_size)
    if config.ray_address is not None:
        config = _with_own_files(config)
    return config, placement


def own_folder(config: EngineConfig, folder: str) -> Path:
    """Where this machine has a checkpoint that the serving process has in `folder`."""
    if config.ray_address is None:
        return Path(folder)
    from tokenloom._hub import resolve_copy

    return resolve_copy(folder, config.is_embedding)


def _with_own_files(config: EngineConfig) -> EngineConfig:
    from tokenloom._hub import resolve_copy

    model, tokenizer = own_folder(config, config.model_path), config.tokenizer_path
    draft = config.speculative_draft_model_path
    is_apart = tokenizer is not None and tokenizer != config.model_path
    return replace(
        config,
        model_path=str(model),
        tokenizer_path=str(resolve_copy(str(tokenizer), tokenizer_only=True) if is_apart else model),
        speculative_draft_model_path=draft and str(own_folder(config, draft)),
    )


def _take_cores(placement: Placement, threads: int | None) -> int:
    """Returns the number of threads."""
    from tokenloom._worker.cores import divide, numa_nodes

    usable = machine.usable_threads()
    nodes = numa_nodes(os.sched_getaffinity(0)) if hasattr(os, "sched_setaffinity") else []
    parts = divide(nodes, placement.replicas_here, threads or 1)
    if threads is None:
        threads = max(usable // placement.replicas_here, 1)
        threads = min(threads, len(parts[placement.replica])) if parts else threads
    if parts:
        os.sched_setaffinity(0, {cpu for core in parts[placement.replica] for cpu in core})
    if threads * placement.replicas_here > usable and placement.replica == 0 and not placement.is_restart:
        count = placement.replicas_here
        message = f"{count} replicas with {threads * count} threads share {usable} cores."
        print(message, file=sys.stderr, flush=True)
    return threads


def _take_gpus(replica: int, count: int) -> None:
    """A replica past the last GPU sees none, and says so."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = list(map(str, range((replica + 1) * count))) if visible is None else visible.split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[replica * count : (replica + 1) * count])
