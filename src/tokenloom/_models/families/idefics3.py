"""Idefics3 and SmolVLM: a Llama that reads image tiles through a SigLIP tower and one projection."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.backend import Backend
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Linear, Supplied
from tokenloom._graph.weights import Floats
from tokenloom._models.families import llama
from tokenloom._models.image_settings import ImageSettings, read_image_settings
from tokenloom._models.model import Count, Model, Settings
from tokenloom._models.towers.siglip import Siglip, siglip_graph
from tokenloom._models.towers.tower import Tower, cells_of, patches_of
from tokenloom._protocol.errors import StartupError


class _Siglip(Siglip):
    hidden_size: Count = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32


class _Config(msgspec.Struct):
    text_config: dict[str, Any]
    vision_config: _Siglip
    image_token_id: int = 128257
    scale_factor: Count = 2  # a square of this many patches a side becomes one token
    tie_word_embeddings: bool = False


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    config = msgspec.convert(settings, _Config)
    if (kind := config.text_config.get("model_type", "llama")) != "llama":
        raise StartupError(f"The model_type {kind!r} in text_config is not supported; it must be llama.")
    own = {"model_type": settings["model_type"], "tie_word_embeddings": config.tie_word_embeddings}
    text = llama.describe(config.text_config | own, checkpoint, "model.text_model")

    def open_vision(decoder: Backend, folder: Path) -> Tower:
        tower = config.vision_config
        side = tower.image_size // tower.patch_size
        if not side or side % config.scale_factor or tower.hidden_size % tower.num_attention_heads:
            raise StartupError("The sizes in config.json's vision_config and scale_factor do not divide.")
        if not 0 <= config.image_token_id < text.settings["vocab_size"]:
            raise StartupError("The image_token_id in config.json is outside the vocabulary.")
        x = Supplied(tower.hidden_size * config.scale_factor**2)
        name = "model.connector.modality_projection.proj"
        connector = Linear("connector", x, [checkpoint.projection(name, text.embed.width, x.width, False)])
        graphs = siglip_graph(tower, checkpoint.under("model.vision_model")), Graph(connector)
        return _Tower(decoder, graphs, config, read_image_settings(folder))

    return replace(text, vision=open_vision)


class _Tower(Tower):
    def __init__(
        self, decoder: Backend, graphs: Sequence[Graph], config: _Config, settings: ImageSettings
    ) -> None:
        tower = config.vision_config
        self._patch, self._scale = tower.patch_size, config.scale_factor
        self._levels = settings.levels()
        tokens = (tower.image_size // self._patch // self._scale) ** 2
        tiling = settings.tiling(config.image_token_id, tower.image_size, tokens)
        super().__init__(decoder, graphs, tiling, graphs[-1].final.width)

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        patches = patches_of(tile, self._levels, self._patch)
        side = len(patches)
        cells = cells_of(self._run(0, patches.reshape(side * side, -1)), side, self._scale)
        return self._run(1, cells.reshape(len(cells), -1))
