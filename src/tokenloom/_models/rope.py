"""Rotary position frequencies, from a config in either spelling that transformers has used."""

import math
from typing import Annotated, Any

import msgspec

from tokenloom._protocol.errors import StartupError

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class _Rope(msgspec.Struct):
    rope_theta: _Positive = 10000.0
    partial_rotary_factor: float = 1.0
    factor: _Positive = 1.0
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    original_max_position_embeddings: _Positive = 8192


def rope_frequencies(config: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    nested = msgspec.convert(
        config.get("rope_scaling") or config.get("rope_parameters") or {}, dict[str, Any]
    )
    settings = {name: value for name, value in (config | nested).items() if value is not None}
    rope = msgspec.convert(settings, _Rope)
    if rope.partial_rotary_factor != 1:
        raise StartupError("partial_rotary_factor in config.json is not supported.")
    plain = [rope.rope_theta ** (-index / head_dim) for index in range(0, head_dim, 2)]
    match kind := nested.get("rope_type") or nested.get("type") or "default":
        case "default":
            return tuple(plain)
        case "linear":
            return tuple(frequency / rope.factor for frequency in plain)
        case "llama3":
            return tuple(_llama3(frequency, rope) for frequency in plain)
    raise StartupError(f"Rope scaling of type {kind!r} is not supported; default, linear and llama3 are.")


def _llama3(frequency: float, rope: _Rope) -> float:
    """Slow the frequencies that turn only a few times in the original context, and keep the fast ones."""
    turns = rope.original_max_position_embeddings * frequency / math.tau
    if turns >= rope.high_freq_factor:
        return frequency
    if turns <= rope.low_freq_factor:
        return frequency / rope.factor
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return frequency * (kept + (1 - kept) / rope.factor)
