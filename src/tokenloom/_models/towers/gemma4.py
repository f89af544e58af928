"""Gemma 4's towers. The usual one is a transformer, and that of the unified model only embeds each cell."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import reordered
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Add,
    Attend,
    Clamp,
    Linear,
    Multiply,
    Norm,
    Normalize,
    Op,
    Rotate,
    StoreKv,
    Supplied,
    split,
)
from tokenloom._graph.weights import Floats
from tokenloom._models.image_settings import PerChannel, PixelSettings, image_settings
from tokenloom._models.model import Count, Positive, TowerSource, activation_named, layer_norm
from tokenloom._models.towers.tower import Tower, averaged, axial_rope, cells_of, patches_of, places_of
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.images import Scaling

_LOW_DETAIL_TOKENS = 70  # the least that the model was trained for
_LAYER_NORM_EPSILON = 1e-5


class _Tokens(msgspec.Struct):
    boi_token_id: int = 255999
    eoi_token_id: int = 258882
    image_token_id: int = 258880


class _Cells(msgspec.Struct):
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    rms_norm_eps: float = 1e-6


class _Rope(msgspec.Struct):
    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: Positive = 100.0


class _Transformer(_Cells):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rope_parameters: _Rope | None = None
    position_embedding_size: Count = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class _Unified(_Cells):
    mm_embed_dim: Count = 3840
    mm_posemb_size: Count = 1120


class _Processor(PixelSettings):
    do_normalize: bool = False
    image_mean: PerChannel = 0.0
    image_std: PerChannel = 1.0
    patch_size: int = 16
    pooling_kernel_size: int = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    # These have no effect, in transformers either.
    size: object = None
    image_seq_length: int | None = None
    model_patch_size: int | None = None


def open_tower(source: TowerSource) -> Tower:
    is_unified = source.settings["model_type"] == "gemma4_unified"
    return _UnifiedTower(source) if is_unified else _TransformerTower(source)


class _Tower(Tower):
    def __init__(self, source: TowerSource, cells: _Cells, graphs: Sequence[Graph], longest: int) -> None:
        """The position embeddings reach for `longest` cells."""
        processor, tokens = (
            image_settings(source.processor, _Processor),
            msgspec.convert(source.settings, _Tokens),
        )
        processor.require(
            do_convert_rgb=True,
            do_resize=True,
            patch_size=cells.patch_size,
            pooling_kernel_size=cells.pooling_kernel_size,
        )
        most, edge = (
            source.most_tokens or processor.max_soft_tokens,
            cells.patch_size * cells.pooling_kernel_size,
        )
        if most > longest:
            raise StartupError(f"The tower has positions for images of {longest} tokens, not of {most}.")
        text = source.text.settings
        scaling = Scaling(
            rule="largest",
            cell_edge=edge,
            most_pixels=most * edge**2,
            low_detail_pixels=min(most, _LOW_DETAIL_TOKENS) * edge**2,
            resample=processor.resample,
            token_id=tokens.image_token_id,
            opener_id=tokens.boi_token_id,
            closer_id=tokens.eoi_token_id,
            mark_id=tokens.image_token_id,
            adds_ends=True,
            is_mutual=text.get("use_bidirectional_attention") == "vision",
        )
        super().__init__(source.decoder, graphs, scaling, source.text.embed.width)
        self.filler_id = msgspec.convert(text.get("pad_token_id") or 0, int)  # for the layers' own embeddings
        self._levels = processor.levels()


class _TransformerTower(_Tower):
    def __init__(self, source: TowerSource) -> None:
        self._config = config = msgspec.convert(source.settings["vision_config"], _Transformer)
        if config.num_attention_heads % config.num_key_value_heads or config.head_dim > 1024:
            raise StartupError("vision_config has impossible heads.")
        stored, width = source.checkpoint.under("model.vision_tower"), config.hidden_size
        count = config.position_embedding_size
        self._tables = stored.floats("patch_embedder.position_embedding_table", 2, count, width)
        names = ("std_bias", "std_scale") if config.standardize else ()
        self._standards = [stored.vector(name, width) for name in names]

        samples, x = _inputs(config.patch_size, width)
        embedding = stored.projection("patch_embedder.input_proj", width, samples.width, False)
        x = Add(Linear("patches", samples, [embedding]), x)
        for index in range(config.num_hidden_layers):
            x = _Layer(config, stored.under(f"encoder.layers.{index}")).apply(x)
        graphs = Graph(x), Graph(_projected(source, Supplied(width), config))
        super().__init__(source, config, graphs, count // config.pooling_kernel_size)

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        config = self._config
        rows, places = _rows(tile, 2 * (self._levels - np.float32(0.5)), config.patch_size, self._tables)
        cells = cells_of(
            self._run(0, rows, places), tile.shape[1] // config.patch_size, config.pooling_kernel_size
        )
        pooled = averaged(cells) * np.float32(math.sqrt(config.hidden_size))
        if self._standards:
            bias, scale = self._standards
            pooled = (pooled - bias) * scale
        return self._run(1, pooled)


class _Layer:
    def __init__(self, config: _Transformer, stored: Checkpoint) -> None:
        self._config, self._stored = config, stored

    def apply(self, x: Op) -> Op:
        config = self._config
        attended = self._attention(self._normalize("input_layernorm", x))
        x = Add(x, self._normalize("post_attention_layernorm", attended))
        normalized = self._normalize("pre_feedforward_layernorm", x)
        gates, values = (
            self._linear(f"mlp.{name}_proj", normalized, config.intermediate_size) for name in ("gate", "up")
        )
        activation = activation_named(config.hidden_activation, "vision_config.hidden_activation")
        widened = self._linear("mlp.down_proj", Multiply(Activate(gates, activation), values), x.width)
        return Add(x, self._normalize("post_feedforward_layernorm", widened))

    def _attention(self, x: Op) -> Op:
        config, dim = self._config, self._config.head_dim
        rope = axial_rope(dim, (config.rope_parameters or _Rope()).rope_theta, (2, 1))
        # Each half of a head turns by itself. With its middle quarters swapped, the head turns as a whole.
        order = np.arange(dim).reshape(2, 2, -1).swapaxes(0, 1).ravel()

        def turned(name: str, heads: int) -> Op:
            outputs = (dim * np.arange(heads)[:, None] + order).ravel()
            projected = self._linear(f"self_attn.{name}_proj", x, heads * dim, outputs)
            weights = self._stored.vector(f"self_attn.{name}_norm.weight", dim)[order]
            return Rotate(Normalize(projected, Norm(weights, config.rms_norm_eps)), dim, rope)

        values = self._linear("self_attn.v_proj", x, config.num_key_value_heads * dim)
        kv = StoreKv(turned("k", config.num_key_value_heads), _plainly_normalized(values, dim, config), dim)
        attended = Attend(turned("q", config.num_attention_heads), kv, 1.0, causal=False)
        return self._linear("self_attn.o_proj", attended, x.width)

    def _linear(self, name: str, x: Op, outputs: int, order: NDArray[np.intp] | None = None) -> Op:
        projection = self._stored.projection(f"{name}.linear", outputs, x.width, False)
        if order is not None:
            projection = replace(projection, weight=reordered(projection.weight, order))
        projected = Linear(name.partition(".")[2], self._clipped(f"{name}.input", x), [projection])
        return self._clipped(f"{name}.output", projected)

    def _clipped(self, name: str, x: Op) -> Op:
        if not self._config.use_clipped_linears:
            return x
        low, high = (float(self._stored.floats(f"{name}_{end}")) for end in ("min", "max"))
        if not low <= high:
            raise StartupError(f"The tower's {name}_min and {name}_max are not a range.")
        return Clamp(x, low, high)

    def _normalize(self, name: str, x: Op) -> Op:
        return Normalize(x, Norm(self._stored.vector(f"{name}.weight", x.width), self._config.rms_norm_eps))


class _UnifiedTower(_Tower):
    def __init__(self, source: TowerSource) -> None:
        config = msgspec.convert(source.settings["vision_config"], _Unified)
        stored = source.checkpoint.holding("pos_embedding", "model.vision_embedder", "model.embed_vision")
        self._edge, width = config.patch_size * config.pooling_kernel_size, config.mm_embed_dim
        self._tables = stored.floats("pos_embedding", config.mm_posemb_size, 2, width).swapaxes(0, 1)

        def normalize(name: str, x: Op) -> Op:
            return Normalize(x, layer_norm(stored, name, x.width, _LAYER_NORM_EPSILON))

        samples, places = _inputs(self._edge, width)
        embedding = stored.projection("patch_dense", width, samples.width, True)
        x = normalize("patch_ln2", Linear("patches", normalize("patch_ln1", samples), [embedding]))
        graph = Graph(_projected(source, normalize("pos_norm", Add(x, places)), config))
        super().__init__(source, config, [graph], config.mm_posemb_size)

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        return self._run(0, _rows(tile, self._levels, self._edge, self._tables)[0])


def _inputs(edge: int, width: int) -> list[Op]:
    """The two parts of `_rows`."""
    return split(Supplied(3 * edge**2 + width), [3 * edge**2, width])


def _rows(
    tile: NDArray[np.uint8], levels: Floats, edge: int, tables: Floats
) -> tuple[Floats, NDArray[np.int32]]:
    """Each patch's pixels beside its position's embedding; and the positions."""
    patches = patches_of(tile, levels, edge)
    places = places_of(*patches.shape[:2])
    samples = np.moveaxis(patches, 2, -1).reshape(len(places), -1)
    return np.hstack([samples, tables[0, places[:, 2]] + tables[1, places[:, 1]]]), places


def _projected(source: TowerSource, x: Op, cells: _Cells) -> Op:
    name, places = "embedding_projection", ("model.embed_vision", "model.embed_vision.multimodal_embedder")
    stored = source.checkpoint.holding(f"{name}.weight", *places)
    projection = stored.projection(name, source.text.embed.width, x.width, False)
    return Linear("connector", _plainly_normalized(x, x.width, cells), [projection])


def _plainly_normalized(x: Op, width: int, cells: _Cells) -> Op:
    return Normalize(x, Norm(np.ones(width, np.float32), cells.rms_norm_eps))
