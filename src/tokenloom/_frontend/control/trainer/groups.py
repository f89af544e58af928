"""The trainers' groups that this engine is in. What they send takes the path of any tensors from memory."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from tokenloom._frontend.control.calls import SLOW_SECONDS
from tokenloom._frontend.control.tensor_staging import RawTensor
from tokenloom._frontend.control.trainer.messages import Broadcast, Join
from tokenloom._frontend.control.weight_updates import WeightUpdates
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError

if TYPE_CHECKING:
    from tokenloom._frontend.control.trainer.receivers import Receivers

DEFAULT_GROUP = "weight_update_group"
DEFAULT_SECONDS = 300.0

_DTYPES = {"float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2), "int64": ("I64", 8)}
_MOST_GROUPS = 16
_MOST_RANKS = 1 << 16
_MOST_NAME_CHARACTERS = 256
_MOST_AXES = 8
_MOST_TENSOR_BYTES = 1 << 36


class _Announced(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int


class TrainerGroups:
    """The workers take no part, so they go on serving while a trainer is awaited, and may restart."""

    def __init__(self, config: EngineConfig, weights: WeightUpdates) -> None:
        self._config, self._weights = config, weights
        self._groups: dict[str, Receivers] = {}

    @property
    def is_joined(self) -> bool:
        return any(not group.is_closed for group in self._groups.values())

    async def join(self, join: Join) -> None:
        """`join.rank` is the first of this engine's. Returns once the whole group has come."""
        from tokenloom._frontend.control.trainer.receivers import Receivers

        count = self._config.dp_size * self._config.tp_size
        self._check(join, count)
        self._groups = {name: group for name, group in self._groups.items() if not group.is_closed}
        if join.group_name in self._groups:
            raise RequestError(f"Group {join.group_name} exists; destroy it first.", 409, "group_name")
        if len(self._groups) >= _MOST_GROUPS:
            raise RequestError(f"An engine is in {_MOST_GROUPS} groups at most; destroy one first.", 409)
        self._groups[join.group_name] = group = Receivers(join, count)
        await asyncio.to_thread(group.join)

    async def update(
        self,
        names: Sequence[str],
        dtypes: Sequence[str],
        shapes: Sequence[Sequence[int]],
        group_name: str,
        load_format: str | None,
        version: str | None,
        abort: bool,
    ) -> int:
        """Calls `WeightUpdates.from_tensors` with the tensors that rank 0 broadcasts in this order."""
        if load_format not in (None, "flattened_bucket"):
            raise RequestError("load_format must be flattened_bucket or absent.", param="load_format")
        announced, group = _announce(names, dtypes, shapes), self._find(group_name)
        if not group.has_joined:
            raise RequestError(f"Group {group_name} is still waiting for its ranks.", 409, "group_name")
        return await self._weights.from_tensors(_tensors(group, announced, bool(load_format)), version, abort)

    async def destroy(self, group_name: str) -> None:
        await asyncio.to_thread(self._find(group_name).close)

    def close(self) -> None:
        for group in self._groups.values():
            group.close()

    def _find(self, name: str) -> "Receivers":
        group = self._groups.get(name)
        if group is None or group.is_closed:
            message = f"There is no group {name!r:.300}; call init_weights_update_group first."
            raise RequestError(message, param="group_name")
        return group

    def _check(self, join: Join, count: int) -> None:
        for param, text in (("master_address", join.address), ("group_name", join.group_name)):
            if not (0 < len(text) <= _MOST_NAME_CHARACTERS and text.isprintable()):
                message = f"{param} must be 1 to {_MOST_NAME_CHARACTERS} printable characters."
                raise RequestError(message, param=param)
        limits = (
            ("master_port", join.port, 1, 65535),
            ("rank_offset", join.rank, 1, _MOST_RANKS - count),  # the trainer is rank 0
            ("world_size", join.world_size, join.rank + count, _MOST_RANKS),
            ("timeout", join.seconds, 1, SLOW_SECONDS),
        )
        for param, value, least, most in limits:
            if not least <= value <= most:
                raise RequestError(f"{param} must be from {least} to {most:g}.", param=param)
        if join.backend not in ("gloo", "nccl"):
            raise RequestError("backend must be gloo or nccl.", param="backend")
        if join.backend == "nccl" and (self._config.device == "cpu" or self._config.ray_address is not None):
            message = "backend nccl needs the model on this machine's GPUs; use gloo."
            raise RequestError(message, param="backend")
        if find_spec("torch") is None:
            raise RequestError("A weight update group needs torch: pip install 'tokenloom[torch]'.")


def _announce(
    names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Sequence[int]]
) -> list[_Announced]:
    if not 0 < len(names) == len(set(names)) == len(dtypes) == len(shapes):
        raise RequestError("names, dtypes and shapes must describe the same tensors, each once.")
    announced = []
    for name, spelled, shape in zip(names, dtypes, shapes, strict=True):
        if (dtype := spelled.removeprefix("torch.")) not in _DTYPES:
            raise RequestError(
                f"Tensor {name} is {spelled}, not float32, float16 or bfloat16.", param="dtypes"
            )
        is_valid = len(shape) <= _MOST_AXES and min(shape, default=1) > 0
        if not is_valid or (size := math.prod(shape) * _DTYPES[dtype][1]) > _MOST_TENSOR_BYTES:
            raise RequestError(f"Tensor {name} has an impossible shape.", param="shapes")
        announced.append(_Announced(name, dtype, tuple(shape), size))
    return announced


def _tensors(group: "Receivers", announced: list[_Announced], is_flat: bool) -> Iterator[RawTensor]:
    sizes = [tensor.size for tensor in announced]
    if is_flat:
        [bucket] = group.receive([Broadcast("uint8", (sum(sizes),))], [sum(sizes)])
        end = 0
        contents = iter([bucket[end : (end := end + size)] for size in sizes])
    else:
        contents = group.receive([Broadcast(tensor.dtype, tensor.shape) for tensor in announced], sizes)
    for tensor, data in zip(announced, contents, strict=True):
        yield RawTensor(tensor.name, _DTYPES[tensor.dtype][0], tensor.shape, data)
