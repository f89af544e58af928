"""What a page costs to compute and to bring back, as measured on this machine."""

from collections import deque

_SAMPLES = 15


class Cost:
    """Seconds a page: a median, since a thread that was preempted says nothing about the rate."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_SAMPLES)

    def add(self, seconds: float, pages: float) -> None:
        self._samples.append(seconds / pages)

    @property
    def seconds(self) -> float | None:
        samples = sorted(self._samples.copy())  # another thread may be adding
        return samples[(len(samples) - 1) // 2] if samples else None


class Costs:
    def __init__(self) -> None:
        self.compute = Cost()
        self.write = Cost()  # into the pool
        self.disk = Cost()

    def is_worth_loading(self, from_disk: bool) -> bool:
        """What has not been measured is tried."""
        compute = self.compute.seconds
        load = (self.write.seconds or 0) + ((self.disk.seconds or 0) if from_disk else 0)
        return compute is None or load < compute
