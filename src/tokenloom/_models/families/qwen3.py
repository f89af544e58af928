"""Qwen3: Qwen2 with each query and key head normalised, in place of the biases."""

from tokenloom._models.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    defaults = Qwen2.defaults | {"head_dim": 128}
    biases_only_qkv = False
    normalises_heads = True
