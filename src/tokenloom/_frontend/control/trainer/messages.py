"""What a receiver is told, a line of JSON each. It answers with a line that is empty or names a problem."""

import msgspec


class Join(msgspec.Struct, frozen=True):
    address: str
    port: int
    rank: int
    world_size: int
    group_name: str
    backend: str
    seconds: float
    index: int = 0  # among this engine's ranks; receiver 0 sends each broadcast's bytes after its answer


class Broadcast(msgspec.Struct, frozen=True):
    dtype: str  # as torch spells it
    shape: tuple[int, ...]
