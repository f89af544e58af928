"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window that the later layers may have."""

import msgspec

from tokenloom._models.families.llama import Llama
from tokenloom._models.families.mistral import Mistral


class Qwen2(Mistral):
    defaults = Llama.defaults | {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "max_window_layers": 28,
    }
    unsupported = ("dual_chunk_attention_config", "use_mrope")
    biases_only_qkv = True

    def window(self, index: int) -> int | None:
        return super().window(index) if self.settings["use_sliding_window"] else None

    def slides_by_default(self, index: int) -> bool:
        return index >= msgspec.convert(self.settings["max_window_layers"], int)
