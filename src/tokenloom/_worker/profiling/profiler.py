"""Switches the loop between plain and recorded steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tokenloom._protocol.control import StartProfile, StopProfile
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Output
from tokenloom._worker.commands import Commands
from tokenloom._worker.stepping.stepper import Stepper

if TYPE_CHECKING:
    from tokenloom._worker.profiling.recording import Recording


class Profiler:
    """`step` is the stepper's own while there is no profile, so then it costs nothing."""

    def __init__(self, stepper: Stepper, commands: Commands, replica: int) -> None:
        self.step: Callable[[], list[Output]] = stepper.step
        self._stepper = stepper
        self._replica = replica
        self._recording: Recording | None = None
        commands.on(StartProfile, self._start)
        commands.on(StopProfile, self._stop)

    def _start(self, options: StartProfile) -> None:
        from tokenloom._worker.profiling.recording import Recording

        if self._recording is not None and not self._recording.has_ended:
            raise RequestError("A profile is already running: stop it first.")
        self._recording = Recording(options, self._replica, self._stepper, self._step_plainly)
        self.step = self._recording.step

    def _stop(self, _: StopProfile) -> list[str]:
        recording, self._recording = self._recording, None
        if recording is None:
            raise RequestError("No profile is running.")
        recording.end()
        if recording.failure is not None:
            raise RequestError(recording.failure, 500)
        return [str(path) for path in recording.written]

    def _step_plainly(self) -> None:
        self.step = self._stepper.step
