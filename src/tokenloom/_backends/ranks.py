"""Brings together the ranks of a split model, and opens back ends that can gather from each other."""

import mmap
import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tokenloom._backends.registry import Backend
from tokenloom._protocol.config import EngineConfig

_GATHER_BYTES = 8 << 20  # half holds a row of a million logits; a larger step is gathered in pieces


class Splittable(Backend, Protocol):
    """A back end that has joined other ranks, all of which describe the same ops."""

    has_own_memory: bool  # else the ranks draw on the same
    kv_blocks_per_layer: int  # in a row of `read_pages`; each holds the KV heads in order

    def gather(self, x: Any, widths: Sequence[int], onto: Any = None) -> Any:
        """Every rank's `x`, side by side. With `onto`, they are added onto it in place."""


class Meeting(NamedTuple):
    rank: int
    size: int
    descriptor: int  # from `open_meeting`, inherited by the ranks


def open_meeting(config: EngineConfig) -> int:
    """The file that the ranks will map, or the loopback socket at which torch brings them together."""
    if config.tp_backend != "shared_memory":
        return socket.create_server(("127.0.0.1", 0)).detach()
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("tokenloom-ranks")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, _GATHER_BYTES)
    return descriptor


def join_ranks(config: EngineConfig, meeting: Meeting) -> Callable[[EngineConfig], Splittable]:
    """Once in a process. The result opens back ends as `open_backend` does."""
    seconds = config.watchdog_timeout
    if config.device == "cuda":
        import torch

        from tokenloom._backends.collective import TorchGroup
        from tokenloom._backends.cuda.backend import CudaBackend
        from tokenloom._backends.cuda.startup import open_gpu

        if config.tp_backend == "nccl":
            torch.cuda.set_device(meeting.rank)
        ranks = TorchGroup(config.tp_backend, meeting, seconds)
        return lambda config: CudaBackend(open_gpu(config.threads), config, group=ranks)

    from tokenloom._backends.cpu.backend import CpuBackend, open_device, open_group

    rank, size, descriptor = meeting
    if config.tp_backend == "gloo":
        from tokenloom._backends.collective import TorchGroup

        memory = memoryview(mmap.mmap(-1, _GATHER_BYTES))
        group = open_group(rank, size, memory, TorchGroup("gloo", meeting, seconds).in_place(memory))
    else:
        group = open_group(rank, size, memoryview(mmap.mmap(descriptor, _GATHER_BYTES)), seconds)
    return lambda config: CpuBackend(
        open_device(config.threads), config.quantization, bfloat16=config.dtype == "bfloat16", group=group
    )
