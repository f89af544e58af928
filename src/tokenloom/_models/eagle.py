"""EAGLE and EAGLE3 heads, in the layouts that their authors and SpecForge publish.

A head reads a token and the target's feature of the token before it, and gives a state that stands in for
the next feature. The target retains its features, so a head's graph has a part in the target's.
"""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.graph import Graph, Value, Weight
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._files import read_json
from tokenloom._models.decoder import Ends, Tap
from tokenloom._models.families.llama import Llama
from tokenloom._protocol.errors import StartupError

# Later variants, which have the same tensor names and would load but draft badly.
_UNSUPPORTED = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "qkv_bias")


class _Features(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None  # layers whose outputs are read
    use_aux_hidden_state: bool = True


class _Config(msgspec.Struct):
    target_hidden_size: int | None = None
    draft_vocab_size: Annotated[int, msgspec.Meta(gt=0)] | None = None
    bias: bool = False  # true asks for fc.bias, which is used wherever it is present
    eagle_config: _Features = msgspec.field(default_factory=_Features)


class Head:
    """Call `tap` before the target is described, and `describe` after."""

    def __init__(self, folder: Path, is_eagle3: bool) -> None:
        self.token_ids: NDArray[np.int64] | None = None
        self._title = f"The {'EAGLE3' if is_eagle3 else 'EAGLE'} head in {folder}"
        self._is_eagle3 = is_eagle3
        self._checkpoint = checkpoint = Checkpoint(folder)
        settings = read_json(folder / "config.json")
        try:
            self._config = msgspec.convert(settings, _Config)
            self._layers = Llama(settings, checkpoint, prefix="")
        except msgspec.ValidationError as error:
            raise StartupError(f"{folder / 'config.json'} is not supported: {error}.") from error
        self._hidden = self._layers.config.hidden_size
        for name in _UNSUPPORTED:
            if settings.get(name):
                raise StartupError(f"{self._title} sets {name}, which is not supported.")
        if not self._config.eagle_config.use_aux_hidden_state and is_eagle3:
            raise StartupError(f"{self._title} turns off use_aux_hidden_state, which is not supported.")
        other, mark = ("EAGLE", "layers.0") if is_eagle3 else ("EAGLE3", "midlayer")
        if f"{mark}.self_attn.q_proj.weight" in checkpoint:
            raise StartupError(f"{self._title} has the tensors of {other}: {mark}.*.")

    def tap(self, target: Graph[Value], settings: dict[str, Any]) -> Tap[Value] | None:
        """Refuses a target that the head was not made for. EAGLE3's feature fuses three layers' inputs."""
        sizes = (
            ("vocab_size", self._layers.config.vocab_size, settings["vocab_size"]),
            ("hidden_size", self._hidden, settings["hidden_size"]),
            ("target_hidden_size", self._config.target_hidden_size or self._hidden, settings["hidden_size"]),
        )
        for name, ours, theirs in sizes:
            if ours != theirs:
                raise StartupError(f"{self._title} has {name} {ours}, but the model needs {theirs}.")
        if not self._is_eagle3:
            return None
        depth = msgspec.convert(settings.get("num_hidden_layers"), int)
        named = self._config.eagle_config.eagle_aux_hidden_state_layer_ids
        tapped = sorted({index + 1 for index in named} if named else {2, depth // 2, depth - 3})
        if len(tapped) != 3 or tapped[0] < 0 or tapped[-1] >= depth:
            raise StartupError(
                f"{self._title} needs three different eagle_aux_hidden_state_layer_ids before the last of "
                f"the model's {depth} layers, not {[index - 1 for index in tapped]}."
            )
        inputs: list[Value] = []

        def read_layer(index: int, x: Value) -> None:
            if index == tapped[-1]:
                target.retain(self._fuse(target, [*inputs, x]))
            elif index in tapped:
                inputs.append(target.copy(x))

        return read_layer

    def describe(self, graph: Graph[Value], target: Graph[Value], ends: Ends[Value]) -> None:
        layers, hidden = self._layers, self._hidden
        # Training leaves the embeddings frozen, so a head's own copy, if it has one, is the target's.
        embedded, x = graph.embed(ends.embeddings), graph.supplied(hidden)
        if self._is_eagle3:
            embedded = graph.copy(embedded, layers.norm("midlayer.input_layernorm"))
            joined = graph.concatenate([embedded, graph.copy(x, layers.norm("midlayer.hidden_norm"))])
            layers.add_attention(graph, 0, "midlayer", x, joined, 2 * hidden, None)
            layers.add_mlp(graph, 0, "midlayer", x)
            graph.head(x, self._draft_output(ends.output), layers.norm("norm"))
            return
        target.retain(target.copy(ends.final, ends.final_norm))
        x = self._fuse(graph, [embedded, x])
        for index in range(layers.config.num_hidden_layers):
            layer = f"layers.{index}"
            norm = layers.norm(f"{layer}.input_layernorm") if index else None
            layers.add_attention(graph, index, layer, x, x, hidden, norm)
            layers.add_mlp(graph, index, layer, x)
        graph.head(x, ends.output, None)

    def _fuse(self, graph: Graph[Value], parts: list[Value]) -> Value:
        biased = self._config.bias or "fc.bias" in self._checkpoint
        fc = self._checkpoint.projection("fc", self._hidden, len(parts) * self._hidden, biased)
        return graph.linear("fc", graph.concatenate(parts), [fc])

    def _draft_output(self, target_output: Weight) -> Weight:
        """EAGLE3 may score only frequent tokens; d2t then holds each one's distance to its target id."""
        checkpoint, vocab_size = self._checkpoint, self._layers.config.vocab_size
        count = self._config.draft_vocab_size or vocab_size
        if count != vocab_size:
            self.token_ids = ids = checkpoint.integers("d2t", count) + np.arange(count)
            if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < count:
                raise StartupError(f"{self._title} has a d2t that repeats a token or leaves the vocabulary.")
        elif "lm_head.weight" not in checkpoint:
            return target_output
        return checkpoint.tensor("lm_head.weight", count, self._hidden)
