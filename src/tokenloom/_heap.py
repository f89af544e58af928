"""This process's own memory."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK_BYTES = 4 << 20


def resident_bytes() -> int | None:
    """None on a system that does not say."""
    try:
        with open("/proc/self/statm", "rb") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None


def trim_heap() -> None:
    """Has the C library give freed memory back. glibc would keep it for the thread that freed it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def map_large_blocks() -> None:
    """So that a long list grows without being copied. Left alone, glibc maps only blocks of over 32 MB."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)  # as glibc would choose
