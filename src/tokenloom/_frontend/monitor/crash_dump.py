"""Keeps recent requests, to save them with the running ones after a crash."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenloom._frontend.control.operations import Control
from tokenloom._frontend.monitor.record import RequestRecord
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.generation import GenerationRequest
from tokenloom._protocol.worker import Finish

FORMAT = "tokenloom-crash-dump"
VERSION = 1

MOST_RECENT_REQUESTS = 256
MOST_RECENT_BYTES = 32 << 20

_log = logging.getLogger("tokenloom")


class Header(msgspec.Struct):
    """The first line."""

    format: str
    version: int
    reason: str
    numerics: str
    weight_version: str  # of the weights in the config's `model_path`
    config: dict[str, Any]


class SavedReply(msgspec.Struct):
    tokens: list[int]
    finish: Finish | None  # none while it runs


class SavedRequest(msgspec.Struct):
    """Each further line: those that had ended, then those that ran."""

    arrived: float  # in Unix seconds
    weight_version: str
    request: GenerationRequest
    replies: list[SavedReply]


class CrashDump:
    def __init__(self, folder: str, config: EngineConfig, numerics: str, control: Control) -> None:
        self._folder = Path(folder).absolute()
        self._config = config
        self._numerics = numerics
        self._control = control
        self._recent: deque[bytes] = deque()
        self._recent_bytes = 0
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"Cannot create the crash dump folder {folder}: {error.strerror}.") from None
        if not os.access(self._folder, os.W_OK | os.X_OK):
            raise StartupError(f"Cannot write to the crash dump folder {folder}.")

    def remember(self, record: RequestRecord) -> None:
        line = _line(record)
        if len(line) <= MOST_RECENT_BYTES:
            self._recent.append(line)
            self._recent_bytes += len(line)
        while len(self._recent) > MOST_RECENT_REQUESTS or self._recent_bytes > MOST_RECENT_BYTES:
            self._recent_bytes -= len(self._recent.popleft())

    def save(self, reason: str, running: Iterable[RequestRecord]) -> None:
        path = self._folder / f"crash-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.jsonl"
        try:
            # Prompts are private.
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(msgspec.json.encode(self._header(reason)) + b"\n")
                file.writelines(self._recent)
                file.writelines(map(_line, running))
        except OSError as error:
            _log.error("Cannot write the crash dump %s: %s.", path, error.strerror)
        else:
            _log.error("Recent and running requests are saved in %s", path)

    def _header(self, reason: str) -> Header:
        """The checkpoint and the settings are those in force, since they are what failed."""
        weights = self._control.weights
        settings = self._config.public_settings() | self._control.settings | {"model_path": weights.folder}
        reason = reason.encode(errors="replace").decode()
        return Header(FORMAT, VERSION, reason, self._numerics, weights.folder_version, settings)


def _line(record: RequestRecord) -> bytes:
    plan = record.plan
    sampling = replace(
        plan.request.sampling, sampling_seed=plan.seed
    )  # a prefill server's stops at one token
    request = replace(record.request, rid=record.rid, sampling=sampling, routed_dp_rank=None, pairing=None)
    if request.session is not None:  # its history will be gone
        request = replace(request, session=None, text=None, input_ids=plan.submit.prompt)
    saved = SavedRequest(
        time.time() - (time.monotonic() - record.arrived_at),
        record.weight_version,
        request,
        [SavedReply(reply.tokens, reply.finish) for reply in record.replies],
    )
    try:
        return msgspec.json.encode(saved) + b"\n"
    except (TypeError, ValueError, RecursionError) as error:  # `Engine` takes values that JSON cannot hold
        _log.warning("Request %r is left out of crash dumps: %s.", record.rid, error)
        return b""
