"""Mistral: Llama with a sliding window."""

from dataclasses import replace
from typing import Literal

import msgspec

from tokenloom._backends.graph import Heads
from tokenloom._models.decoder import Count
from tokenloom._models.families.llama import Llama
from tokenloom._protocol.errors import StartupError


class _Windows(msgspec.Struct):
    sliding_window: Count | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class Mistral(Llama):
    defaults = Llama.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def heads(self, index: int, layer: str) -> Heads:
        return replace(super().heads(index, layer), window=self.window(index))

    def window(self, index: int) -> int | None:
        windows = msgspec.convert(self.settings, _Windows)
        if windows.layer_types is None:
            return windows.sliding_window if self.slides_by_default(index) else None
        if len(windows.layer_types) != self.config.num_hidden_layers:
            raise StartupError("layer_types in config.json must have an entry for each layer.")
        return windows.sliding_window if windows.layer_types[index] == "sliding_attention" else None

    def slides_by_default(self, index: int) -> bool:
        """For a config without `layer_types`."""
        return True
