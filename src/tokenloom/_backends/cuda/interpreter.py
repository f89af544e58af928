"""Runs the kernels on the CPU, in Triton's interpreter, to check them where there is no GPU."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from tokenloom._backends.cuda.device import Device, Replay

_MOST_MEMORY = 2 << 30  # far more than a model that is worth interpreting needs
_patch_language = interpreter._patch_lang
_patched_modules: set[str] = set()  # in this launch


class InterpretedDevice(Device):
    def __init__(self) -> None:
        super().__init__("cpu", "interpreter")
        self._recording: list[Replay] | None = None
        builder = interpreter.interpreter_builder
        builder.cast_impl, builder.create_dot = _cast, _dot
        # A quarter of the time would go into checks that only a debug build reads.
        builder.options = replace(builder.options, sanitize_overflow=False)
        interpreter._patch_lang = _patch_once

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if self._recording is not None:
            self._recording.append(partial(self.launch, kernel, grid, *arguments, **constants))
            return
        _patched_modules.clear()
        with np.errstate(all="ignore"):  # masked lanes compute on anything
            super().launch(kernel, grid, *arguments, **constants)

    def capture(self, launches: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
        """Like a CUDA graph, this fixes every grid, address and scalar."""
        recording = self._recording = []
        try:
            result = launches()
        finally:
            self._recording = None

        def replay() -> None:
            for launch in recording:
                launch()

        return replay, result

    def stopwatch(self, launches: Callable[[], None]) -> Callable[[], float]:
        start = perf_counter()
        launches()
        seconds = perf_counter() - start
        return lambda: seconds

    def memory(self) -> tuple[int, int]:
        size = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2, _MOST_MEMORY)
        return size, size

    def trim(self) -> None:
        """The host's allocator has done so already."""

    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def _fence(self) -> Callable[[], None]:
        return lambda: None


def _patch_once(function: Any) -> Any:
    """The interpreter would patch the whole language again for every call within a kernel."""
    if function.__module__ in _patched_modules:
        return None
    _patched_modules.add(function.__module__)
    return _patch_language(function)


# The interpreter keeps bfloat16 as raw 16-bit integers, which it multiplies as such, and it rounds to
# bfloat16 by cutting bits off. These two do what a GPU does.


def _cast(source: Any, target_type: Any) -> Any:
    if source.dtype.scalar == tl.bfloat16 and target_type.scalar == tl.float32:
        return interpreter.TensorHandle(_numbers(source), tl.float32)
    if source.dtype.scalar == tl.float32 and target_type.scalar == tl.bfloat16:
        bits = source.data.view(np.uint32)
        nearest_even = np.where(np.isnan(source.data), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return interpreter.TensorHandle(nearest_even.astype(np.uint16), tl.bfloat16)
    return interpreter.InterpreterBuilder.cast_impl(interpreter.interpreter_builder, source, target_type)


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    # In float64, because BLAS orders its sums by the shape and tensor cores do not.
    products = np.matmul(_numbers(a), _numbers(b), dtype=np.float64)
    return interpreter.TensorHandle((products + total.data).astype(np.float32), tl.float32)


def _numbers(bfloats: Any) -> Any:
    return (bfloats.data.astype(np.uint32) << 16).view(np.float32)
