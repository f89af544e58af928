"""The engine's settings as every process holds them. They are declared in `settings.py`."""

from functools import reduce
from operator import or_
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import msgspec

from tokenloom._protocol.settings import FLAGS, Settings
from tokenloom._protocol.settings import Quantization as Quantization

PAGE_TOKENS = 32
"""Tokens in one KV page: the width of the kernels' weight panel, so keys are multiplied as weights are."""


def _field(name: str, kind: Any) -> Any:
    if name not in FLAGS:
        return name, kind
    if bounds := FLAGS[name].bounds:
        meta = msgspec.Meta(**bounds)
        kind = reduce(
            or_, [one if one is NoneType else Annotated[one, meta] for one in get_args(kind) or [kind]]
        )
    return name, kind, FLAGS[name].default


if TYPE_CHECKING:
    _Fields = Settings
else:
    _Fields = msgspec.defstruct(
        "_Fields", [_field(*each) for each in Settings.__annotations__.items()], frozen=True, kw_only=True
    )


class EngineConfig(_Fields, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def public_settings(self) -> dict[str, Any]:
        """For whatever is shown or saved."""
        return {name: getattr(self, name) for name in self.__struct_fields__ if name != "cluster_secret"}

    @property
    def precision(self) -> str:
        return self.quantization or ("checkpoint precision" if self.dtype == "auto" else self.dtype)

    @property
    def kv_format(self) -> Literal["bfloat16", "int8"]:
        """`kv_cache_dtype` in one spelling."""
        return "int8" if self.kv_cache_dtype == "int8" else "bfloat16"
