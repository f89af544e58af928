"""A worker's process. Imports little, so that the worker can start before anything heavy is loaded."""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Self

from tokenloom._protocol.errors import StartupError

_SOCKET_PATH_BYTES = 103  # the most that every Unix allows
_EXIT_SECONDS = 2


class WorkerProcess:
    """The worker exits when its stdin closes, so it ends with this process, however that ends."""

    def __init__(self) -> None:
        self._socket_path = _make_private_socket_path()
        self.address = f"ipc://{self._socket_path}"
        self.exit_fd, held_by_worker = os.pipe()  # readable once the worker is gone
        try:
            self._process = subprocess.Popen(
                # The worker finds the modules that this process finds, and no others.
                [sys.executable, "-P", "-m", "tokenloom._worker", self.address],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                pass_fds=[held_by_worker],
                process_group=0,  # a terminal's Ctrl-C is for this process to act on
            )
        except OSError as error:
            self.remove_address()
            os.close(self.exit_fd)
            raise StartupError(f"Cannot start the worker process: {error.strerror}.") from None
        finally:
            os.close(held_by_worker)
        self._stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def configure(self, config_json: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `exit_fd` reports a worker that is gone
            self._process.stdin.write(config_json + b"\n")
            self._process.stdin.flush()

    def remove_address(self) -> None:
        """Connections outlive the address. Removing it early leaves nothing behind even after a SIGKILL."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._socket_path)
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(os.path.dirname(self._socket_path))

    def describe_exit(self) -> str:
        """Why the worker ended, once `exit_fd` is readable."""
        code = self._reap()
        if code == -signal.SIGKILL:
            return "The worker process was killed (SIGKILL), most often because memory ran out."
        if code < 0:
            return f"The worker process was ended by signal {-code} ({signal.strsignal(-code)})."
        return f"The worker process exited with status {code}."

    def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        self.remove_address()
        self._process.terminate()  # a forked child of ours may hold the worker's stdin open
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._reap()
        os.close(self.exit_fd)

    def _reap(self) -> int:
        try:
            return self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()


def _make_private_socket_path() -> str:
    for parent in (os.environ.get("TMPDIR") or "/tmp", "/tmp", "/dev/shm"):
        folder = os.path.join(os.path.abspath(parent), f"tokenloom-{os.urandom(8).hex()}")
        path = os.path.join(folder, "worker")
        if path.isascii() and len(path) <= _SOCKET_PATH_BYTES:
            with contextlib.suppress(OSError):
                os.mkdir(folder, 0o700)
                return path
    raise StartupError("Cannot create the worker's socket: set TMPDIR to a short, writable folder.")
