"""`python trainer.py WORLD_SIZE TENSORS`: rank 0 of a gloo group, made as RL trainers make theirs.

It prints its port. Each line of its input is a list of names to broadcast, and whether as one bucket.
"""

import json
import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

NAME = "weight_update_group"

if __name__ == "__main__":
    size, tensors = int(sys.argv[1]), load_file(sys.argv[2])
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    print(port, flush=True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # the trainer's own
    store = dist.TCPStore("127.0.0.1", port, size, True, master_listen_fd=listener.detach())
    keys = dist.PrefixStore(NAME, store)
    group, _ = _new_process_group_helper(size, 0, [], "gloo", keys, NAME, timeout=timedelta(seconds=120))
    _world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    for line in sys.stdin:
        names, is_flat = json.loads(line)
        chosen = [tensors[name] for name in names]
        for each in [torch.cat([one.view(-1).view(torch.uint8) for one in chosen])] if is_flat else chosen:
            dist.broadcast(each, 0, group=group)
