"""Writes GGUF files for the tests: with the gguf package, or with llama.cpp's converter where there is one.

LLAMA_CPP names a folder of llama.cpp's source, and LLAMA_CPP_PYTHON a Python that can run its converter.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", ""))
needs_llama_cpp = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP is not set")

_CONVERT = """
import json, runpy, sys
source, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path.insert(0, source)
exec(sys.argv[3])
for job in jobs:
    sys.argv[1:] = job
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
"""
KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "n_positions": "context_length",
    "n_embd": "embedding_length",
    "n_inner": "feed_forward_length",
    "n_layer": "block_count",
    "n_head": "attention.head_count",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "sliding_window": "attention.sliding_window",
}


def convert(folders, *flags, first=""):
    """Has llama.cpp write FOLDER.gguf for each. One process does them all, since its imports are slow.

    It runs the code `first` beforehand.
    """
    jobs = [[str(folder), "--outfile", f"{folder}.gguf", *flags] for folder in folders]
    python = os.environ.get("LLAMA_CPP_PYTHON", sys.executable)
    done = subprocess.run(
        [python, "-c", _CONVERT, LLAMA_CPP, json.dumps(jobs), first], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-1000:]


def write(path, metadata, tensors, **options):
    """A tensor is a float32 array, or its raw rows and their type. Returns the first file."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if isinstance(value, bytes):
            writer.add_array(key, value)
        elif key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        rows, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def contents(folder, architecture="llama"):
    """The metadata and tensors that the converter would give, but for scaled ropes. The names are its own."""
    config = json.loads((folder / "config.json").read_text())
    metadata = {key: config[name] for name, key in KEYS.items() if config.get(name)}
    if rope := config.get("rope_parameters"):
        metadata["rope.freq_base"] = float(rope.get("full_attention", rope)["rope_theta"])
    metadata = {f"{architecture}.{key}": value for key, value in metadata.items()}
    metadata |= {"general.architecture": architecture, **vocabulary(folder)}

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors, experts = gguf.get_tensor_name_map(kind, 8), {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if architecture in ("llama", "smollm3") and re.search(r"\.[qk]_proj\.", name):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        if architecture == "gpt2" and ".c_" in name:
            values = np.ascontiguousarray(values.T)
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stack = experts.setdefault(expert[1] + expert[3], {})
            stack[int(expert[2])] = values
            name, values = expert[1] + expert[3], np.stack([stack[index] for index in sorted(stack)])
        if "pooler" not in name:
            tensors[names.get_name(name, (".weight", ".bias"))] = values
    return metadata, tensors


def vocabulary(folder):
    """Of a byte-level tokenizer, if the folder has one."""
    if not (folder / "tokenizer.json").exists():
        return {}
    tokenizer, config = (json.loads((folder / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    kinds = {token["id"]: 3 if token["special"] else 4 for token in tokenizer["added_tokens"]}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [kinds.get(id, 1) for id in range(len(ids))],
        "tokenizer.ggml.merges": merges or None,
        "tokenizer.ggml.eos_token_id": ids.get(config.get("eos_token")),
        "tokenizer.chat_template": config.get("chat_template"),
    }


def random_blocks(kind, shape, seed=0, size=0.1):
    """Raw rows of any type, whose values are finite and about `size` in root mean square."""
    weights, length = gguf.GGML_QUANT_SIZES[kind]
    count, random = int(np.prod(shape)) // weights, np.random.default_rng(seed)
    blocks = random.integers(0, 256, (count, length), np.uint8)

    def set_scales(scales):
        halves = scales.astype("<f2")
        if kind == Type.IQ1_M:
            words = blocks[:, -8:].view("<u2")
            words[:] = words & 0xFFF | (halves.view("<u2") >> np.array([0, 4, 8, 12], np.uint16)) << 12
        for at in _SCALES_AT.get(kind.name, [0]):
            blocks[:, at : at + 2] = halves.view(np.uint8)

    if kind == Type.MXFP4:
        blocks[:, 0] = random.integers(121, 124, count)
    elif kind == Type.NVFP4:
        blocks[:, :4] = random.integers(0, 24, (count, 4))
    else:
        set_scales(np.ones((count, 1)))
        found = np.sqrt(np.mean(gguf.dequantize(blocks[:64], kind) ** 2))
        set_scales(size / found * random.uniform(0.5, 1.5, (count, 1)) * random.choice([-1, 1], (count, 1)))
    return blocks.reshape(*shape[:-1], -1), kind


_SCALES_AT = dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)) | {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
    "IQ1_M": (),
}
