"""Gemma 3's tower: SigLIP on the image as one square, then an average over each cell and a projection."""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.weights import transposed
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Linear, Norm, Normalize, Projection, Supplied
from tokenloom._graph.weights import Floats
from tokenloom._models.encoder import head_dim
from tokenloom._models.image_settings import ImageSize, PixelSettings, Resample, image_settings
from tokenloom._models.model import Count, TowerSource
from tokenloom._models.towers.siglip import Siglip, siglip_graph
from tokenloom._models.towers.tower import Tower, averaged, cells_of, patches_of
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.images import Scaling

_TOWERS = (
    "vision_tower.vision_model",
    "vision_tower",
    "model.vision_tower.vision_model",
    "model.vision_tower",
)
_PROJECTION = "mm_input_projection_weight"


class _Config(msgspec.Struct):
    vision_config: Siglip
    mm_tokens_per_image: Count = 256
    boi_token_index: int = 255999
    eoi_token_index: int = 256000
    image_token_index: int = 262144


class _Processor(PixelSettings):
    resample: Resample = 2
    size: ImageSize = ImageSize(width=224, height=224)
    image_seq_length: int | None = None
    # These have no effect, since do_pan_and_scan is refused.
    pan_and_scan_min_crop_size: int | None = None
    pan_and_scan_max_num_crops: int | None = None
    pan_and_scan_min_ratio_to_activate: float | None = None


class Gemma3Tower(Tower):
    def __init__(self, source: TowerSource) -> None:
        config = msgspec.convert(source.settings, _Config)
        processor, tower = image_settings(source.processor, _Processor), config.vision_config
        edge, tokens = tower.image_size, config.mm_tokens_per_image
        processor.require(do_convert_rgb=True, do_resize=True, size=ImageSize(width=edge, height=edge))
        side = math.isqrt(tokens)
        if side * side != tokens or edge % (side * tower.patch_size):
            raise StartupError("The sizes in vision_config and mm_tokens_per_image do not divide.")
        if source.most_tokens not in (None, tokens):
            raise StartupError(
                f"--image-max-tokens does not apply: each of this model's images has {tokens}."
            )
        head_dim(tower.hidden_size, tower.num_attention_heads)
        self._levels, self._patch = processor.levels(), tower.patch_size
        self._pooled = edge // tower.patch_size // side

        hidden, width = tower.hidden_size, source.text.embed.width
        stored = source.checkpoint.holding(
            _PROJECTION, "multi_modal_projector", "model.multi_modal_projector"
        )
        norm = Norm(stored.vector("mm_soft_emb_norm.weight", hidden) + 1, tower.layer_norm_eps)
        projection = Projection(transposed(stored.tensor(_PROJECTION, hidden, width)))
        graphs = (
            siglip_graph(tower, source.checkpoint.holding("post_layernorm.weight", *_TOWERS)),
            Graph(Linear("connector", Normalize(Supplied(hidden), norm), [projection])),
        )
        scaling = Scaling(
            rule="square",
            cell_edge=edge // side,
            most_pixels=edge**2,
            low_detail_pixels=edge**2,
            resample=processor.resample,
            token_id=config.image_token_index,
            opener_id=config.boi_token_index,
            closer_id=config.eoi_token_index,
            mark_id=config.boi_token_index,
            adds_ends=True,
            margin="\n\n",
            is_mutual=True,
        )
        super().__init__(source.decoder, graphs, scaling, width)

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        patches = patches_of(tile, self._levels, self._patch)
        side = len(patches)
        states = self._run(0, patches.reshape(side * side, -1))
        return self._run(1, averaged(cells_of(states, side, self._pooled)))
