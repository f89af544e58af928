"""The shards of one model as a torch.distributed group, on loopback."""

import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

_JOIN_LIMIT = timedelta(seconds=300)  # the others may still be importing torch


class TorchGroup:
    """A process has one at most. It blocks until all ranks have come."""

    def __init__(self, library: str, rank: int, size: int, descriptor: int, seconds: float) -> None:
        self.rank, self.size = rank, size
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        with socket.socket(fileno=os.dup(descriptor)) as listener:
            host, port = listener.getsockname()
        listening = descriptor if self.rank == 0 else None
        store = dist.TCPStore(host, port, self.size, self.rank == 0, _JOIN_LIMIT, master_listen_fd=listening)
        limit = timedelta(seconds=seconds)
        dist.init_process_group(library, store=store, rank=self.rank, world_size=self.size, timeout=limit)

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        """Every rank's contiguous tensor, stacked. Their shapes are the same."""
        every = own.new_empty(self.size, *own.shape)
        dist.all_gather(list(every.view(torch.uint8)), own.view(torch.uint8))
        return every

    def in_place(self, memory: memoryview) -> Callable[[int], None]:
        """Gathers blocks of so many floats, which lie in the ranks' order from the start of `memory`."""
        floats = torch.frombuffer(memory, dtype=torch.float32)

        def fill(count: int) -> None:
            blocks = floats[: self.size * count].view(self.size, count)
            dist.all_gather(list(blocks), blocks[self.rank].clone())

        return fill
