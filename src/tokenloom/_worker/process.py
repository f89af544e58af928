"""The worker's life: from its configuration to its exit."""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Failed
from tokenloom._worker.assembly import assemble
from tokenloom._worker.link import Link
from tokenloom._worker.loop import serve
from tokenloom._worker.placement import take_seat


def main(address: str) -> NoReturn:
    link = Link(address)
    config_line = sys.stdin.buffer.readline()
    if not config_line:
        os._exit(0)
    ending = _Ending()
    try:
        config, seat = take_seat(config_line)
        parts = assemble(config, seat, link)
        if parts.before_exit is not None:
            ending.wait_for(parts.before_exit)
        # A step makes no cycles, so the collector need not walk the modules or, often, the prefix cache.
        gc.freeze()
        gc.set_threshold(50_000)
        link.send(parts.ready)
        serve(link, parts.stepper, parts.commands, seat.rank)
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
