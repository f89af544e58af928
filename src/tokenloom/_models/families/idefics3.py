"""Idefics3 and SmolVLM: a Llama that reads image tiles through a SigLIP tower and one projection."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.graph import Activation, Graph, Heads, Norm, Projection, Value
from tokenloom._backends.registry import Backend
from tokenloom._backends.runner import Floats, Runner, Span
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._models.decoder import Count, activation_named
from tokenloom._models.families.llama import Llama
from tokenloom._models.image_settings import ImageSettings, read_image_settings
from tokenloom._models.vision import TakesImages, TileEncoder
from tokenloom._protocol.errors import StartupError


class _Tower(msgspec.Struct):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6


class _Config(msgspec.Struct):
    text_config: dict[str, Any]
    vision_config: _Tower
    image_token_id: int = 128257
    scale_factor: Count = 2  # a square of this many patches a side becomes one token
    tie_word_embeddings: bool = False


class Idefics3(Llama, TakesImages):
    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        self._outer = outer = msgspec.convert(settings, _Config)
        if (kind := outer.text_config.get("model_type", "llama")) != "llama":
            raise StartupError(f"The model_type {kind!r} in text_config is not supported; it must be llama.")
        own = {"model_type": settings["model_type"], "tie_word_embeddings": outer.tie_word_embeddings}
        super().__init__(outer.text_config | own, checkpoint, "model.text_model")

    def describe_vision(self, decoder: Backend, folder: Path) -> TileEncoder:
        outer, tower, checkpoint = self._outer, self._outer.vision_config, self._whole_checkpoint
        side = tower.image_size // tower.patch_size
        if not side or side % outer.scale_factor or tower.hidden_size % tower.num_attention_heads:
            raise StartupError("The sizes in config.json's vision_config and scale_factor do not divide.")
        if not 0 <= outer.image_token_id < self.config.vocab_size:
            raise StartupError("The image_token_id in config.json is outside the vocabulary.")
        # Neither is quantized: they read many rows at once, so smaller weights would save little time.
        backends = decoder.companion(None), decoder.companion(None)
        activation = activation_named(tower.hidden_act, "vision_config.hidden_act")
        _describe_tower(backends[0], tower, activation, checkpoint.under("model.vision_model"))
        width = tower.hidden_size * outer.scale_factor**2
        name = "model.connector.modality_projection.proj"
        projection = checkpoint.projection(name, self.config.hidden_size, width, False)
        connector = backends[1]
        connector.head(connector.linear("connector", connector.supplied(width), [projection]), None, None)
        return _Encoder(outer, read_image_settings(folder), backends)


def _describe_tower(
    graph: Graph[Value], tower: _Tower, activation: Activation, checkpoint: Checkpoint
) -> None:
    width, inner, patch = tower.hidden_size, tower.intermediate_size, tower.patch_size
    count = tower.num_attention_heads
    heads = Heads(count, count, width // count, causal=False)

    def norm(name: str) -> Norm:
        weight, bias = (checkpoint.vector(f"{name}.{part}", width) for part in ("weight", "bias"))
        return Norm(weight, tower.layer_norm_eps, centered=True, bias=bias)

    kernels = checkpoint.tensor("embeddings.patch_embedding.weight", width, 3, patch, patch).matrix()
    embedding = Projection(kernels, checkpoint.vector("embeddings.patch_embedding.bias", width))
    x = graph.linear("patches", graph.supplied(3 * patch * patch), [embedding])
    positions = (tower.image_size // patch) ** 2
    graph.add_lookup(
        x, checkpoint.tensor("embeddings.position_embedding.weight", positions, width), "position"
    )
    for index in range(tower.num_hidden_layers):
        layer = f"encoder.layers.{index}"
        query, key, value, out = (
            checkpoint.projection(f"{layer}.self_attn.{name}_proj", width, width, True)
            for name in ("q", "k", "v", "out")
        )
        parts = [query, replace(key, bias=None), value]  # softmax cancels it, and it costs the keys precision
        qkv = graph.linear("qkv", x, parts, norm(f"{layer}.layer_norm1"))
        graph.add_linear("out", x, graph.attention(qkv, heads), out)
        up = checkpoint.projection(f"{layer}.mlp.fc1", inner, width, True)
        wide = graph.linear("up", x, [up], norm(f"{layer}.layer_norm2"), activation)
        graph.add_linear("down", x, wide, checkpoint.projection(f"{layer}.mlp.fc2", width, inner, True))
    graph.head(x, None, norm("post_layernorm"))


class _Encoder:
    def __init__(self, config: _Config, settings: ImageSettings, backends: Sequence[Backend]) -> None:
        tower = config.vision_config
        self._patch, self._scale = tower.patch_size, config.scale_factor
        self._side = tower.image_size // tower.patch_size
        self._levels = settings.levels()
        self._runners: list[Runner] = []
        self.backends = backends
        self.tiling = settings.tiling(
            config.image_token_id, tower.image_size, (self._side // self._scale) ** 2
        )

    def load(self) -> None:
        self._runners = [backend.load(0, lambda done, total: None) for backend in self.backends]

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        tower, connector = self._runners
        side, scale = self._side // self._scale, self._scale
        states = _run(tower, self._patches(tile)).reshape(side, scale, side, -1)
        return _run(connector, states.swapaxes(1, 2).reshape(side * side, -1))

    def _patches(self, tile: NDArray[np.uint8]) -> Floats:
        """A row for each, in the order of the convolution's kernel: channel, then line, then column."""
        edge, side, patch = self.tiling.tile_edge, self._side, self._patch
        pixels = tile.reshape(edge, edge, 3)[: side * patch, : side * patch]
        samples = pixels.reshape(side, patch, side, patch, 3).transpose(0, 2, 4, 1, 3)
        rows: Floats = self._levels[np.arange(3).reshape(3, 1, 1), samples].reshape(side * side, -1)
        return rows


def _run(runner: Runner, rows: Floats) -> Floats:
    count = len(rows)
    runner.forward([Span([0] * count, 0, [], supplied=np.ascontiguousarray(rows))], list(range(count)))
    return runner.hidden_states(0, count)
