"""What the routes for embeddings and scores share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from tokenloom._api.bodies import Routed
from tokenloom._api.service import check_batch_size
from tokenloom._frontend.pooling.inputs import Input
from tokenloom._frontend.pooling.vectors import PoolingCall
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta, batch_rids
from tokenloom._protocol.pooling import Task

Inputs = str | list[str | int | list[int]]
"""A text, token ids, or a batch of either."""


class PoolingOptions(Routed, kw_only=True):
    truncate: bool = False
    prompt_name: str | None = None
    rid: str | list[str] | None = None
    priority: int = 0
    lora_path: str | None = None

    ignored: ClassVar[frozenset[str]] = Routed.ignored | {"user"}

    def to_call(
        self, inputs: Sequence[Input], task: Task | None, dimensions: int | None = None
    ) -> PoolingCall:
        return PoolingCall(
            inputs=list(inputs),
            task=task,
            truncate=self.truncate,
            dimensions=dimensions,
            prompt_name=self.prompt_name,
            rids=None if self.rid is None else batch_rids(self.rid, len(inputs)),
            priority=self.priority,
            lora_path=self.lora_path,
            routed_dp_rank=self.replica,
        )


class InputUsage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, results: Sequence[Delta]) -> "InputUsage":
        count = sum(len(result.prompt_ids) for result in results)
        return cls(count, count)


class InputInfo(msgspec.Struct, omit_defaults=True):
    id: str
    prompt_tokens: int
    cached_tokens: int
    weight_version: str
    dp_rank: int | None = None

    @classmethod
    def of(cls, result: Delta) -> "InputInfo":
        return cls(
            result.rid, len(result.prompt_ids), result.cached_tokens, result.weight_version, result.dp_rank
        )


def split_batch(given: str | list[Any], param: str) -> tuple[list[str | list[int]], bool]:
    """The inputs, and whether they came as a batch."""
    if isinstance(given, str):
        return [given], False
    kinds = set(map(type, given))
    if kinds == {int}:
        return [given], False
    if len(kinds) > 1:
        raise RequestError(f"{param} must hold only texts, only token ids or only lists of ids.", param=param)
    check_batch_size(len(given), param)
    return given, True
