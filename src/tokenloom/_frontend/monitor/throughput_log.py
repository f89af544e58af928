"""A line now and then while the server works."""

import asyncio
import logging
import time

from tokenloom._frontend.monitor.health import Health
from tokenloom._frontend.monitor.stats import Stats

_log = logging.getLogger("tokenloom")


class ThroughputLog:
    """Has no timer while the server is idle."""

    def __init__(self, stats: Stats, health: Health, interval: float) -> None:
        self._stats = stats
        self._health = health
        self._interval = interval
        self._task: asyncio.Task[None] | None = None
        self._busy_since: float | None = None
        self._busy_seconds = 0.0

    def work_began(self) -> None:
        self._busy_since = time.monotonic()
        if self._task is None and _log.isEnabledFor(logging.INFO):
            self._task = asyncio.create_task(self._write_lines(self._totals()))

    def work_ended(self) -> None:
        self._busy_seconds += self._restart_clock()
        self._busy_since = None

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _totals(self) -> tuple[int, int, int]:
        return self._stats.prompt_tokens, self._stats.cached_tokens, self._stats.generated_tokens

    def _restart_clock(self) -> float:
        """Returns the seconds of work since it last started."""
        if (since := self._busy_since) is None:
            return 0.0
        self._busy_since = time.monotonic()
        return self._busy_since - since

    async def _write_lines(self, before: tuple[int, int, int]) -> None:
        self._busy_seconds = 0.0
        while self._busy_since is not None or self._busy_seconds:
            await asyncio.sleep(self._interval)
            loads = await self._stats.loads()
            seconds, self._busy_seconds = self._busy_seconds + self._restart_clock(), 0.0
            totals = self._totals()
            prompt, cached, generated = (now - then for now, then in zip(totals, before, strict=True))
            before = totals
            if prompt or generated or (self._busy_since is not None and not self._health.is_suspended):
                _log.info(
                    "%d running, %d waiting, KV %.0f%% used; %.1f tokens/s written, %.1f read, %.0f%% cached",
                    sum(load.num_running_reqs for load in loads),
                    sum(load.num_waiting_reqs for load in loads),
                    100 * sum(load.token_usage for load in loads) / max(len(loads), 1),
                    generated / max(seconds, 1e-6),
                    (prompt - cached) / max(seconds, 1e-6),
                    100 * cached / max(prompt, 1),
                )
                for load in loads if len(loads) > 1 else ():
                    _log.info(
                        "Replica %d: %d running, %d waiting, KV %.0f%% used; %.1f tokens/s written",
                        load.dp_rank,
                        load.num_running_reqs,
                        load.num_waiting_reqs,
                        100 * load.token_usage,
                        load.gen_throughput,
                    )
        self._task = None
