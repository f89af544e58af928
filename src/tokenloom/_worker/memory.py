"""Gives what a dropped model took back to the system."""

import ctypes
import gc

from tokenloom._backends.registry import return_device_memory


def return_memory() -> None:
    """Frees cycles, those from before the start's `gc.freeze` too, and what the C library holds back."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    return_device_memory()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
