"""The towers of Qwen and Gemma in `mmproj` files, as the settings and tensors of their checkpoints.

Unlike SmolVLM's, these change nothing of the text model, which is served with or without them.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.gguf.conventions import Count, Positive, Settings
from tokenloom._checkpoints.gguf.model import GgufModel, open_gguf
from tokenloom._checkpoints.gguf.projector import (
    SIGLIP_LAYER,
    SIGLIP_NAMES,
    mlp_names,
    projector_name,
    renamed,
    siglip_of,
)
from tokenloom._checkpoints.gguf.tokenizer import Vocabulary
from tokenloom._checkpoints.gguf.widening import wider_dtype
from tokenloom._checkpoints.tensor import Tensor
from tokenloom._graph.weights import Dtype, is_float, to_float32
from tokenloom._protocol.errors import StartupError

_Tensors = dict[str, Tensor]

USUAL_NAMES = ("mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-model-f16.gguf")
_UNNAMED = re.compile(r"mmproj(-model)?([-.](B?F16|F32|Q8_0))?\.gguf", re.IGNORECASE)
_KINDS = dict.fromkeys(("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"), ("qwen3vl_merger",)) | {
    "gemma3": ("gemma3",),
    "gemma4": ("gemma4v", "gemma4uv"),
}
_SOUND = ("a.", "mm.a.")
_GEMMA4_POOLING = 3  # the file does not say, and llama.cpp assumes it too


class FoundTower(NamedTuple):
    settings: Settings  # config.json, without the text model
    processor: Settings
    tensors: _Tensors


def may_have_tower(model: GgufModel) -> bool:
    return model.get("general.architecture", str) in _KINDS


def tower_name(name: str, neighbours: Iterable[str]) -> str | None:
    """The file that is named after the model, or else one that is named after none, as mmproj-F16.gguf is."""
    neighbours = sorted(neighbours)
    return projector_name(name, neighbours) or next(filter(_UNNAMED.fullmatch, neighbours), None)


def find_tower(path: Path, named: str | None) -> FoundTower | None:
    """For the model in `path`: the `named` file, or the one beside it."""
    beside = tower_name(path.name, (each.name for each in path.parent.glob("mmproj*.gguf")))
    if not (place := Path(named) if named else beside and path.with_name(beside)):
        return None
    model, file = open_gguf(path), open_gguf(place)
    kind = file.get("clip.vision.projector_type", str, file.get("clip.projector_type", str, "none"))
    architecture = model.get("general.architecture", str)
    if kind not in _KINDS.get(architecture, ()):
        raise StartupError(
            f"The projector_type {kind[:80]!r} of {place} does not suit a {architecture} model."
        )
    projector = _Projector(file, model)
    given, needed = projector.get("projection_dim"), model.get(f"{architecture}.embedding_length", Count)
    if given != needed:
        raise StartupError(f"{place} is for a model of width {given}, and this one's is {needed}.")
    found = _READERS[kind](projector)
    found.processor.update({name: projector.get(name, list[float]) for name in ("image_mean", "image_std")})
    return found


class _Projector:
    def __init__(self, file: GgufModel, model: GgufModel) -> None:
        self.file, self._model = file, model
        self.added_ids = Vocabulary(model).added_ids()

    def get(self, key: str, kind: Any = Count, *default: Any) -> Any:
        return self.file.get(f"clip.vision.{key}", kind, *default)

    def tokens(self, **texts: str) -> Settings:
        if missing := [text for text in texts.values() if text not in self.added_ids]:
            raise StartupError(f"{self._model.path} has no token {missing[0]}.")
        return {name: self.added_ids[text] for name, text in texts.items()}

    def tensors(
        self, names: dict[str, str], layers: str = "", layer_names: dict[str, str] | None = None
    ) -> _Tensors:
        """`names` may also list a tensor with its ending."""
        return {
            names.get(name) or renamed(self.file, name, names, layers, layer_names or {}): self._tensor(name)
            for name in self.file.tensors
            if not name.startswith(_SOUND)
        }

    def floats(self, name: str, *shape: int) -> Tensor:
        """One that the converter has changed, and never quantizes."""
        found, tensor = self.file.shape(name), self._tensor(name)
        if found != shape or not is_float(tensor.dtype):
            self.file.damaged(f"tensor {name} is not floating-point numbers of the shape {shape}")
        return tensor

    def _tensor(self, name: str) -> Tensor:
        entry, part = self.file.tensors[name], self.file.part_of[name]
        dtype = cast(Dtype, entry.type.name.lower())
        if wider_dtype(entry.type) or not (is_float(dtype) or len(entry.shape) == 2):
            raise StartupError(
                f"Tensor {name} in {part.path} is {entry.type.name}, which is not supported there."
            )
        return Tensor(part.path, entry.offset, entry.size, entry.shape, dtype, f"{part.stamp} {name}")


@dataclass(frozen=True)
class _Rearranged(Tensor):
    sources: tuple[Tensor, ...]
    change: Callable[..., NDArray[Any]]

    def read(self) -> NDArray[np.uint8]:
        values = [each.read().view("<u4" if each.dtype == "f32" else "<u2") for each in self.sources]
        changed = self.change(*(x.reshape(each.shape) for x, each in zip(values, self.sources, strict=True)))
        return np.ascontiguousarray(changed).reshape(self.row_count, -1).view(np.uint8)


def _rearranged(shape: tuple[int, ...], change: Callable[..., NDArray[Any]], *sources: Tensor) -> Tensor:
    """`change` is given each source's bits, in its shape."""
    first = sources[0]
    if any(each.dtype != first.dtype for each in sources):
        raise StartupError(f"{first.path} is damaged: the parts of a tensor differ in type.")
    return _Rearranged(
        first.path, first.offset, first.size, shape, first.dtype, first.identity, sources, change
    )


def _channels_last(projector: _Projector, name: str, edge: int, *outputs: int) -> Tensor:
    """Of a tensor whose inputs are a patch's samples, which the converter has sorted by channel."""
    shape = (*outputs, 3 * edge**2)
    stored = projector.floats(
        name, *((*outputs, 3, edge, edge) if len(projector.file.shape(name)) == 4 else shape)
    )
    return _rearranged(shape, lambda bits: bits.reshape(*outputs, 3, -1).swapaxes(-1, -2), stored)


def _qwen(projector: _Projector) -> FoundTower:
    get, place = projector.get, "model.visual"
    width, patch, merge = get("embedding_length"), get("patch_size"), get("spatial_merge_size", Count, 2)
    taps = [index for index, is_tap in enumerate(get("is_deepstack_layers", list[bool], [])) if is_tap]
    kernels, halves = f"{place}.patch_embed.proj.weight", ("v.patch_embd.weight", "v.patch_embd.weight.1")
    names = dict.fromkeys(halves, kernels) | {
        "v.patch_embd": f"{place}.patch_embed.proj",
        "v.position_embd": f"{place}.pos_embed",
        "v.post_ln": f"{place}.merger.norm",
        "mm.0": f"{place}.merger.linear_fc1",
        "mm.2": f"{place}.merger.linear_fc2",
    }
    for index, layer in enumerate(taps):
        for theirs, ours in ("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"):
            names[f"v.deepstack.{layer}.{theirs}"] = f"{place}.deepstack_merger_list.{index}.{ours}"
    layer_names = {
        "ln1": "norm1",
        "ln2": "norm2",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }
    tensors = projector.tensors(names, f"{place}.blocks", layer_names)
    frames = (projector.floats(name, width, 3, patch, patch) for name in halves)
    tensors[kernels] = _rearranged((width, 3, 2, patch, patch), lambda *bits: np.stack(bits, 2), *frames)
    tower = {
        "depth": get("block_count"),
        "hidden_size": width,
        "intermediate_size": get("feed_forward_length"),
        "num_heads": get("attention.head_count"),
        "patch_size": patch,
        "spatial_merge_size": merge,
        "num_position_embeddings": projector.file.shape("v.position_embd.weight")[0],
        "deepstack_visual_indexes": taps,
    }
    tokens = projector.tokens(
        image_token_id="<|image_pad|>",
        vision_start_token_id="<|vision_start|>",
        vision_end_token_id="<|vision_end|>",
    )
    cell = (patch * merge) ** 2  # the file has no limits, so these are the published ones
    processor = {
        "patch_size": patch,
        "merge_size": merge,
        "min_pixels": 64 * cell,
        "max_pixels": 16384 * cell,
    }
    return FoundTower(tokens | {"vision_config": tower}, processor, tensors)


def _gemma3(projector: _Projector) -> FoundTower:
    place, tower = "model.vision_tower", siglip_of(projector.file)
    projection, norm = (
        f"model.multi_modal_projector.mm_{name}"
        for name in ("input_projection_weight", "soft_emb_norm.weight")
    )
    names = {theirs: f"{place}.{ours}" for theirs, ours in SIGLIP_NAMES.items()}
    names |= {"mm.input_projection.weight": projection, "mm.soft_emb_norm.weight": norm}
    tensors = projector.tensors(names, f"{place}.encoder.layers", SIGLIP_LAYER | mlp_names(projector.file))
    shifted = projector.floats("mm.soft_emb_norm.weight", tower["hidden_size"])
    matrix = tensors.get(projection)
    if shifted.dtype != "f32" or not (matrix and is_float(matrix.dtype)):
        projector.file.damaged("its mm.soft_emb_norm or mm.input_projection is missing or rounded")
    tensors[norm] = _rearranged(shifted.shape, lambda _: to_float32(shifted) - np.float32(1), shifted)
    # Some files end before the images' own token. No embedding of it is ever read, so another does as well.
    filler = "<image_soft_token>" if "<image_soft_token>" in projector.added_ids else "<pad>"
    tokens = projector.tokens(
        boi_token_index="<start_of_image>", eoi_token_index="<end_of_image>", image_token_index=filler
    )
    edge = tower["image_size"]
    side = edge // max(tower["patch_size"], 1) // projector.get("projector.scale_factor", Count, 4)
    settings = tokens | {"vision_config": tower, "mm_tokens_per_image": side * side}
    return FoundTower(settings, {"size": {"width": edge, "height": edge}}, tensors)


def _gemma4(projector: _Projector) -> FoundTower:
    get, file, place = projector.get, projector.file, "model.vision_tower"
    kernels = f"{place}.patch_embedder.input_proj.weight"
    names = {
        "v.patch_embd.weight": kernels,
        "v.position_embd.weight": f"{place}.patch_embedder.position_embedding_table",
        "v.std_bias": f"{place}.std_bias",
        "v.std_scale": f"{place}.std_scale",
        "mm.input_projection": "model.embed_vision.embedding_projection",
    }
    layer_names = {
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        "attn_out": "self_attn.o_proj.linear",
        **{f"attn_{name}": f"self_attn.{name}_proj.linear" for name in "qkv"},
        **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
        **{f"ffn_{name}": f"mlp.{name}_proj.linear" for name in ("gate", "up", "down")},
    }
    tensors = projector.tensors(names, f"{place}.encoder.layers", layer_names)
    limits = [name for name in tensors if name.endswith(("_min", "_max")) and tensors[name].shape == (1,)]
    for name in limits:
        tensors[name.replace(".linear.", ".")] = replace(tensors.pop(name), shape=())
    width, dim = get("embedding_length"), file.shape("v.blk.0.attn_q_norm.weight")[0]
    tensors[kernels] = _channels_last(projector, "v.patch_embd.weight", get("patch_size"), width)
    tower = {
        "hidden_size": width,
        "intermediate_size": get("feed_forward_length"),
        "num_hidden_layers": get("block_count"),
        "num_attention_heads": get("attention.head_count"),
        "num_key_value_heads": file.shape("v.blk.0.attn_k.weight")[0] // dim,
        "head_dim": dim,
        "position_embedding_size": _position_count(file),
        "use_clipped_linears": bool(limits),
        "standardize": "v.std_bias" in file.tensors,
    }
    return _gemma4_found(projector, "gemma4", tower, tensors)


def _gemma4_unified(projector: _Projector) -> FoundTower:
    place, width = "model.vision_embedder", projector.get("embedding_length")
    names = {
        "v.patch_embd": f"{place}.patch_dense",
        "v.patch_norm.1": f"{place}.patch_ln1",
        "v.patch_norm.2": f"{place}.patch_ln2",
        "v.patch_norm.3": f"{place}.pos_norm",
        "v.position_embd.weight": f"{place}.pos_embedding",
        "mm.input_projection": "model.embed_vision.embedding_projection",
    }
    tensors, count = projector.tensors(names), _position_count(projector.file)
    edge = projector.get("patch_size") * projector.get("projector.scale_factor", Count, _GEMMA4_POOLING)
    tensors[f"{place}.patch_dense.weight"] = _channels_last(projector, "v.patch_embd.weight", edge, width)
    for part in "weight", "bias":
        tensors[f"{place}.patch_ln1.{part}"] = _channels_last(projector, f"v.patch_norm.1.{part}", edge)
    table = projector.floats("v.position_embd.weight", 2, count, width)
    tensors[f"{place}.pos_embedding"] = _rearranged(
        (count, 2, width), lambda bits: bits.swapaxes(0, 1), table
    )
    return _gemma4_found(
        projector, "gemma4_unified", {"mm_embed_dim": width, "mm_posemb_size": count}, tensors
    )


def _position_count(file: GgufModel) -> int:
    return file.shape("v.position_embd.weight")[-2:][0]


def _gemma4_found(projector: _Projector, model_type: str, tower: Settings, tensors: _Tensors) -> FoundTower:
    cells = {
        "patch_size": projector.get("patch_size"),
        "pooling_kernel_size": projector.get("projector.scale_factor", Count, _GEMMA4_POOLING),
    }
    tower = tower | cells | {"rms_norm_eps": projector.get("attention.layer_norm_epsilon", Positive)}
    tokens = projector.tokens(boi_token_id="<|image>", eoi_token_id="<image|>", image_token_id="<|image|>")
    settings = tokens | {"model_type": model_type, "vision_config": tower}
    return FoundTower(settings, cells | {"do_normalize": True}, tensors)


_READERS = {"qwen3vl_merger": _qwen, "gemma3": _gemma3, "gemma4v": _gemma4, "gemma4uv": _gemma4_unified}
