"""The activities that every back end has."""

import resource
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from tokenloom._backends.profiling import ACTIVITIES, Activity, Event
from tokenloom._backends.runner import Runner
from tokenloom._heap import resident_bytes
from tokenloom._protocol.control import StartProfile
from tokenloom._protocol.errors import RequestError

STEP_TRACK, _OP_TRACK, _PYTHON_TRACK = 1, 2, 3
TRACK_NAMES = {STEP_TRACK: "steps", _OP_TRACK: "ops, summed by kind", _PYTHON_TRACK: "Python"}


def make_activities(options: StartProfile) -> list[Activity]:
    """Returns them in starting order, so Python is traced last and sees little of the others."""
    known: dict[str, Callable[[], Activity]] = {"CPU": _OpTimings, "MEM": _Memory, **ACTIVITIES}
    known["VIZTRACER"] = _VizTracer
    wanted = [name.upper() for name in options.activities]
    for name in wanted:
        if name not in known:
            message = f"This engine cannot record the activity {name!r}; it has {', '.join(known)}."
            raise RequestError(message, param="activities")
    activities = [make() for name, make in known.items() if name in wanted]
    if options.with_stack and "VIZTRACER" not in wanted:  # which shows the stacks too
        activities.append(_Stacks())
    return activities


def span(name: str, track: int, start: float, duration: float) -> Event:
    return {"ph": "X", "cat": "tokenloom", "name": name, "tid": track, "ts": start, "dur": duration}


def microseconds() -> float:
    return time.monotonic_ns() / 1e3


class _OpTimings(Activity):
    def before_step(self, runner: Runner) -> None:
        runner.take_timings()

    def after_step(self, runner: Runner, start: float, end: float) -> list[Event]:
        events = []
        for kind, seconds in runner.take_timings().items():
            if seconds:
                events.append(span(kind, _OP_TRACK, start, seconds * 1e6))
                start += seconds * 1e6 + 0.01  # rounding must not make neighbours overlap
        runner.stop_timings()
        return events


class _Memory(Activity):
    def after_step(self, runner: Runner, start: float, end: float) -> list[Event]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        sizes = {"peak_bytes": peak}
        if resident := resident_bytes():
            sizes["resident_bytes"] = resident
        return [{"ph": "C", "name": "memory", "ts": end, "args": sizes}]


class _Stacks(Activity):
    """Records Python's calls, for those who have not installed VizTracer."""

    def before_step(self, runner: Runner) -> None:
        self._starts: list[float] = []
        self._events: list[Event] = []
        sys.setprofile(self._observe)

    def after_step(self, runner: Runner, start: float, end: float) -> list[Event]:
        sys.setprofile(None)
        return self._events

    def _observe(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._starts.append(microseconds())
        elif event == "return" and self._starts:
            start, code = self._starts.pop(), frame.f_code
            name = f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"
            self._events.append(span(name, _PYTHON_TRACK, start, microseconds() - start))


class _VizTracer(Activity):
    def __init__(self) -> None:
        try:
            from viztracer import VizTracer  # type: ignore[import-untyped]
        except ImportError:
            raise RequestError("The activity VIZTRACER needs its package: pip install viztracer.") from None
        self._tracer = VizTracer(verbose=0, register_global=False, tracer_entries=1 << 18)

    def before_step(self, runner: Runner) -> None:
        self._tracer.start()

    def after_step(self, runner: Runner, start: float, end: float) -> list[Event]:
        self._tracer.stop()
        self._tracer.parse()
        events = self._tracer.data["traceEvents"]
        return [event | {"tid": _PYTHON_TRACK} for event in events if event["ph"] == "X"]
