"""Gives what a dropped model, or many sequences that have ended, took back to the system."""

import gc

from tokenloom._backends.registry import return_device_memory
from tokenloom._heap import trim_heap

_MANY_SEQUENCES = 256


def return_memory() -> None:
    """Frees cycles, those from before the start's `gc.freeze` too, and what the C library holds back."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    return_device_memory()
    trim_heap()


class HeapWatch:
    """The budget hands the memory of ended requests to others, which may spend it in another process."""

    def __init__(self) -> None:
        self._most = 0

    def note(self, open_sequences: int) -> None:
        if open_sequences > self._most:
            self._most = open_sequences
        elif self._most - open_sequences >= max(_MANY_SEQUENCES, open_sequences):
            self._most = open_sequences
            trim_heap()
