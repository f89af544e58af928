"""`networked_trainer.py ADDRESS PORT WORLD_SIZE WIDTH`: broadcasts ones, as rank 0 of a gloo group."""

import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _new_process_group_helper

_NAME = "weight_update_group"

if __name__ == "__main__":
    port, size, width = map(int, sys.argv[2:])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # the trainer's own
    keys = dist.PrefixStore(_NAME, dist.TCPStore(sys.argv[1], port, size, True))
    group, _ = _new_process_group_helper(size, 0, [], "gloo", keys, _NAME, timeout=timedelta(seconds=120))
    group.broadcast(torch.ones(width), 0).wait()
    signal.pause()  # the others may still be reading
