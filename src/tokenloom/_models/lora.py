"""Turns a PEFT LoRA adapter into low-rank updates of a model's projections."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from tokenloom._backends.runner import LowRank
from tokenloom._checkpoints.checkpoint import floats_in
from tokenloom._checkpoints.weights import places_in_whole, whole_of
from tokenloom._graph.weights import Floats
from tokenloom._models.lora_patterns import values_by_module
from tokenloom._protocol.errors import RequestError, StartupError

_Rank = Annotated[int, msgspec.Meta(gt=0)]

_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# Others, such as PiSSA's, also change the base weights, and the adapter is of no use without that change.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# An adapter and a checkpoint may each have been saved from the bare model or from one around it.
_WRAPPERS = re.compile(r"^(?:(?:model|transformer|language_model|text_model|bert|roberta|distilbert)\.)*")
# Targets such as `dense` and `q_proj` also match in these, which training on text leaves at zero.
_OFTEN_UNTRAINED = (
    "pooler.",
    "vision_model.",
    "vision_tower.",
    "visual.",
    "vision_embedder.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
    "connector.",
    "multi_modal_projector.",
)


class _Config(msgspec.Struct):
    """`fan_in_fan_out` and the choice of targets need no reading: the tensors look the same, and say."""

    peft_type: str = "LORA"
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True


def read_adapter(
    config_text: str, weights: bytes, targets: Mapping[str, tuple[int, int]], max_rank: int | None
) -> dict[str, LowRank]:
    """`targets` has the outputs and inputs of each projection. Raises `RequestError`."""
    config = _read_config(config_text)
    parts: dict[str, list[str]] = defaultdict(list)
    for name in targets:
        parts[_WRAPPERS.sub("", whole_of(name))].append(name)

    factors = _read_factors(weights)
    ranks = values_by_module(factors, config.rank_pattern)
    alphas = values_by_module(factors, config.alpha_pattern)
    deltas = {}
    for module, (down, up) in factors.items():
        bare_name = _WRAPPERS.sub("", module)
        if bare_name.startswith(_OFTEN_UNTRAINED) and not up.any():
            continue
        own_parts = parts.get(bare_name)
        if not own_parts:
            raise RequestError(f"The adapter changes {module}, which this model lacks or cannot adapt.")
        rank = ranks.get(module, config.r)
        if max_rank is not None and rank > max_rank:
            raise RequestError(f"The adapter has rank {rank}, above --max-lora-rank {max_rank}.")
        outputs, inputs = sum(targets[name][0] for name in own_parts), targets[own_parts[0]][1]
        if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise RequestError(
                f"The adapter's matrices for {module} have the shapes {down.shape} and {up.shape}, but at "
                f"rank {rank} this model needs {(rank, inputs)} and {(outputs, rank)}."
            )
        alpha = alphas.get(module, config.lora_alpha)
        with np.errstate(all="ignore"):
            up = up * np.float32(alpha / (math.sqrt(rank) if config.use_rslora else rank))
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise RequestError(f"The adapter's matrices for {module} hold a NaN or an infinity.")
        for name in own_parts:
            deltas[name] = LowRank(down, up[places_in_whole(name, targets[name][0])])
    if not deltas:
        raise RequestError("The adapter changes none of the projections that this model can adapt.")
    return deltas


def _read_config(text: str) -> _Config:
    try:
        settings = msgspec.convert(json.loads(text), dict[str, Any])
        config = msgspec.convert(settings, _Config)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"adapter_config.json is not valid: {error}.") from None
    refused = [name for name in _UNSUPPORTED if settings.get(name)]
    for name, allowed in (
        ("peft_type", ("LORA",)),
        ("bias", ("none",)),
        ("init_lora_weights", _PLAIN_STARTS),
    ):
        if getattr(config, name) not in allowed:
            refused.append(f"{name} {settings[name]!r}")
    if refused:
        raise RequestError(f"adapter_config.json sets {refused[0]}, which is not supported.")
    return config


def _read_factors(weights: bytes) -> dict[str, tuple[Floats, Floats]]:
    try:
        tensors = floats_in(weights, "adapter_model.safetensors")
    except StartupError as error:
        raise RequestError(str(error)) from None
    found: dict[str, dict[str, Floats]] = defaultdict(dict)
    for name, values in tensors.items():
        if not (factor := _FACTOR.fullmatch(name)):
            raise RequestError(
                f"The adapter has the tensor {name}, but only lora_A and lora_B of the layers' "
                "projections are supported."
            )
        found[factor[1]][factor[2]] = values
    if not found:
        raise RequestError("adapter_model.safetensors holds no tensors.")
    for module, pair in found.items():
        if len(pair) < 2:
            raise RequestError(f"The adapter has only one of lora_A and lora_B for {module}.")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}
