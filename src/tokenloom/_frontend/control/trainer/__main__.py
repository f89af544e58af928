"""`python -m tokenloom._frontend.control.trainer DESCRIPTOR`: one rank of a trainer's group.

It is a process of its own, since a collective can only be given up by ending it, and torch is heavy.
"""

import os
import socket
import sys
import threading
from datetime import timedelta
from typing import Any

import msgspec

from tokenloom._frontend.control.trainer.interface import interface_towards
from tokenloom._frontend.control.trainer.messages import Broadcast, Join

_SLACK_SECONDS = 5  # so that the parent's limit, whose message is clearer, comes first


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _join(join: Join) -> Any:
    """Trainers make a group that stands beside their default one, under keys that torch's helper chooses."""
    import torch
    from torch.distributed import distributed_c10d as c10d

    # Left alone, gloo offers its peers the address of this machine's name, which is often a loopback one.
    if interface := interface_towards(join.address, join.port):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if join.backend == "nccl":
        torch.cuda.set_device(join.index)
    limit = timedelta(seconds=join.seconds + _SLACK_SECONDS)
    store = torch.distributed.TCPStore(join.address, join.port, join.world_size, False, limit)
    keys = torch.distributed.PrefixStore(join.group_name, store)
    helper: Any = c10d._new_process_group_helper
    return helper(join.world_size, join.rank, [], join.backend, keys, join.group_name, timeout=limit)[0]


def _receive(group: Any, join: Join, broadcast: Broadcast) -> memoryview:
    import torch

    device = "cuda" if join.backend == "nccl" else "cpu"
    tensor = torch.empty(broadcast.shape, dtype=getattr(torch, broadcast.dtype), device=device)
    raw = tensor.view(-1).view(torch.uint8).fill_(0xFF)  # what a short broadcast leaves is NaN, and refused
    group.broadcast(tensor, 0).wait()
    return memoryview(raw.cpu().numpy().data)


def _serve(connection: socket.socket) -> None:
    lines = connection.makefile("rb")
    try:
        join = msgspec.json.decode(lines.readline(), type=Join)
        group = _join(join)
        connection.sendall(b"\n")
        for line in lines:
            for broadcast in msgspec.json.decode(line, type=list[Broadcast]):
                data = _receive(group, join, broadcast)
                connection.sendall(b"\n")
                if join.index == 0:
                    connection.sendall(data)
    except Exception as error:
        first_line = str(error).partition("\n")[0][:300]
        connection.sendall(f"{type(error).__name__}: {first_line}\n".encode(errors="replace"))


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, name="parent-watch", daemon=True).start()
    try:
        _serve(socket.socket(fileno=int(sys.argv[1])))
    finally:
        os._exit(0)
