"""The tower of Qwen3-VL and Qwen3.5. It reads an image of any size, and merges squares of patches."""

import math
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Activation,
    Add,
    Concatenate,
    Linear,
    Normalize,
    Op,
    Projection,
    Supplied,
    split,
)
from tokenloom._graph.weights import Floats
from tokenloom._models.encoder import attend_with_rope, head_dim
from tokenloom._models.image_settings import PerChannel, PixelSettings, image_settings
from tokenloom._models.model import Count, Positive, TowerSource, activation_named, layer_norm
from tokenloom._models.towers.tower import Tower, axial_rope, cells_of, patches_of, places_of
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.images import Scaling
from tokenloom._protocol.settings import DEFAULT_IMAGE_TOKENS

USUAL_TAPS = (8, 16, 24)
_LOW_DETAIL_TOKENS = 64
_EPSILON = 1e-6
_TOKENS = ("image_token_id", "vision_start_token_id", "vision_end_token_id")
_QWEN3_VL_IDS, _QWEN3_5_IDS = (151655, 151652, 151653), (248056, 248053, 248054)


class _Rope(msgspec.Struct):
    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: Positive = 1e4


class _Config(msgspec.Struct):
    depth: Count = 27
    hidden_size: Count = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: Count = 4304
    num_heads: Count = 16
    in_channels: Literal[3] = 3
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[int, ...] | None = None
    rope_parameters: _Rope | None = None


class _Areas(msgspec.Struct, frozen=True):
    """In pixels, whatever the names say."""

    shortest_edge: Count = 56 * 56
    longest_edge: Count = 28 * 28 * 1280


class _Processor(PixelSettings):
    image_mean: PerChannel = (0.48145466, 0.4578275, 0.40821073)
    image_std: PerChannel = (0.26862954, 0.26130258, 0.27577711)
    size: _Areas = _Areas()
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    patch_size: int = 14
    temporal_patch_size: int = 2
    merge_size: int = 2


class QwenTower(Tower):
    has_rope_axes = True

    def __init__(self, source: TowerSource, taps: int | None = None) -> None:
        """Qwen3-VL's decoder also takes the states after so many of the tower's layers."""
        self._config = config = msgspec.convert(source.settings["vision_config"], _Config)
        given = config.deepstack_visual_indexes
        self._taps = (USUAL_TAPS if taps else ()) if given is None else given
        if len(self._taps) != (taps or 0) or list(self._taps) != [
            i for i in range(config.depth) if i in self._taps
        ]:
            raise StartupError(
                f"The tower's deepstack_visual_indexes {list(self._taps)} are not the {taps or 0} ascending "
                "layers that this model takes."
            )
        for name in "rope_scaling", "rope_parameters":
            if (source.text.settings.get(name) or {}).get("mrope_interleaved") is False:
                raise StartupError("Turning off mrope_interleaved in config.json is not supported.")
        processor = image_settings(source.processor, _Processor)
        self._levels = processor.levels()
        stored = source.checkpoint.holding("pos_embed.weight", "model.visual", "visual")
        table = stored.floats("pos_embed.weight", config.num_position_embeddings, config.hidden_size)
        side, width = math.isqrt(len(table)), source.text.embed.width
        self._table = table[: side * side].reshape(side, side, -1)
        graphs = self._blocks(stored), self._mergers(stored, width)
        usual_ids = _QWEN3_5_IDS if taps is None else _QWEN3_VL_IDS
        super().__init__(source.decoder, graphs, self._scaling(source, processor, usual_ids), width)

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        config = self._config
        patches = patches_of(tile, self._levels, config.patch_size)
        down, across = patches.shape[:2]
        frames = np.repeat(patches[:, :, :, None], config.temporal_patch_size, 3)  # an image is a still video
        places = _stretched(_stretched(self._table, down).swapaxes(0, 1), across).swapaxes(0, 1)
        rows = np.hstack([each.reshape(down * across, -1) for each in (frames, places)])
        states = np.hsplit(self._run(0, rows, places_of(down, across)), 1 + len(self._taps))
        cells = [cells_of(each, across, config.spatial_merge_size) for each in states]
        return self._run(1, np.hstack([each.reshape(len(each), -1) for each in cells]))

    def _scaling(self, source: TowerSource, processor: _Processor, usual_ids: tuple[int, ...]) -> Scaling:
        config = self._config
        processor.require(
            do_convert_rgb=True,
            do_resize=True,
            patch_size=config.patch_size,
            temporal_patch_size=config.temporal_patch_size,
            merge_size=config.spatial_merge_size,
        )
        edge = config.patch_size * config.spatial_merge_size
        # The published limit is 16,384 tokens, at which the tower's attention would stall a CPU for hours.
        most = min(processor.max_pixels or processor.size.longest_edge, DEFAULT_IMAGE_TOKENS * edge**2)
        if source.most_tokens:
            most = source.most_tokens * edge**2
        token, opener, closer = (
            msgspec.convert(source.settings.get(name, usual), int)
            for name, usual in zip(_TOKENS, usual_ids, strict=True)
        )
        return Scaling(
            rule="nearest",
            cell_edge=edge,
            least_pixels=processor.min_pixels or processor.size.shortest_edge,
            most_pixels=most,
            low_detail_pixels=min(most, _LOW_DETAIL_TOKENS * edge**2),
            resample=processor.resample,
            token_id=token,
            opener_id=opener,
            closer_id=closer,
            mark_id=token,
            adds_ends=False,
        )

    def _blocks(self, stored: Checkpoint) -> Graph:
        """It is supplied each patch and its position's embedding, and gives the last states and the taps."""
        config = self._config
        width, patch, dim = (
            config.hidden_size,
            config.patch_size,
            head_dim(config.hidden_size, config.num_heads),
        )
        rope = axial_rope(dim, (config.rope_parameters or _Rope()).rope_theta, (1, 2))
        activation = activation_named(config.hidden_act, "vision_config.hidden_act")
        shape = width, 3, config.temporal_patch_size, patch, patch
        kernels = stored.tensor("patch_embed.proj.weight", *shape).matrix()
        samples, places = split(Supplied(kernels.shape[1] + width), [kernels.shape[1], width])
        embedding = Projection(kernels, stored.vector("patch_embed.proj.bias", width))
        x: Op = Add(Linear("patches", samples, [embedding]), places)
        taps = []
        for index in range(config.depth):
            layer = stored.under(f"blocks.{index}")
            normalized = Normalize(x, layer_norm(layer, "norm1", width, _EPSILON))
            attended = attend_with_rope(
                normalized, [layer.projection("attn.qkv", 3 * width, width, True)], dim, rope
            )
            x = Add(x, Linear("out", attended, [layer.projection("attn.proj", width, width, True)]))
            normalized = Normalize(x, layer_norm(layer, "norm2", width, _EPSILON))
            x = Add(x, _mlp(layer.under("mlp"), normalized, config.intermediate_size, width, activation))
            taps += [x] if index in self._taps else []
        return Graph(Concatenate((x, *taps)) if taps else x)

    def _mergers(self, stored: Checkpoint, outputs: int) -> Graph:
        """The first normalises each patch of a square, and those of the taps the square as a whole."""
        width = self._config.hidden_size
        joined = width * self._config.spatial_merge_size**2
        mergers = {"merger": width} | {f"deepstack_merger_list.{i}": joined for i in range(len(self._taps))}
        inputs = split(Supplied(joined * len(mergers)), [joined] * len(mergers))
        merged = []
        for (name, run), x in zip(mergers.items(), inputs, strict=True):
            normalized = Normalize(x, layer_norm(stored, f"{name}.norm", run, _EPSILON))
            merged.append(_mlp(stored.under(name), normalized, joined, outputs, "gelu"))
        return Graph(Concatenate(tuple(merged)) if self._taps else merged[0])


def _mlp(stored: Checkpoint, x: Op, inner: int, outputs: int, activation: Activation) -> Op:
    widened = Activate(Linear("up", x, [stored.projection("linear_fc1", inner, x.width, True)]), activation)
    return Linear("down", widened, [stored.projection("linear_fc2", outputs, inner, True)])


def _stretched(table: Floats, count: int) -> Floats:
    """Interpolates along the first axis, whose ends stay where they are."""
    steps = max(count - 1, 1)
    before, rest = np.divmod(np.arange(count) * (len(table) - 1), steps)
    share = (rest / steps).astype(np.float32).reshape(-1, 1, 1)
    blended: Floats = table[before] * (1 - share) + table[np.minimum(before + 1, len(table) - 1)] * share
    return blended
