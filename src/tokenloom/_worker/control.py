"""The worker's side of the control operations."""

from tokenloom._protocol.control import FlushCache
from tokenloom._protocol.errors import RequestError
from tokenloom._worker.commands import Commands
from tokenloom._worker.stepper import Stepper


class Control:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def register(self, commands: Commands) -> None:
        commands.on(FlushCache, self._flush)

    def _flush(self, command: FlushCache) -> None:
        if not self._stepper.flush():
            raise RequestError("The cache was not flushed because requests are running or waiting.")
