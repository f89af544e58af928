"""A shard other than 0. It holds its share of each model, and makes the calls that it is sent."""

import os
import socket
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from tokenloom._backends.runner import LowRank
from tokenloom._backends.shards import Meeting, ShardedBackend, join_shards
from tokenloom._checkpoints.folder import model_folder
from tokenloom._checkpoints.revision import Revision
from tokenloom._files import read_json
from tokenloom._models.loader import open_head
from tokenloom._models.model import describe_model
from tokenloom._protocol.errors import StartupError
from tokenloom._worker.memory import return_memory
from tokenloom._worker.tensor.channel import Channel, Load, Start, frame
from tokenloom._worker.tensor.runner import own_deltas


def main(descriptor: int) -> NoReturn:
    channel = Channel(socket.socket(fileno=descriptor))
    try:
        start = msgspec.convert(channel.receive(), Start)
        if start.cpus:
            os.sched_setaffinity(0, start.cpus)
        _Follower(start, channel).serve()
    except ConnectionError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


class _Follower:
    def __init__(self, start: Start, channel: Channel) -> None:
        self._channel, self._config = channel, start.config
        self._meeting = Meeting(start.shard, start.config.tp_size, start.descriptor)
        self._open_backend = partial(join_shards(start.config, self._meeting), start.config)
        self._models: dict[int, tuple[Any, ShardedBackend]] = {}

    def serve(self) -> NoReturn:
        while True:
            self._handle(*self._channel.receive())

    def _handle(self, model: int, name: str, arguments: list[Any], wants_answer: bool) -> None:
        answer = None
        match name:
            case "load":
                answer = self._load(model, msgspec.convert(arguments[0], Load))
            case "keep_only":
                self._models = {number: self._models[number] for number in arguments[0]}
                return_memory()
            case "add_adapter":
                runner, backend = self._models[model]
                deltas = {target: LowRank(*delta) for target, delta in arguments[1].items()}
                runner.add_adapter(arguments[0], own_deltas(backend.named, deltas))
            case "forward" | "launch":
                getattr(self._models[model][0], name)(list(map(tuple, arguments[0])), *arguments[1:])
            case _:
                answer = getattr(self._models[model][0], name)(*arguments)
        if wants_answer:
            self._channel.send(frame(answer))

    def _load(self, model: int, order: Load) -> str | None:
        folder, *overlays = (Path(os.fsdecode(path)) for path in (order.folder, *order.overlays))
        try:
            settings = read_json(model_folder(folder) / "config.json")
            described, head = (
                describe_model(settings, Revision(folder, overlays)),
                open_head(self._config, settings),
            )
            graph = described.generating(head.retained(described) if head else None)
            graph = replace(graph, frees_windows=order.frees_windows)
            backend = ShardedBackend(self._open_backend, graph, self._meeting.shard, self._meeting.size)
            backend.saves_packed_weights = order.saves_packed_weights
            if backend.fingerprint() != order.fingerprint:
                return f"The files in {folder} changed while they were read."
            self._models[model] = backend.load(order.page_count, lambda done, total: None), backend
        except StartupError as error:
            return str(error)
        except Exception as error:  # whatever is wrong with the files, the other models go on serving
            return f"The weights cannot be loaded: {type(error).__name__}: {error}."
        return None
