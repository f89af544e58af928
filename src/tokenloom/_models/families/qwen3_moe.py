"""Qwen3-MoE: Qwen3 with a mixture of experts in place of most MLPs."""

from typing import Annotated

import msgspec

from tokenloom._backends.graph import Expert, Graph, Mixture, Projection, Value
from tokenloom._checkpoints.weights import rows
from tokenloom._models.decoder import Count
from tokenloom._models.families.qwen3 import Qwen3
from tokenloom._protocol.errors import StartupError


class _Config(msgspec.Struct):
    num_experts: Annotated[int, msgspec.Meta(ge=0)] = 128
    num_local_experts: Count | None = None  # what transformers 5 calls num_experts
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


class Qwen3Moe(Qwen3):
    defaults = Qwen3.defaults | {"head_dim": None, "num_key_value_heads": 4}

    def slides_by_default(self, index: int) -> bool:
        return True

    def add_mlp(self, graph: Graph[Value], index: int, layer: str, x: Value) -> None:
        config = msgspec.convert(self.settings, _Config)
        count, chosen = config.num_local_experts or config.num_experts, config.num_experts_per_tok
        if not count or (index + 1) % config.decoder_sparse_step or index in (config.mlp_only_layers or ()):
            super().add_mlp(graph, index, layer, x)
            return
        if chosen > count:
            raise StartupError(
                f"num_experts_per_tok is {chosen} in config.json, but there are {count} experts."
            )
        if self.activation("hidden_act") != "silu":
            raise StartupError("A hidden_act other than silu is not supported in a mixture of experts.")
        router = self.checkpoint.projection(f"{layer}.mlp.gate", count, self.config.hidden_size, False)
        experts = self._experts(f"{layer}.mlp.experts", count, config.moe_intermediate_size)
        norm = self.norm(f"{layer}.post_attention_layernorm")
        graph.add_mixture("experts", x, Mixture(router, experts, chosen, config.norm_topk_prob), norm)

    def _experts(self, name: str, count: int, inner: int) -> list[Expert]:
        """They are stored one by one, or stacked with each gate above its up."""
        tensor, hidden = self.checkpoint.under(name).tensor, self.config.hidden_size
        if f"{name}.gate_up_proj" in self.checkpoint:
            fused, down = (
                tensor("gate_up_proj", count, 2 * inner, hidden),
                tensor("down_proj", count, hidden, inner),
            )
            weights = [
                (rows(fused[i], 0, inner), rows(fused[i], inner, inner), down[i]) for i in range(count)
            ]
        else:
            weights = [
                (
                    tensor(f"{i}.gate_proj.weight", inner, hidden),
                    tensor(f"{i}.up_proj.weight", inner, hidden),
                    tensor(f"{i}.down_proj.weight", hidden, inner),
                )
                for i in range(count)
            ]
        return [Expert(*map(Projection, parts)) for parts in weights]
