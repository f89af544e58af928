"""The activities that torch and CUDA add to a profile. Each starts with the first recorded step."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch

from tokenloom._backends.profiling import ACTIVITIES, Activity, Event
from tokenloom._backends.runner import Runner

_MEMORY_EVENTS = 100_000


def offer_activities(has_gpu: bool) -> None:
    ACTIVITIES["GPU"] = _TorchTrace
    if has_gpu:
        ACTIVITIES.update(MEM=_MemorySnapshot, CUDA_PROFILER=_ProfilerRange)


class _Stretch(Activity, ABC):
    """Runs from the first step to the end, and so leaves the steps free to overlap."""

    _has_started = False

    def before_step(self, runner: Runner) -> None:
        if not self._has_started:
            self._start()
            self._has_started = True

    def close(self, stem: Path) -> list[Path]:
        return self._stop(stem) if self._has_started else []

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _stop(self, stem: Path) -> list[Path]: ...


class _TorchTrace(_Stretch):
    """torch's CPU activity and, where there is one, the GPU's."""

    def _start(self) -> None:
        self._profile = torch.profiler.profile(activities=torch.profiler.supported_activities())
        self._profile.start()

    def _stop(self, stem: Path) -> list[Path]:
        self._profile.stop()
        path = Path(f"{stem}-torch.trace.json.gz")
        self._profile.export_chrome_trace(str(path))
        return [path]


class _MemorySnapshot(_Stretch):
    def after_step(self, runner: Runner, start: float, end: float) -> list[Event]:
        sizes = {
            "allocated_bytes": torch.cuda.memory_allocated(),
            "reserved_bytes": torch.cuda.memory_reserved(),
        }
        return [{"ph": "C", "name": "memory", "ts": end, "args": sizes}]

    def _start(self) -> None:
        torch.cuda.memory._record_memory_history(max_entries=_MEMORY_EVENTS)

    def _stop(self, stem: Path) -> list[Path]:
        path = Path(f"{stem}-memory.pickle")
        try:
            torch.cuda.memory._dump_snapshot(str(path))
        finally:
            torch.cuda.memory._record_memory_history(enabled=None)
        return [path]


class _ProfilerRange(_Stretch):
    """Marks what `nsys profile --capture-range=cudaProfilerApi` records."""

    def _start(self) -> None:
        torch.cuda.profiler.start()

    def _stop(self, stem: Path) -> list[Path]:
        torch.cuda.synchronize()
        torch.cuda.profiler.stop()
        return []
