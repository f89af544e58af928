"""Records steps as traces for Perfetto."""

from tokenloom._worker.profiling.profiler import Profiler

__all__ = ["Profiler"]
