"""What the examples take for granted: the reader's models, files and trainer."""

import json
import re
import shutil
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from PIL import Image
from safetensors.torch import save_file
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

from tests.docs.pages import ROOT
from tests.support import MODEL_ID, download_model

HIDDEN, KV, INNER, LAYERS = 576, 192, 1536, 30  # of MODEL_ID

_REPLACED = {
    r"\bMODEL\b|HuggingFaceTB/SmolLM2-[\w.]+-Instruct": MODEL_ID,
    r"HuggingFaceTB/SmolLM3-3B|SmolLM3-3B-Q4_K_M\.gguf": MODEL_ID,
    r"\.venv/bin/": "",
    r"~/|/srv/": "./",
}


def localize(text):
    """Puts the smallest model in place of any larger one, and the current folder in place of the reader's."""
    for pattern, replacement in _REPLACED.items():
        text = re.sub(pattern, replacement, text)
    return text


def make_files(text):
    """Makes the files that an example names, in the current folder."""
    for name, make in _FILES.items():
        if re.search(rf"(?<![\w-]){re.escape(name)}\b", text) and not Path(name).exists():
            make(Path(name))


def _save_checkpoint(folder, files, config, shapes):
    folder.mkdir()
    (folder / files[0]).write_text(json.dumps(config))
    save_file({name: torch.full(shape, 0.01) for name, shape in shapes.items()}, folder / files[1])


def _save_adapter(folder):
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    shapes = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{factor}.weight": shape
        for layer in range(LAYERS)
        for factor, shape in (("A", (4, HIDDEN)), ("B", (HIDDEN, 4)))
    }
    _save_checkpoint(folder, ("adapter_config.json", "adapter_model.safetensors"), config, shapes)


def _save_head(folder, eagle3):
    width = 2 * HIDDEN if eagle3 else HIDDEN
    layer = {
        "self_attn.q_proj": (HIDDEN, width),
        "self_attn.k_proj": (KV, width),
        "self_attn.v_proj": (KV, width),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate_proj": (INNER, HIDDEN),
        "mlp.up_proj": (INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
        "post_attention_layernorm": (HIDDEN,),
    }
    shapes = {"fc.weight": (HIDDEN, width + HIDDEN)}
    if eagle3:
        layer |= {"input_layernorm": (HIDDEN,), "hidden_norm": (HIDDEN,)}
        shapes["norm.weight"] = (HIDDEN,)
    shapes |= {
        f"{'midlayer' if eagle3 else 'layers.0'}.{name}.weight": shape for name, shape in layer.items()
    }
    config = json.loads((download_model() / "config.json").read_text()) | {"num_hidden_layers": 1}
    _save_checkpoint(folder, ("config.json", "model.safetensors"), config, shapes)


def _compile_proto(path):
    shutil.copy(ROOT / "src/tokenloom/_api/grpc/runtime.proto", path)
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "--grpc_python_out=."]
    subprocess.run([*protoc, path], check=True)


_FILES = {
    "HEAD": lambda path: _save_head(path, eagle3=True),
    "eagle-head": lambda path: _save_head(path, eagle3=False),
    "legal-adapter": _save_adapter,
    "photos": Path.mkdir,
    "pytorch_model.bin": lambda path: torch.save({"fc.weight": torch.ones(2, 4)}, path),
    "runtime.proto": _compile_proto,
    "sign.jpg": lambda path: Image.new("RGB", (64, 48), "red").save(path),
    "sql-adapter": _save_adapter,
}


def small_policy():
    """A trainer's model with one of the checkpoint's parameters."""
    norm = torch.nn.RMSNorm(HIDDEN)
    return torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"norm": norm})})


def train_step(policy, rollouts):
    policy.model.norm(rollouts).square().mean().backward()
    torch.optim.SGD(policy.parameters(), lr=0.1).step()


def init_custom_process_group(backend, init_method, world_size, rank, group_name):
    """The helper that RL frameworks have, with its store listening only where `init_method` says."""
    host, port = init_method.removeprefix("tcp://").split(":")
    timeout = timedelta(seconds=120)
    listener = socket.create_server((host, int(port)))
    store = dist.TCPStore(host, int(port), world_size, True, timeout, master_listen_fd=listener.detach())
    store = dist.PrefixStore(group_name, store)
    group, _ = _new_process_group_helper(
        world_size, rank, [], backend, store, group_name=group_name, timeout=timeout
    )
    _world.pg_group_ranks[group] = {one: one for one in range(world_size)}
    return group
