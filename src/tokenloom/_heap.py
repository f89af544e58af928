"""Has the C library give freed memory back. glibc would keep it for the thread that freed it."""

import ctypes


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
