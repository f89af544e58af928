"""EAGLE and EAGLE3 heads, in the layouts that their authors and SpecForge publish.

A head reads a token and the target's feature of the token before it, and gives a state that stands in for
the next feature. The target retains its features, so a head's graph has a part in the target's.
"""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.folder import is_gguf
from tokenloom._files import read_json
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Add, Concatenate, Embed, Linear, Normalize, Op, Retain, Supplied
from tokenloom._graph.weights import Weight
from tokenloom._models.decoder import Decoder, Layer
from tokenloom._models.model import Model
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
    def __init__(self, folder: Path, is_eagle3: bool) -> None:
        self.token_ids: NDArray[np.int64] | None = None
        self._title = f"The {'EAGLE3' if is_eagle3 else 'EAGLE'} head in {folder}"
        self._is_eagle3 = is_eagle3
        if is_gguf(folder):
            raise StartupError(f"{self._title} is a GGUF file, which is not supported; give its safetensors.")
        self._checkpoint = checkpoint = Checkpoint(folder)
        settings = read_json(folder / "config.json")
        try:
            self._config = msgspec.convert(settings, _Config)
            self._decoder = Decoder(settings, checkpoint, prefix="")
        except msgspec.ValidationError as error:
            raise StartupError(f"{folder / 'config.json'} is not supported: {error}.") from error
        self._hidden = self._decoder.config.hidden_size
        for name in _UNSUPPORTED:
            if settings.get(name):
                raise StartupError(f"{self._title} sets {name}, which is not supported.")
        if not self._config.eagle_config.use_aux_hidden_state and is_eagle3:
            raise StartupError(f"{self._title} turns off use_aux_hidden_state, which is not supported.")
        other, mark = ("EAGLE", "layers.0") if is_eagle3 else ("EAGLE3", "midlayer")
        if f"{mark}.self_attn.q_proj.weight" in checkpoint:
            raise StartupError(f"{self._title} has the tensors of {other}: {mark}.*.")

    def retained(self, target: Model) -> Retain:
        """The target's feature. Refuses a target that the head was not made for."""
        settings = target.settings
        if target.final_norm is None:  # its states are several streams
            raise StartupError(f"{self._title} cannot draft for model_type {settings['model_type']!r}.")
        sizes = (
            ("vocab_size", self._decoder.config.vocab_size, settings["vocab_size"]),
            ("hidden_size", self._hidden, settings["hidden_size"]),
            ("target_hidden_size", self._config.target_hidden_size or self._hidden, settings["hidden_size"]),
        )
        for name, ours, theirs in sizes:
            if ours != theirs:
                raise StartupError(f"{self._title} has {name} {ours}, but the model needs {theirs}.")
        if not self._is_eagle3:
            return Retain(Normalize(target.states[-1], target.final_norm))
        depth = msgspec.convert(settings.get("num_hidden_layers"), int)
        named = self._config.eagle_config.eagle_aux_hidden_state_layer_ids
        tapped = sorted({index + 1 for index in named} if named else {2, depth // 2, depth - 3})
        if len(tapped) != 3 or tapped[0] < 0 or tapped[-1] >= depth:
            raise StartupError(
                f"{self._title} needs three different eagle_aux_hidden_state_layer_ids before the last of "
                f"the model's {depth} layers, not {[index - 1 for index in tapped]}."
            )
        return Retain(self._fuse(*(target.states[index] for index in tapped)))

    def graph(self, target: Model) -> Graph:
        decoder = self._decoder
        # Training leaves the embeddings frozen, so a head's own copy, if it has one, is the target's.
        embedded, feature = Embed(target.embed.table), Supplied(self._hidden)
        if self._is_eagle3:
            layer = Layer(decoder, "midlayer", 0)
            joined = Concatenate(
                (layer.normalize("input_layernorm", embedded), layer.normalize("hidden_norm", feature))
            )
            return Graph(
                self._layer(layer, feature, joined), decoder.norm("norm"), self._draft_output(target.output)
            )
        x = self._fuse(embedded, feature)
        for index in range(decoder.config.num_hidden_layers):
            layer = Layer(decoder, f"layers.{index}", index)
            x = self._layer(layer, x, layer.normalize("input_layernorm", x) if index else x)
        return Graph(x, None, target.output)

    def _layer(self, layer: Layer, x: Op, attention_input: Op) -> Op:
        x = Add(x, layer.attention(attention_input, self._decoder.rope))
        return Add(x, layer.mlp(layer.normalize("post_attention_layernorm", x)))

    def _fuse(self, *parts: Op) -> Op:
        biased = self._config.bias or "fc.bias" in self._checkpoint
        fc = self._checkpoint.projection("fc", self._hidden, len(parts) * self._hidden, biased)
        return Linear("fc", Concatenate(parts), [fc])

    def _draft_output(self, target_output: Weight) -> Weight:
        """EAGLE3 may score only frequent tokens; d2t then holds each one's distance to its target id."""
        checkpoint, vocab_size = self._checkpoint, self._decoder.config.vocab_size
        count = self._config.draft_vocab_size or vocab_size
        if count != vocab_size:
            self.token_ids = ids = checkpoint.integers("d2t", count) + np.arange(count)
            if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < count:
                raise StartupError(f"{self._title} has a d2t that repeats a token or leaves the vocabulary.")
        elif "lm_head.weight" not in checkpoint:
            return target_output
        return checkpoint.tensor("lm_head.weight", count, self._hidden)
