"""The worker's life: it is configured, then takes in messages and runs steps until it exits."""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

import msgspec

from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.repeats import Repeats
from tokenloom._protocol.worker import Abort, Failed, StepOutputs, Submit, ToWorker
from tokenloom._worker.assembly import Parts, assemble
from tokenloom._worker.core_sharing import CoreSharing
from tokenloom._worker.link import Link
from tokenloom._worker.memory import HeapWatch
from tokenloom._worker.placement import take_placement
from tokenloom._worker.profiling.profiler import Profiler

_decode = msgspec.msgpack.Decoder(ToWorker).decode
_INTAKE_SECONDS = 0.1  # between two steps, which the running streams wait for


def main(address: str) -> NoReturn:
    link = Link(address)
    config_line = sys.stdin.buffer.readline()
    if not config_line:
        os._exit(0)
    ending = _Ending()
    try:
        config, placement = take_placement(config_line)
        sharing = CoreSharing(placement)
        parts = assemble(config, placement, link)
        if parts.before_exit is not None:
            ending.wait_for(parts.before_exit)
        # A step makes no cycles, so the collector need not walk the modules or, often, the prefix cache.
        gc.freeze()
        gc.set_threshold(50_000)
        link.send(parts.ready)
        serve(link, parts, sharing, placement.replica)
    except StartupError as error:
        message = str(error)
    except Exception as error:
        traceback.print_exc()
        message = f"The worker failed with {type(error).__name__}: {error}."
    link.send(Failed(message))
    link.close()
    os._exit(1)


class _Ending:
    """Exits once stdin closes, as it does however the parent ends."""

    def __init__(self) -> None:
        self._last_work: Callable[[], None] = lambda: None
        threading.Thread(target=self._watch_parent, name="parent-watch", daemon=True).start()

    def wait_for(self, last_work: Callable[[], None]) -> None:
        """From now on this comes before the exit, also on a SIGTERM."""
        self._last_work = last_work
        signal.signal(signal.SIGTERM, lambda *_: self._exit())

    def _watch_parent(self) -> NoReturn:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        self._exit()

    def _exit(self) -> NoReturn:
        self._last_work()
        os._exit(0)


class _SubmitHeader(msgspec.Struct):
    id: int


def serve(link: Link, parts: Parts, sharing: CoreSharing, replica: int) -> NoReturn:
    stepper, weights, commands = parts.stepper, parts.weights, parts.commands
    profiler = Profiler(stepper, commands, replica)
    repeats, heap = Repeats(), HeapWatch()
    while True:
        deadline = None
        while (frame := link.receive()) is not None:
            deadline = deadline or monotonic() + _INTAKE_SECONDS
            _handle(frame, repeats, link, parts)
            if monotonic() > deadline and stepper.has_work:
                break
        _send_ended(link, parts)  # now, since the step ahead may be a long one
        heap.note(len(stepper.scheduler.sequences) + stepper.compiling)
        if commands.open:
            for result in commands.finished():
                link.send(result)
        if not stepper.has_work:
            sharing.rest()
            link.wait()
        else:
            sharing.work()
            # Even with no outputs, it shows progress.
            link.send(StepOutputs(profiler.step(), stepper.weight_version, None, weights.identity))


def _send_ended(link: Link, parts: Parts) -> None:
    if ended := parts.stepper.settle():
        link.send(StepOutputs(ended, parts.stepper.weight_version, None, parts.weights.identity))


def _handle(frame: bytes, repeats: Repeats, link: Link, parts: Parts) -> None:
    stepper = parts.stepper
    try:
        message = _decode(frame)
        if isinstance(message, Submit):
            repeats.fill_in(message)
    except (msgspec.ValidationError, RecursionError, RequestError) as error:
        # Only a `Submit` carries a caller's values, such as `custom_params`, whose types may be wrong.
        header = msgspec.msgpack.decode(frame, type=_SubmitHeader)
        stepper.refuse(header.id, RequestError(f"The request is not valid: {error}."))
        return
    if isinstance(message, Submit):
        stepper.submit(message)
    elif isinstance(message, Abort):
        stepper.abort(message.ids)
    else:
        stepper.catch_up()
        _send_ended(link, parts)  # under the weight version that they were made with
        if result := parts.commands.run(message):
            _send_ended(link, parts)  # whoever hears the answer has heard of the requests that it ended
            link.send(result)
