"""Helpers that several test folders share."""

import contextlib
import functools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from tokenloom._hub import resolve_model

PROJECT = Path(__file__).parents[1]
MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENLOOM = [sys.executable, "-m", "tokenloom"]
_READY_LINE = re.compile(r"ready.* (http://\S+)")
_WRAPPED_PID_GAP = 16_384  # ids start again from the bottom, on some machines at 32,768


@functools.cache
def download_model(model_id: str = MODEL_ID) -> Path:
    return resolve_model(model_id)


def wait_until(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    """The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)


def worker_processes(parent: int | None = None, others: Container[int] = ()) -> list[psutil.Process]:
    """The workers of `parent`, or of this process, but for `others`. Those of one start come in order."""
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):  # it has just ended
            if child.pid not in others and "tokenloom._worker" in child.cmdline():
                found.append(child)
    highest = max((worker.pid for worker in found), default=0)
    return sorted(found, key=lambda worker: (highest - worker.pid > _WRAPPED_PID_GAP, worker.pid))


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log_path: Path
    url: str = ""  # such as http://127.0.0.1:41234

    def log(self) -> str:
        """Everything that the server has printed."""
        return self.log_path.read_text(errors="replace")


@contextlib.contextmanager
def start_server(*flags: object, model: Path | str | None = None, wait: bool = True) -> Iterator[Server]:
    """Runs `tokenloom serve` on a free loopback port. The default model is served as `MODEL_ID`."""
    if model is None:
        model, flags = download_model(), ("--served-model-name", MODEL_ID, *flags)
    command = [*TOKENLOOM, "serve", str(model), "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile(prefix="tokenloom-test-", suffix=".log") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server = Server(process, Path(log.name))
        try:
            if wait:
                wait_until(
                    lambda: process.poll() is not None or _READY_LINE.search(server.log()), "it is ready"
                )
                ready = _READY_LINE.search(server.log())
                assert ready, f"the server did not start:\n{server.log()}"
                server.url = ready[1]
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def copy_model(source: Path, destination: Path, replaced: dict[str, bytes | None]) -> Path:
    """A checkpoint of links to `source`, with some files replaced, added or (for None) left out."""
    destination.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.name not in replaced:
            (destination / path.name).symlink_to(path.resolve())
    for name, content in replaced.items():
        if content is not None:
            (destination / name).write_bytes(content)
    return destination
