"""Sends requests together."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

from tokenloom._bench.client import Reply


def poisson_times(count: int, rate: float, chance: random.Random) -> list[float]:
    return list(accumulate((chance.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def run_together(
    calls: Sequence[Callable[[], Reply]],
    concurrency: int,
    start_times: Sequence[float] | None = None,
    on_reply: Callable[[int], None] = lambda done: None,
) -> list[Reply]:
    """The replies, in order. A call that is due but finds no slot counts the wait as its own."""
    replies: dict[int, Reply] = {}
    slots, lock = threading.Semaphore(concurrency), threading.Lock()

    def call(index: int, waited: float) -> None:
        try:
            reply = calls[index]()
            reply.sent_at -= waited
            with lock:
                replies[index] = reply
                on_reply(len(replies))
        finally:
            slots.release()

    began = time.perf_counter()
    for index in range(len(calls)):
        if start_times:
            time.sleep(max(began + start_times[index] - time.perf_counter(), 0))
        slots.acquire()
        waited = time.perf_counter() - began - start_times[index] if start_times else 0.0
        threading.Thread(target=call, args=(index, waited), daemon=True).start()  # Ctrl-C need not wait
    for _ in range(concurrency):
        slots.acquire()
    return [replies[index] for index in range(len(calls))]
