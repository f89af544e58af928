"""Starts a server for a script, and reads what its processes use. Linux only."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Served:
    process: subprocess.Popen
    log_path: Path
    url: str = ""
    grpc_address: str | None = None

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def status_bytes(self, field: str) -> int:
        """A line of /proc/PID/status, summed over the server and its workers."""
        texts = [Path(f"/proc/{process.pid}/status").read_text() for process in self.processes()]
        return sum(int(found[1]) << 10 for text in texts if (found := re.search(rf"{field}:\s+(\d+)", text)))


@contextlib.contextmanager
def serve(model: object, *flags: object) -> Iterator[Served]:
    command = [sys.executable, "-m", "tokenloom", "serve", str(model), "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        served = Served(process, Path(log.name))
        try:
            while not (ready := re.search(r"ready.* (http://\S+)(?: and grpc://(\S+))?.*\n", served.log())):
                if process.poll() is not None:
                    sys.exit(f"The server did not start:\n{served.log()}")
                time.sleep(0.05)
            served.url, served.grpc_address = ready.groups()
            yield served
        finally:
            process.terminate()
            process.wait()
