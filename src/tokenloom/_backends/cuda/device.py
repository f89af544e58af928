"""Where tensors live and kernels run. All that needs a real GPU is in `Gpu`."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

Replay = Callable[[], None]
_ARITHMETIC = "cuda-1"  # changes whenever a kernel's bits do


class Device(ABC):
    """Work is queued in order. Only the functions that `download` and `stopwatch` return wait for it."""

    def __init__(self, place: str, isa: str) -> None:
        self.place = torch.device(place)
        self.isa = isa
        self.numerics = f"{_ARITHMETIC}-{isa}-triton-{triton.__version__}"
        self.only_compiles = False

    def floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.place)

    def bfloats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.place)

    def integers(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self.place)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        # A compiler that may fuse a multiply and an add could do so for one tile and not for another.
        kernel.run(*arguments, grid=grid, warmup=self.only_compiles, enable_fp_fusion=False, **constants)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Meanwhile `launch` compiles its kernel and does not run it."""
        self.only_compiles = True
        try:
            yield
        finally:
            self.only_compiles = False

    def upload(self, array: NDArray[Any], target: Tensor | None = None) -> Tensor:
        """The array may be changed as soon as this returns."""
        staged = self._staging(array.shape, getattr(torch, array.dtype.name))
        staged.numpy()[...] = array
        if target is None:
            target = torch.empty(staged.shape, dtype=staged.dtype, device=self.place)
        return target.copy_(staged, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Queue a copy. The result waits for it, and for nothing that is queued later."""
        staged = self._staging(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
        wait = self._fence()

        def result() -> NDArray[Any]:
            wait()
            array: NDArray[Any] = staged.numpy()
            return array

        return result

    @abstractmethod
    def capture(self, launches: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
        """Record compiled kernels without running them. Each replay writes the tensor."""

    @abstractmethod
    def stopwatch(self, launches: Callable[[], None]) -> Callable[[], float]:
        """Make the launches. The result gives the seconds that they took."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    @abstractmethod
    def trim(self) -> None:
        """Give the memory of dead tensors back to the system."""

    @abstractmethod
    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def _fence(self) -> Callable[[], None]: ...


class Gpu(Device):
    def __init__(self) -> None:
        major, minor = torch.cuda.get_device_capability()
        super().__init__("cuda", f"sm_{major}{minor}")

    def capture(self, launches: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting a dead runner would destroy its graphs, which a capture forbids
        try:
            # Other threads may be loading weights or copying pages, which the default mode forbids.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                result = launches()
        finally:
            gc.enable()
        return graph.replay, result

    def stopwatch(self, launches: Callable[[], None]) -> Callable[[], float]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        launches()
        end.record()

        def seconds() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        return seconds

    def memory(self) -> tuple[int, int]:
        self.trim()
        free, total = torch.cuda.mem_get_info()
        return free, total

    def trim(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # torch keeps pinned blocks for reuse, and holds each back until the copies queued on it are done.
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def _fence(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record()
        return lambda: event.synchronize()
