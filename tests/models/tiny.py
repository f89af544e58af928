"""Tiny random checkpoints that transformers writes, and short ways to run one."""

import json
from weakref import WeakKeyDictionary

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Span
from tokenloom._models.loader import load_model
from tokenloom._protocol.cache_groups import CacheGroups, GroupPages
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig

TOKENS = np.random.default_rng(0).integers(301, size=600).tolist()
PAGES = list(range(19))
_GROUPS = WeakKeyDictionary()  # of each runner that `load` gave


def save_model(
    folder, model_type, dtype=torch.bfloat16, shard_size="1GB", edit=lambda model: None, **overrides
):
    """Returns the saved model in float32. The weights are large enough for a wrong rope or norm to show."""
    settings = {
        "vocab_size": 301,
        "hidden_size": 128,
        "intermediate_size": 200,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **settings | overrides)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += torch.randn_like(parameter) * 0.2
    edit(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return reference_of(folder)


def save_llama(folder, dtype=torch.bfloat16, **settings):
    return save_model(folder, "llama", dtype, **settings)


def reference_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def edit_config(folder, *dropped, file="config.json", **changes):
    path = folder / file
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in dropped}
    path.write_text(json.dumps(kept | changes))


def edit_tensors(path, edit):
    save_file(edit(load_file(path)), path, {"format": "pt"})


def load(folder, **settings):
    config = EngineConfig(model_path=str(folder), **{"max_total_tokens": 4096} | settings)
    model = load_model(config, lambda done, total: None)
    _GROUPS[model.runner] = model.groups
    return model.runner


def tables_of(groups, token_count):
    """A `Span`'s pages and groups, for one sequence that has the pool to itself."""
    blocks = -(-token_count // PAGE_TOKENS)
    if not (groups.window_pages or groups.state_pages):
        return list(range(blocks)), None
    end = blocks * (1 + groups.window_pages)
    state = list(range(end, end + groups.state_pages))
    return list(range(blocks)), GroupPages(list(range(blocks, end)), state)


def logits_of(runner, tokens=TOKENS, chunk=MAX_LOGIT_ROWS, adapter=0, groups=None):
    pages, others = tables_of(groups or _GROUPS.get(runner, CacheGroups()), len(tokens))
    blocks = []
    for start in range(0, len(tokens), chunk):
        piece = tokens[start : start + chunk]
        runner.forward([Span(piece, start, pages, adapter=adapter, groups=others)], list(range(len(piece))))
        blocks.append(runner.logits(0, len(piece)).copy())
    return np.concatenate(blocks)
