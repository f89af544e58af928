"""What llama.cpp's converter writes for the families of `tests/models/recent.py` and the newer encoders."""

import json
import re

import gguf
import numpy as np
from safetensors.torch import load_file

from tests.checkpoints.gguf.files import KEYS

_KEYS = KEYS | {
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "top_k_experts": "expert_used_count",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "conv_L_cache": "shortconv.l_cache",
    "num_dense_layers": "leading_dense_block_count",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "local_attention": "attention.sliding_window",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
_RENAMED = {  # before the gguf package is asked for a tensor's name
    r"language_model\.": "",
    r"^mtp\.layers\.0": "model.layers.3",  # which follows the model's three
    r"^mtp\.fc": "blk.3.nextn.eh_proj",
    r"^mtp\.pre_fc_norm_(.)[a-z]+": r"blk.3.nextn.\1norm",
    r"^mtp\.norm": "blk.3.nextn.shared_head_norm",
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.expert_bias$": ".expert_bias.bias",
    r"(layer_scalar|sinks|experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"^model\.(layers\.\d+\.feed_forward\.experts)": r"\1",
}


def contents(folder, architecture):
    config = json.loads((folder / "config.json").read_text())
    metadata = {key: config[name] for name, key in _KEYS.items() if config.get(name)}
    ropes = config["rope_parameters"]
    rope = ropes.get("full_attention", ropes)
    metadata |= {key: rope[name] for name, key in _ROPE_KEYS.items() if name in rope}
    metadata["rope.scaling.type"] = "yarn" if rope["rope_type"] == "yarn" else None
    metadata["rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")

    tensors, experts = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            name = expert[1] + expert[3]
            experts.setdefault(name, {})[int(expert[2])] = values
            values = np.stack([each for _, each in sorted(experts[name].items())])
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = values
    for prefix, change in _CHANGES.items():
        if architecture.startswith(prefix):
            change(config, metadata, tensors)

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, 8)
    tensors = {names.get_name(name, (".weight", ".bias")) or name: each for name, each in tensors.items()}
    metadata = {f"{architecture}.{key}": value for key, value in metadata.items()}
    return metadata | {"general.architecture": architecture}, {
        name: np.ascontiguousarray(each.squeeze() if each.ndim > 1 else each)
        for name, each in tensors.items()
    }


def _shift_norms(config, metadata, tensors):
    for name in tensors:
        if name.endswith("norm.weight") and "linear_attn" not in name:
            tensors[name] = tensors[name] + 1


def _qwen35(config, metadata, tensors):
    _shift_norms(config, metadata, tensors)
    heads, dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    metadata |= {"ssm.inner_size": heads * dim, "rope.dimension_count": config["head_dim"] // 4}
    if "blk.3.nextn.eh_proj.weight" in tensors:
        metadata |= {"block_count": 4, "nextn_predict_layers": 1}
    order = np.arange(heads).reshape(config["linear_num_key_heads"], -1).T.ravel()
    columns = (order[:, None] * dim + np.arange(dim)).ravel()
    for name, values in tensors.items():
        if re.search(r"in_proj_(qkv|z)|conv1d", name):
            values[-len(columns) :] = values[-len(columns) :][columns]
        elif re.search(r"in_proj_[ab]|A_log|dt_proj", name):
            tensors[name] = -np.exp(values[order]) if "A_log" in name else values[order]
        elif "out_proj" in name:
            tensors[name] = values[:, columns]


def _gemma4(config, metadata, tensors):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    own = next(iter(config["per_layer_config"].values()))
    heads = config["num_key_value_heads"]
    first_wide = len(slides) - config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    metadata |= {
        "attention.sliding_window_pattern": slides,
        "attention.key_length": own["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [
            heads if each else own.get("num_key_value_heads", heads) for each in slides
        ],
        "feed_forward_length": [config["intermediate_size"] << (i >= first_wide) for i in range(len(slides))],
    }
    pairs = own["head_dim"] // 2
    tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)
    for index in range(len(slides) * config.get("enable_moe_block", 0)):
        tensors[f"blk.{index}.ffn_gate_inp.scale"] = tensors.pop(f"model.layers.{index}.router.scale")
        tensors[f"blk.{index}.ffn_down_exps.scale"] = tensors.pop(
            f"model.layers.{index}.router.per_expert_scale"
        )


def _lfm2(config, metadata, tensors):
    heads = config["num_key_value_heads"]
    metadata["attention.head_count_kv"] = [heads * (kind != "conv") for kind in config["layer_types"]]
    metadata["feed_forward_length"] = len(tensors["model.layers.0.feed_forward.w1.weight"])


def _gpt_oss(config, metadata, tensors):
    metadata["expert_feed_forward_length"] = config["intermediate_size"]
    for name in [name for name in tensors if ".experts." in name]:
        values = tensors.pop(name)
        values = values.swapaxes(1, 2) if values.ndim == 3 else values
        parts = {"gate": values[:, ::2], "up": values[:, 1::2]} if "gate_up" in name else {"down": values}
        tensors |= {name.replace("gate_up", part): each for part, each in parts.items()}


def _pair_ropes(config, metadata, tensors):
    for name, values in tensors.items():
        if re.search(r"\.[qk]_proj\.", name):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            tensors[name] = (
                values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            )


def _granite(config, metadata, tensors):
    _pair_ropes(config, metadata, tensors)
    for name in list(tensors):
        if found := re.fullmatch(r"model\.layers\.(\d+)\.(\w+)\.(in|out)put_linear\.weight", name):
            ending = "_exps" if found[2] != "shared_mlp" else "_shexp" if config["num_local_experts"] else ""
            parts = ("gate", "up") if found[3] == "in" else ("down",)
            for part, values in zip(parts, np.split(tensors.pop(name), len(parts), -2), strict=True):
                tensors[f"blk.{found[1]}.ffn_{part}{ending}.weight"] = values


def _modernbert(config, metadata, tensors):
    for name in list(tensors):
        tensors[re.sub(r"^model\.", "", name).replace("classifier.", "cls.output.")] = tensors.pop(name)


_CHANGES = {
    "qwen35": _qwen35,
    "gemma4": _gemma4,
    "gemma-embedding": _shift_norms,
    "lfm2": _lfm2,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "mistral3": _pair_ropes,
    "modern-bert": _modernbert,
}
