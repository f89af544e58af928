"""SmolVLM's vision tower, which the converter writes to an `mmproj` file beside the text model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from tokenloom._checkpoints.gguf.model import SPLIT_ENDING, GgufModel, open_gguf
from tokenloom._checkpoints.gguf.tokenizer import Vocabulary
from tokenloom._protocol.errors import StartupError

_TOWER = "model.vision_model"
SIGLIP_NAMES = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}
SIGLIP_LAYER = {f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")} | {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
}
_NAMES = {theirs: f"{_TOWER}.{ours}" for theirs, ours in SIGLIP_NAMES.items()} | {
    "mm.model.fc": "model.connector.modality_projection.proj"
}
_SETTINGS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "image_size": "image_size",
    "patch_size": "patch_size",
}


def may_see(model: GgufModel) -> bool:
    """Nothing but its vocabulary tells SmolVLM's text model from any other Llama."""
    is_llama = model.get("general.architecture", str) == "llama"
    return is_llama and {"<image>", "<fake_token_around_image>"} <= Vocabulary(model).added_ids().keys()


def projector_name(name: str, neighbours: Iterable[str]) -> str | None:
    """For NAME-Q8_0.gguf it is mmproj-NAME-Q8_0.gguf, or else that name with another type."""
    stem = PurePosixPath(SPLIT_ENDING.sub("", name)).stem
    pattern = rf"mmproj-{re.escape(re.sub(r'[-.][A-Za-z0-9_]+$', '', stem))}([-.]\w+)?\.gguf"
    fitting = sorted(each for each in neighbours if re.fullmatch(pattern, each))
    return min(fitting, key=lambda each: each != f"mmproj-{stem}.gguf", default=None)


def open_projector(model: GgufModel) -> GgufModel | None:
    folder = model.path.parent
    name = projector_name(model.path.name, (path.name for path in folder.glob("mmproj-*.gguf")))
    return open_gguf(folder / name) if name and may_see(model) else None


def projector_names(projector: GgufModel) -> dict[str, str]:
    """transformers' name for each tensor."""
    if (kind := projector.get("clip.projector_type", str, "none")) != "idefics3":
        raise StartupError(f"The projector_type {kind[:80]!r} of {projector.path} is not supported.")
    layers, layer_names = f"{_TOWER}.encoder.layers", SIGLIP_LAYER | mlp_names(projector)
    return {name: renamed(projector, name, _NAMES, layers, layer_names) for name in projector.tensors}


def renamed(
    projector: GgufModel, name: str, names: dict[str, str], layers: str, layer_names: dict[str, str]
) -> str:
    """transformers' name for one tensor. An ending such as `.weight` is carried over."""
    stem, _, ending = name.rpartition(".")
    if stem in names:
        return f"{names[stem]}.{ending}"
    layer = re.fullmatch(r"v\.blk\.([0-9]+)\.(\w+)", stem)
    if layer and layer[2] in layer_names:
        return f"{layers}.{layer[1]}.{layer_names[layer[2]]}.{ending}"
    raise StartupError(f"{projector.path} has the tensor {name!r}, which is not supported.")


def vision_files(text: dict[str, Any], image_token: int, projector: GgufModel) -> dict[str, dict[str, Any]]:
    """`text` is the text model's config.json."""

    def get(key: str, kind: Any = int, *default: Any) -> Any:
        return projector.get(f"clip.vision.{key}", kind, *default)

    tower = siglip_of(projector)
    return {
        "config.json": {
            "model_type": "idefics3",
            "architectures": ["Idefics3ForConditionalGeneration"],
            "text_config": text,
            "vision_config": tower,
            "image_token_id": image_token,
            "scale_factor": get("projector.scale_factor"),
            "tie_word_embeddings": text["tie_word_embeddings"],
        },
        "preprocessor_config.json": {
            "size": {"longest_edge": get("preproc_image_size", int, 4 * tower["image_size"])},
            "max_image_size": {"longest_edge": tower["image_size"]},
            "image_mean": get("image_mean", list[float]),
            "image_std": get("image_std", list[float]),
        },
    }


def siglip_of(projector: GgufModel) -> dict[str, Any]:
    """Its vision_config."""
    first = next(iter(mlp_names(projector)))
    return {name: projector.get(f"clip.vision.{key}", int) for name, key in _SETTINGS.items()} | {
        "intermediate_size": projector.shape(f"v.blk.0.{first}.weight")[0],
        "layer_norm_eps": projector.get("clip.vision.attention.layer_norm_epsilon", float),
    }


def mlp_names(projector: GgufModel) -> dict[str, str]:
    """Of SigLIP's first matrix and its second. Early converters had them the wrong way round."""
    shape = projector.shape("v.blk.0.ffn_up.weight")
    first, second = ("ffn_down", "ffn_up") if shape[0] < shape[-1] else ("ffn_up", "ffn_down")
    return {first: "mlp.fc1", second: "mlp.fc2"}
