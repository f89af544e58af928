"""What the routes for embeddings and scores share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import UNSET, UnsetType

from tokenloom._api.bodies import Routed
from tokenloom._api.service import check_batch_size
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.pooling.inputs import Input
from tokenloom._frontend.pooling.vectors import PoolingCall
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta, batch_rids
from tokenloom._protocol.pooling import Task

Inputs = str | list[str | int | list[int]]
"""A text, token ids, or a batch of either."""


class PoolingOptions(Routed, kw_only=True):
    truncate: Annotated[bool, msgspec.Meta(extra_json_schema={"default": False})] | UnsetType = UNSET
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None  # -1 is the model's limit
    prompt_name: str | None = None
    rid: str | list[str] | None = None
    priority: int = 0
    lora_path: str | None = None

    ignored: ClassVar[frozenset[str]] = Routed.ignored | {"user"}
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"add_special_tokens": (True,)}

    @classmethod
    def respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """NVIDIA's and Cohere's clients say where to cut."""
        side = fields.get("truncate")
        return fields | {"truncate": side == "END"} if side in ("END", "NONE") else fields

    def to_call(
        self, frontend: Frontend, inputs: Sequence[Input], task: Task | None, dimensions: int | None = None
    ) -> PoolingCall:
        count = self.truncate_prompt_tokens
        if count == 0:
            message = "truncate_prompt_tokens must be -1 or at least 1."
            raise RequestError(message, param="truncate_prompt_tokens")
        truncate = frontend.config.truncate_inputs if self.truncate is UNSET else self.truncate
        return PoolingCall(
            inputs=list(inputs),
            task=task,
            truncate=truncate or count is not None,
            max_tokens=None if count == -1 else count,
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
    system_fingerprint: str = ""

    @classmethod
    def of(cls, result: Delta) -> "InputInfo":
        return cls(
            result.rid,
            len(result.prompt_ids),
            result.cached_tokens,
            result.weight_version,
            result.dp_rank,
            result.fingerprint,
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
