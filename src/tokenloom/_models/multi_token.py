"""The multi-token head that Qwen3.5 and its successors are published with, as their `mtp.*` tensors.

It drafts as an EAGLE head does, with one layer of the model's own kind.
"""

from pathlib import Path
from typing import NoReturn

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Concatenate, Embed, Linear, Normalize, Retain, Supplied
from tokenloom._models.decoder import Layer
from tokenloom._models.families.qwen3_5 import Blocks
from tokenloom._models.model import Model, Settings, refuse_options, text_settings
from tokenloom._protocol.errors import StartupError

_HAS_EXPERTS = {"qwen3_5": False, "qwen3_5_text": False, "qwen3_5_moe": True, "qwen3_5_moe_text": True}
_FC = "fc.weight"


class MultiTokenHead:
    """`settings` are the model's config.json. The tensors are the model's too, unless a `path` has them."""

    token_ids = None

    def __init__(self, algorithm: str, settings: Settings, path: str | None) -> None:
        self._algorithm, self._settings, self._path = algorithm, settings, path

    def retained(self, target: Model) -> Retain:
        if (kind := self._settings["model_type"]) not in _HAS_EXPERTS or target.final_norm is None:
            self._refuse(f"none is supported for model_type {kind!r}")
        return Retain(Normalize(target.states[-1], target.final_norm))

    def graph(self, target: Model) -> Graph:
        """Its final norm is an op, since the state after it stands in for the next feature."""
        blocks = self._blocks(target)
        decoder, hidden = blocks.decoder, target.embed.width
        embedded = Normalize(Embed(target.embed.table), decoder.norm("pre_fc_norm_embedding"))
        feature = Normalize(Supplied(hidden), decoder.norm("pre_fc_norm_hidden"))
        fc = decoder.tensors.projection("fc", hidden, 2 * hidden, False)
        joined = Linear("fc", Concatenate((embedded, feature)), [fc])
        x = blocks.layer(Layer(decoder, "layers.0", 0), joined, blocks.attention)
        return Graph(Normalize(x, decoder.norm("norm")), None, target.output)

    def _blocks(self, target: Model) -> Blocks:
        kind = self._settings["model_type"]
        source = target.checkpoint if self._path is None else Checkpoint(Path(self._path))
        tensors = source.holding(_FC, "mtp", "model.mtp")
        if _FC not in tensors:
            self._refuse(f"{self._path or 'the checkpoint'} has no mtp.{_FC}")
        if "layers.1.input_layernorm.weight" in tensors:
            raise StartupError("A multi-token head of several layers (mtp.layers.1.*) is not supported.")
        settings = {"num_key_value_heads": target.settings["num_key_value_heads"]}
        settings |= text_settings(self._settings)
        refuse_options(settings, "mtp_use_dedicated_embeddings")
        blocks = Blocks(settings, target.checkpoint, has_experts=_HAS_EXPERTS[kind])
        blocks.decoder.tensors = tensors
        blocks.use_rope_axes()
        return blocks

    def _refuse(self, reason: str) -> NoReturn:
        other = "speculative_draft_model_path or " if self._algorithm == "EAGLE" else ""
        raise StartupError(
            f"speculative_algorithm {self._algorithm} needs {other}a multi-token head, and {reason}."
        )
