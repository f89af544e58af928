"""What a profile can record. A back end adds its own kinds to `ACTIVITIES` when it is imported."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenloom._backends.runner import Runner

Event = dict[str, Any]
"""In Chrome's trace event format, timed in microseconds of `time.monotonic`. The writer fills in `pid`."""


class Activity:
    """Made when a profile starts, which a `RequestError` refuses. It keeps no runner: steps may swap it."""

    def before_step(self, runner: Runner) -> None:
        pass

    def after_step(self, runner: Runner, start: float, end: float) -> list[Event]:
        return []

    def close(self, stem: Path) -> list[Path]:
        """Returns the files that it wrote itself, whose paths start with `stem`."""
        return []


ACTIVITIES: dict[str, Callable[[], Activity]] = {}
