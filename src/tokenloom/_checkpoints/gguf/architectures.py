"""Gives a GGUF file's tensors transformers' names, and makes a config.json of its metadata.

An architecture is one entry of `DECODERS` or `ENCODERS`: its `model_type`, transformers' name for each of
its tensors, and the lines of config.json that are its own.
"""

import re

from tokenloom._checkpoints.gguf.conventions import (
    POOLING_MODES,
    ROPE_TENSORS,
    Architecture,
    Keys,
    Settings,
    row_count,
)
from tokenloom._checkpoints.gguf.decoders import DECODERS
from tokenloom._checkpoints.gguf.encoders import DISTILBERT, ENCODERS
from tokenloom._checkpoints.gguf.model import GgufModel
from tokenloom._checkpoints.gguf.qwen4 import QWEN4
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import FAMILIES

_ARCHITECTURES = DECODERS | QWEN4 | ENCODERS  # by `general.architecture`
_TENSOR = re.compile(r"(?:blk\.(0|[1-9]\d{0,8})\.)?(.+?)(?:\.(weight|bias|scale|input_scale))?", re.ASCII)
_NO_POOLING, _RANKING = 0, 4


def architecture_of(model: GgufModel) -> Architecture:
    name = model.get("general.architecture", str)
    if model.get("general.type", str, "model") == "adapter":
        raise StartupError(f"{model.path} is an adapter, not a model; adapters are read in PEFT's format.")
    if name not in _ARCHITECTURES:
        raise StartupError(
            f"The architecture {name[:80]!r} of {model.path} is not supported; tokenloom reads GGUF files of "
            f"{', '.join(_ARCHITECTURES)}."
        )
    if name == "bert" and "token_types.weight" not in model.tensors:  # nothing else tells DistilBERT apart
        return DISTILBERT
    return _ARCHITECTURES[name]


def tensor_names(model: GgufModel) -> dict[str, str]:
    """transformers' name for each tensor. Refuses one that the family has no place for."""
    architecture, keys, names = architecture_of(model), Keys(model), {}
    layers, blocks = keys.layer_count, keys("block_count")
    for name in model.tensors:
        if name in ROPE_TENSORS:
            continue
        layer, stem, kind = parts.groups() if (parts := _TENSOR.fullmatch(name)) else (None, "", "")
        stem, index = stem if layer is None else f"blk.{stem}", int(layer or 0)
        whole = architecture.names.get(f"{stem}.{kind}")
        ours = whole or architecture.names.get(stem)
        if kind == "bias" and not (whole or architecture.takes_bias(stem.removeprefix("blk."))):
            ours = None
        if ours and index < blocks and (layer is not None or "{layer}" not in ours):
            if whole or kind not in ("scale", "input_scale"):  # the second is for GPUs that round the inputs
                if index >= layers:
                    ours, index = ours.replace("model.layers.", "mtp.layers."), index - layers
                names[name] = ours.replace("{layer}", str(index)) + (f".{kind}" if kind and not whole else "")
                continue
            weight = model.tensors.get(f"{name.removesuffix(kind)}weight")
            if weight and weight.type.name == "NVFP4":
                continue
        raise StartupError(
            f"{model.path} has the tensor {name!r}, which is not supported in a {architecture.model_type} "
            f"model of {layers} layers."
        )
    return names


def head_counts(model: GgufModel) -> dict[str, int]:
    """By the name of the projection."""
    keys = Keys(model)
    return {"attn_q": keys("attention.head_count"), "attn_k": keys.kv_heads()}


def pooling_mode(model: GgufModel) -> str | None:
    """As sentence-transformers names it."""
    kind = Keys(model)("pooling_type", int, _NO_POOLING)
    if kind not in (_NO_POOLING, _RANKING, *POOLING_MODES):
        raise StartupError(f"The pooling_type {kind} of {model.path} is not supported.")
    return None if "cls.output.weight" in model.tensors else POOLING_MODES.get(kind)


def config_of(model: GgufModel) -> Settings:
    """config.json, but for its special tokens."""
    architecture, keys = architecture_of(model), Keys(model)
    kind, own = architecture.model_type, architecture.settings(keys)
    settings = {
        "model_type": kind,
        "architectures": [FAMILIES[kind].architecture or f"{kind.capitalize()}Model"],
        "vocab_size": row_count(model, "token_embd.weight"),
        "hidden_size": keys("embedding_length"),
        "intermediate_size": own.get("intermediate_size") or keys("feed_forward_length"),
        "num_hidden_layers": keys.layer_count,
        "num_attention_heads": keys("attention.head_count"),
        "max_position_embeddings": keys("context_length"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }
    if keys.has_tensor("cls.output.weight"):
        settings["architectures"] = [f"{kind.capitalize()}ForSequenceClassification"]
        settings["num_labels"] = row_count(model, "cls.output.weight")
        settings["id2label"] = dict(enumerate(keys("classifier.output_labels", list[str], [])))
    return settings | own
