"""Phi-3: Mistral with fused projections, and a rope that may turn only part of each head."""

from tokenloom._backends.graph import Projection
from tokenloom._checkpoints.weights import outputs_of
from tokenloom._models.families.llama import Llama
from tokenloom._models.families.mistral import Mistral
from tokenloom._models.rope import RopeSettings, read_rope


class Phi3(Mistral):
    defaults = Llama.defaults | {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    allows_partial_rope = True

    def rope_settings(self) -> RopeSettings:
        rope = read_rope(self.settings)
        if rope.rope_type in ("su", "yarn"):  # what the first checkpoints called it
            rope.rope_type = "longrope"
        return rope

    def qkv(self, layer: str, width: int) -> list[Projection]:
        heads = self.head_sizes
        outputs = (heads.queries + 2 * heads.keys) * heads.dim
        return [
            self.checkpoint.projection(
                f"{layer}.self_attn.qkv_proj", outputs, width, self.config.attention_bias
            )
        ]

    def gate_and_up(self, layer: str) -> tuple[Projection, Projection]:
        inner, hidden = self.config.intermediate_size, self.config.hidden_size
        fused = self.checkpoint.projection(
            f"{layer}.mlp.gate_up_proj", 2 * inner, hidden, self.config.mlp_bias
        )
        return outputs_of(fused, 0, inner), outputs_of(fused, inner, inner)
