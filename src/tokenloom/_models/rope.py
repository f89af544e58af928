"""Rotary position frequencies, from a config in either spelling that transformers has used."""

import math
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from tokenloom._graph.ops import Rope
from tokenloom._protocol.errors import StartupError

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Length = Annotated[float, msgspec.Meta(gt=1)]
_Sections = Annotated[list[int], msgspec.Meta(min_length=3)]

_SHARED_WITH_CONFIG = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
# These would change the rotation in ways that are not implemented.
_UNSUPPORTED = ("mrope_section", "short_mscale", "long_mscale", "full_attention")


class RopeSettings(msgspec.Struct):
    max_position_embeddings: _Length
    rope_type: str = "default"
    rope_theta: _Length = 10000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: _Positive | None = None
    original_max_position_embeddings: _Length | None = None
    attention_factor: _Positive | None = None
    # It multiplies YaRN's own factor, as in vLLM and SGLang. transformers ignores it.
    attn_factor: _Positive = 1.0
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    mscale: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    truncate: bool = True
    short_factor: list[_Positive] = []

    @property
    def original_length(self) -> float:
        return self.original_max_position_embeddings or self.max_position_embeddings

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_length

    @property
    def positions(self) -> int:
        """How many positions the rope serves."""
        if self.rope_type == "longrope":
            # Beyond this, a token's rotation would depend on the length that its sequence goes on to reach.
            return int(min(self.original_length, self.max_position_embeddings))
        if self.rope_type == "yarn":  # model cards say to add YaRN and leave max_position_embeddings alone
            return int(max(self.original_length * self.stretch, self.max_position_embeddings))
        return int(self.max_position_embeddings)

    def rope(self, head_dim: int) -> Rope:
        dim = head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)
        if dim % 2 or not dim:
            raise StartupError(f"partial_rotary_factor leaves {dim} dimensions, which do not form pairs.")
        if self.attn_factor != 1 and self.rope_type != "yarn":
            raise StartupError(
                "attn_factor among the rope settings in config.json is supported only with yarn."
            )
        plain = [self.rope_theta ** (-index / dim) for index in range(0, dim, 2)]
        match self.rope_type:
            case "default":
                return Rope(tuple(plain))
            case "linear":
                return Rope(tuple(frequency / self.stretch for frequency in plain))
            case "proportional":  # the whole head's frequencies, of which the slowest stand still
                turning = int(self.partial_rotary_factor * dim // 2)
                slowed = [frequency / (self.factor or 1) for frequency in plain[:turning]]
                return Rope((*slowed, *[0.0] * (len(plain) - turning)))
            case "llama3":
                return Rope(tuple(map(self._llama3, plain)))
            case "yarn":
                return self._yarn(plain)
            case "longrope":
                return self._longrope(plain)
        raise StartupError(
            f"Rope scaling of type {self.rope_type!r} is not supported; "
            "default, linear, proportional, llama3, yarn and longrope are."
        )

    def _blend(self, frequency: float, kept: float) -> float:
        return frequency * (kept + (1 - kept) / self.stretch)

    def _llama3(self, frequency: float) -> float:
        """Slow the frequencies that turn only a few times in the original context, and keep the fast ones."""
        turns = self.original_length * frequency / math.tau
        low, high = self.low_freq_factor, self.high_freq_factor
        if turns >= high:
            return frequency
        return (
            frequency / self.stretch if turns <= low else self._blend(frequency, (turns - low) / (high - low))
        )

    def _yarn(self, plain: list[float]) -> Rope:
        """As llama3, but the blend is linear in the pair's index, and the scores are sharpened."""
        first, last = (
            len(plain) * math.log(self.original_length / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(plain) - 1)
        slowed = (min(max((index - first) / (last - first or 0.001), 0), 1) for index in range(len(plain)))
        growth = 0.1 * math.log(max(self.stretch, 1))
        scale = 1 + growth
        if self.mscale and self.mscale_all_dim:
            scale = (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        blended = (self._blend(frequency, 1 - share) for frequency, share in zip(plain, slowed, strict=True))
        return Rope(tuple(blended), self.attention_factor or scale * self.attn_factor)

    def _longrope(self, plain: list[float]) -> Rope:
        if len(self.short_factor) != len(plain):
            raise StartupError(f"longrope needs a short_factor of {len(plain)} numbers in config.json.")
        scale = math.sqrt(1 + math.log(max(self.stretch, 1), self.original_length))
        slowed = (frequency / factor for frequency, factor in zip(plain, self.short_factor, strict=True))
        return Rope(tuple(slowed), self.attention_factor or scale)


def read_rope(config: dict[str, Any]) -> RopeSettings:
    scaling, parameters = (
        msgspec.convert(config.get(name) or {}, dict[str, Any])
        for name in ("rope_scaling", "rope_parameters")
    )
    nested = scaling or parameters
    for name in _UNSUPPORTED:
        if name in nested:
            raise StartupError(f"{name} among the rope settings in config.json is not supported.")
    layers = (
        {name: config.get(name) for name in _SHARED_WITH_CONFIG},
        # Where rope_scaling was added to a config of transformers 5, the base is still in rope_parameters.
        {name: parameters.get(name) for name in _SHARED_WITH_CONFIG},
        {"rope_type": nested.get("type")},
        nested,
        {"original_max_position_embeddings": config.get("original_max_position_embeddings")},
    )
    merged = {name: value for layer in layers for name, value in layer.items() if value is not None}
    return msgspec.convert(merged, RopeSettings)


def read_text_rope(config: dict[str, Any]) -> RopeSettings:
    """A text token has the same position on all three of M-RoPE's axes, so their sections do not matter."""
    plain = {}
    for name in "rope_scaling", "rope_parameters":
        given = msgspec.convert(config.get(name) or {}, dict[str, Any])
        plain[name] = {key: value for key, value in given.items() if key != "mrope_section"}
    return read_rope(config | plain)


def with_axes(rope: Rope, config: dict[str, Any], usual_sections: list[int]) -> Rope:
    """Interleaved M-RoPE: an image's time, line and column take turns, each for as long as its section."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    sections = msgspec.convert(given.get("mrope_section") or usual_sections, _Sections)
    indices = range(len(rope.frequencies))
    return replace(rope, axes=tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in indices))


def read_layer_rope(config: dict[str, Any], layer_type: str) -> RopeSettings:
    """For a family whose rope_parameters have an entry for each type of layer."""
    entries = msgspec.convert(config["rope_parameters"], dict[str, Any])
    if config.get("rope_scaling") or not entries.get(layer_type):
        raise StartupError(
            f"config.json must give the rope of {layer_type} in rope_parameters, and have no rope_scaling."
        )
    rope = read_rope(config | {"rope_parameters": entries[layer_type]})
    if rope.partial_rotary_factor != 1 and rope.rope_type != "proportional":
        raise StartupError("partial_rotary_factor in config.json is supported only with a proportional rope.")
    return rope
