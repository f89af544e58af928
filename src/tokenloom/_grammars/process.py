"""A child process that answers one question at a time. Unlike a thread, it can be stopped inside Rust."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import IO, TYPE_CHECKING, Any, NoReturn, TypeVar

import msgspec

from tokenloom._protocol.errors import RequestError

if TYPE_CHECKING:
    from subprocess import Popen

# llguidance recurses along a chain of rules or references. This is address space, touched only as needed.
STACK_BYTES = 1 << 30

_MAX_REASON_CHARACTERS = 300
_MOST_BYTES = 2 << 30  # besides the stack
_NICENESS = 5

_Answer = TypeVar("_Answer")


class Stopped(Exception):
    """The process ran out of time, crashed or was stopped."""


class _Question(msgspec.Struct, array_like=True):
    seconds: float
    counts_cpu: bool
    content: msgspec.Raw


class _Reply(msgspec.Struct, array_like=True):
    refusal: str | None
    content: msgspec.Raw


class GrammarProcess:
    """Runs a module that calls `serve`. It starts when first asked, and again after it has ended."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._process: Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def ask(self, question: object, kind: type[_Answer], seconds: float, counts_cpu: bool = True) -> _Answer:
        """Raises `Stopped`, or `RequestError` for a refusal. For one thread at a time."""
        content = msgspec.Raw(msgspec.msgpack.encode(question))
        process = self._process if self._process is not None and self.is_running else self._start()
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):  # no reply will come
            _write(process.stdin, _Question(seconds, counts_cpu, content))
        if not (frame := _read(process.stdout)):
            self.close()
            raise Stopped
        reply = msgspec.msgpack.decode(frame, type=_Reply)
        if reply.refusal is not None:
            raise RequestError(reply.refusal)
        return msgspec.msgpack.decode(reply.content, type=kind)

    def stop(self) -> None:
        """Any thread may call this."""
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> "Popen[bytes]":
        from subprocess import PIPE, Popen

        self.close()
        modules = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            self._process = Popen(
                [sys.executable, "-P", "-m", self._module],
                env=os.environ | modules,
                stdin=PIPE,
                stdout=PIPE,
                process_group=0,  # a terminal's Ctrl-C is not for it
            )
        except OSError as error:
            raise RequestError(f"Cannot start a process for grammars: {error.strerror}.", 503) from None
        return self._process


def serve(kind: Any, answer: Callable[[Any], object]) -> NoReturn:
    """The child's side. It exits when its stdin closes, as it does however the parent ends."""
    _give_way()
    for timer_signal in signal.SIGPROF, signal.SIGALRM:
        signal.signal(timer_signal, signal.SIG_DFL)  # which ends the process
    frames: SimpleQueue[bytes] = SimpleQueue()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints is no reply

    def work() -> NoReturn:
        while True:
            question = msgspec.msgpack.decode(frames.get(), type=_Question)
            timer = signal.ITIMER_PROF if question.counts_cpu else signal.ITIMER_REAL
            signal.setitimer(timer, question.seconds)
            refusal = result = None
            try:
                result = answer(msgspec.msgpack.decode(question.content, type=kind))
            except BaseException as error:  # a Rust panic is no `Exception`, and needs an answer too
                refusal = str(as_refusal(error))
            signal.setitimer(timer, 0)
            with contextlib.suppress(BrokenPipeError):
                _write(replies, _Reply(refusal, msgspec.Raw(msgspec.msgpack.encode(result))))

    threading.stack_size(STACK_BYTES)
    threading.Thread(target=work).start()
    while frame := _read(sys.stdin.buffer):
        frames.put(frame)
    os._exit(0)


def _give_way() -> None:
    """The model comes first, for cores and for memory."""
    import resource

    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
    with contextlib.suppress(OSError, ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (STACK_BYTES + _MOST_BYTES,) * 2)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def as_refusal(error: BaseException) -> RequestError:
    """A new error, since a traceback would keep requests alive."""
    if isinstance(error, RequestError):
        return RequestError(str(error), error.status)
    return RequestError(f"The grammar cannot be compiled: {one_line(str(error))}.")


def one_line(reason: str) -> str:
    return " ".join(reason.split())[:_MAX_REASON_CHARACTERS].rstrip(".")


def _write(pipe: IO[bytes], message: object) -> None:
    frame = msgspec.msgpack.encode(message)
    pipe.write(len(frame).to_bytes(4) + frame)
    pipe.flush()


def _read(pipe: IO[bytes]) -> bytes:
    """No bytes, if the other side has ended."""
    size = int.from_bytes(pipe.read(4))
    frame = pipe.read(size)
    return frame if len(frame) == size else b""
