"""What a worker is told about its place among the others."""

import msgspec

from tokenloom._protocol.images import ImageFormat

SECRET_VARIABLE = "TOKENLOOM_CLUSTER_SECRET"


class Placement(msgspec.Struct, frozen=True, kw_only=True):
    replica: int = 0
    replicas_here: int = (
        1  # this many divide the machine's cores and GPUs, and each takes the part at its index
    )
    memory_share: float = 1.0  # of the free memory, for weights and the KV pool
    most_threads: int | None = None  # unless `threads` is set
    busy_file: str | None = None  # where the workers of several models say which of them have work
    busy_slot: int = 0  # this worker's byte in it
    is_restart: bool = False
    image_tiling: ImageFormat | None = None  # of the worker that this one replaces
    tokenizer_files: dict[str, bytes] = {}  # for a restart: by name, as they were when the server started
