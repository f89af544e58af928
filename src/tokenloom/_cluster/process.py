"""A worker's process. It imports little, so that the worker can start before anything heavy is loaded."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from typing import TYPE_CHECKING, Self

from tokenloom._protocol.errors import StartupError

if TYPE_CHECKING:
    import zmq

    from tokenloom._cluster.worker import Death

_SOCKET_PATH_BYTES = 103  # the most that every Unix allows
_EXIT_SECONDS = 8
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class WorkerProcess:
    """The worker exits when its stdin closes, so it ends with this process, however that ends."""

    started = None
    shares_memory = True

    def __init__(self, like: "WorkerProcess | None" = None) -> None:
        """A worker that is `like` an earlier one gets its environment, whatever has changed here since."""
        # The worker finds the modules that this process finds, and no others.
        modules = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._environment: dict[str, str] = like._environment if like else os.environ | modules
        self._socket_path = _make_private_socket_path()
        self.address = f"ipc://{self._socket_path}"
        self.exit_fd, held_by_worker = os.pipe()  # readable once the worker is gone
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenloom._worker", self.address],
                env=self._environment,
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
        self._stop_once = threading.Lock()
        self._oom_kills = _count_oom_kills()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def configure(self, config_json: bytes, placement_json: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `exit_fd` reports a worker that is gone
            self._process.stdin.write(config_json + b"\t" + placement_json + b"\n")
            self._process.stdin.flush()

    def attach(self, socket: "zmq.Socket[bytes]") -> None:
        socket.bind(self.address)

    def remove_address(self) -> None:
        """Connections outlive the address. Removing it early leaves nothing behind even after a SIGKILL."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._socket_path)
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(os.path.dirname(self._socket_path))

    def death(self) -> "Death":
        from tokenloom._cluster.worker import Death

        code = self._reap()
        if code >= 0:
            return Death(f"The worker process exited with status {code}.", "crash")
        if code != -signal.SIGKILL:
            cause = f"The worker process was ended by signal {-code} ({signal.strsignal(-code)})."
            return Death(cause, "outside" if -code in _SENT_BY_OTHERS else "crash")
        # A request can bring on a SIGKILL only through the kernel's out-of-memory killer.
        cause = "The worker process was killed (SIGKILL), most often because memory ran out."
        return Death(cause, "outside" if _count_oom_kills() == self._oom_kills else "crash")

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if not self._stop_once.acquire(blocking=False):  # a restart calls this on a thread
            return
        self.remove_address()
        self._process.terminate()  # a forked child of ours may hold the worker's stdin open
        self._process.send_signal(signal.SIGCONT)  # one that is stopped would not act on it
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


def _count_oom_kills() -> bytes:
    """Returns the count for the whole machine, control groups included."""
    with contextlib.suppress(OSError), open("/proc/vmstat", "rb") as counters:
        return counters.read().partition(b"\noom_kill ")[2].partition(b"\n")[0]
    return b""


def _make_private_socket_path() -> str:
    for parent in (os.environ.get("TMPDIR") or "/tmp", "/tmp", "/dev/shm"):
        folder = os.path.join(os.path.abspath(parent), f"tokenloom-{os.urandom(8).hex()}")
        path = os.path.join(folder, "worker")
        if path.isascii() and len(path) <= _SOCKET_PATH_BYTES:
            with contextlib.suppress(OSError):
                os.mkdir(folder, 0o700)
                return path
    raise StartupError("Cannot create the worker's socket: set TMPDIR to a short, writable folder.")
