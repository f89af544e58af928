"""Tiny random checkpoints that transformers writes, and short ways to run one."""

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Span
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig

TOKENS = np.random.default_rng(0).integers(301, size=600).tolist()
PAGES = list(range(19))


def save_llama(folder, dtype=torch.bfloat16, shard_size="1GB", edit=lambda model: None, **overrides):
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
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**settings | overrides)).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += torch.randn_like(parameter) * 0.2
    edit(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def load(folder, **settings):
    config = EngineConfig(model_path=str(folder), **{"max_total_tokens": 4096} | settings)
    return load_model(config, lambda done, total: None).runner


def logits_of(runner, tokens=TOKENS, chunk=MAX_LOGIT_ROWS):
    blocks = []
    for start in range(0, len(tokens), chunk):
        piece = tokens[start : start + chunk]
        runner.forward([Span(piece, start, PAGES)], list(range(len(piece))))
        blocks.append(runner.logits(0, len(piece)).copy())
    return np.concatenate(blocks)
