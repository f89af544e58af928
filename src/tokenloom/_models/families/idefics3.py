"""Idefics3 and SmolVLM: a Llama that reads image tiles through a SigLIP tower and one projection."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.backend import Backend
from tokenloom._backends.runner import Runner, Span
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Activate, Add, Linear, Lookup, Norm, Normalize, Op, Projection, Supplied
from tokenloom._graph.weights import Floats
from tokenloom._models.encoder import attend_to_all
from tokenloom._models.families import llama
from tokenloom._models.image_settings import ImageSettings, read_image_settings
from tokenloom._models.model import Count, Model, Settings, TileEncoder, activation_named, layer_norm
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


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    config = msgspec.convert(settings, _Config)
    if (kind := config.text_config.get("model_type", "llama")) != "llama":
        raise StartupError(f"The model_type {kind!r} in text_config is not supported; it must be llama.")
    own = {"model_type": settings["model_type"], "tie_word_embeddings": config.tie_word_embeddings}
    text = llama.describe(config.text_config | own, checkpoint, "model.text_model")

    def open_vision(decoder: Backend, folder: Path) -> TileEncoder:
        tower = config.vision_config
        side = tower.image_size // tower.patch_size
        if not side or side % config.scale_factor or tower.hidden_size % tower.num_attention_heads:
            raise StartupError("The sizes in config.json's vision_config and scale_factor do not divide.")
        if not 0 <= config.image_token_id < text.settings["vocab_size"]:
            raise StartupError("The image_token_id in config.json is outside the vocabulary.")
        x = Supplied(tower.hidden_size * config.scale_factor**2)
        name = "model.connector.modality_projection.proj"
        connector = Linear("connector", x, [checkpoint.projection(name, text.embed.width, x.width, False)])
        graphs = _tower(tower, checkpoint.under("model.vision_model")), Graph(connector)
        # Neither is quantized: they read many rows at once, so smaller weights would save little time.
        return _Encoder(
            config, read_image_settings(folder), [decoder.companion(each, None) for each in graphs]
        )

    return replace(text, vision=open_vision)


def _tower(tower: _Tower, checkpoint: Checkpoint) -> Graph:
    width, inner, patch = tower.hidden_size, tower.intermediate_size, tower.patch_size
    activation = activation_named(tower.hidden_act, "vision_config.hidden_act")

    def norm(name: str) -> Norm:
        return layer_norm(checkpoint, name, width, tower.layer_norm_eps)

    kernels = checkpoint.tensor("embeddings.patch_embedding.weight", width, 3, patch, patch).matrix()
    embedding = Projection(kernels, checkpoint.vector("embeddings.patch_embedding.bias", width))
    positions = checkpoint.tensor(
        "embeddings.position_embedding.weight", (tower.image_size // patch) ** 2, width
    )
    x: Op = Add(Linear("patches", Supplied(3 * patch * patch), [embedding]), Lookup(positions, "position"))
    for index in range(tower.num_hidden_layers):
        layer = f"encoder.layers.{index}"
        *qkv, out = (
            checkpoint.projection(f"{layer}.self_attn.{name}_proj", width, width, True)
            for name in ("q", "k", "v", "out")
        )
        normalized = Normalize(x, norm(f"{layer}.layer_norm1"))
        x = Add(x, Linear("out", attend_to_all(normalized, qkv, width // tower.num_attention_heads), [out]))
        up = checkpoint.projection(f"{layer}.mlp.fc1", inner, width, True)
        widened = Activate(Linear("up", Normalize(x, norm(f"{layer}.layer_norm2")), [up]), activation)
        x = Add(x, Linear("down", widened, [checkpoint.projection(f"{layer}.mlp.fc2", width, inner, True)]))
    return Graph(x, norm("post_layernorm"))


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
